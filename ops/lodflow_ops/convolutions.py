"""Convolutions of images.

A convolution is bilinear, so three compounds are closed under gradients: itself, its transpose,
and the gradient of its weight. In all of them, window i of an axis starts at `i * stride - before`,
the shapes say how many windows there are, and whatever lies outside an image is zero.
"""

from __future__ import annotations

from typing import Any

from lodflow_core.base import whole_number
from lodflow_core.dispatch import replayed
from lodflow_core.errors import ShapeError
from lodflow_core.host import product, require
from lodflow_core.ir import Dim, compound
from lodflow_core.primitives import (
    as_size,
    multiply_matrices,
    require_float,
    require_rank,
    require_same_dtype,
    require_shape,
    reshaped,
    subject,
    sum,
    transpose,
    wide_decomposition,
)
from lodflow_core.tensor import Tensor
from lodflow_ops.patches import folded, static_steps, unfolded
from lodflow_ops.windows import Pair, as_padding, images_input, require_room, spans_on, two_of


@compound("conv2d")
def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *windows: Dim, **attrs: Any) -> Tensor:
    """x [N, C, H, W], weight [O, C / groups, kh, kw] and bias [O] give [N, O, *windows]."""
    return Tensor.spec(x.dtype, (x.shape[0], weight.shape[0], *windows), x.lod)


@compound("conv2d_transpose")
def _conv2d_transpose(
    y: Tensor, weight: Tensor, *image_size: Dim, groups: int, **steps: Any
) -> Tensor:
    """y [N, O, rows, columns] spread back over images [N, C, *extents]."""
    return Tensor.spec(y.dtype, (y.shape[0], weight.shape[1] * groups, *image_size), y.lod)


@compound("conv2d_weight_backward")
def _conv2d_weight_backward(x: Tensor, y: Tensor, weight: Tensor, **attrs: Any) -> Tensor:
    """The weight's gradient, from images `x` and the output's gradient `y`.

    Only the shape of `weight` is used.
    """
    return Tensor.spec(x.dtype, weight.shape)


_conv2d.gradient(
    lambda g, y, x, weight, bias, *windows, **attrs: (
        lambda: _conv2d_transpose(g, weight, *x.shape[2:], **attrs),
        lambda: _conv2d_weight_backward(x, g, weight, **attrs),
        lambda: sum(g, (0, 2, 3)),
    )
)
_conv2d_transpose.gradient(
    lambda g, x, y, weight, *image_size, **attrs: (
        lambda: _conv2d(g, weight, None, *y.shape[2:], **attrs),
        lambda: _conv2d_weight_backward(g, y, weight, **attrs),
    )
)


def _matrices(x: Tensor, row_axes: int, groups: int) -> Tensor:
    """`x` as one matrix a group, whose rows come from its leading axes."""
    rows, columns = product(x.shape[:row_axes]), product(x.shape[row_axes:])
    return reshaped(x, (rows, columns) if groups == 1 else (groups, rows // groups, columns))


def _channels_first(x: Tensor) -> Tensor:
    return transpose(x, (1, 0, 2, 3))


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + reshaped(bias, (y.shape[1], 1, 1))


@wide_decomposition(_conv2d)
def _multiply_patches(
    x: Tensor, weight: Tensor, bias: Tensor | None, *windows: Dim, groups: int, **steps: Pair
) -> Tensor:
    patches = unfolded(x, *weight.shape[2:], *windows, **steps)
    y = multiply_matrices(_matrices(weight, 1, groups), _matrices(patches, 3, groups))
    return _with_bias(_channels_first(reshaped(y, (weight.shape[0], x.shape[0], *windows))), bias)


@wide_decomposition(_conv2d_transpose)
def _fold_products(
    y: Tensor, weight: Tensor, *image_size: Dim, groups: int, **steps: Pair
) -> Tensor:
    filters, outputs = (_matrices(each, 1, groups) for each in (weight, _channels_first(y)))
    shape = (weight.shape[1] * groups, *weight.shape[2:], y.shape[0], *y.shape[2:])
    return folded(
        reshaped(multiply_matrices(filters, outputs, flip_a=True), shape), *image_size, **steps
    )


@wide_decomposition(_conv2d_weight_backward)
def _correlate_patches(
    x: Tensor, y: Tensor, weight: Tensor, *, groups: int, **steps: Pair
) -> Tensor:
    patches = _matrices(unfolded(x, *weight.shape[2:], *y.shape[2:], **steps), 3, groups)
    outputs = _matrices(_channels_first(y), 1, groups)
    return reshaped(multiply_matrices(outputs, patches, flip_b=True), weight.shape)


def _checked_weights(
    op_name: str, x: Tensor, weight: Any, bias: Any, groups: int, is_transposed: bool
) -> tuple[Tensor, Tensor | None]:
    axes = ("inputs", "outputs / groups") if is_transposed else ("outputs", "inputs / groups")
    weight = require_float(op_name, weight, "the weight")
    require_rank(op_name, "the weight", weight, *axes, "height", "width")
    whole, grouped = weight.shape[0], weight.shape[1] * groups
    inputs, outputs = (whole, grouped) if is_transposed else (grouped, whole)
    require(
        (whole % groups == 0) & (weight.shape[2] > 0) & (weight.shape[3] > 0),
        lambda: ShapeError(
            f"{op_name}: the weight has the shape {weight.shape}, with groups={groups}.",
            fix=f"make its {axes[0]} a multiple of the groups, and its height and width 1 or more.",
        ),
    )
    require(
        x.shape[1] == inputs,
        lambda: ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, but the weight {weight.shape} takes "
            f"images of {inputs} channels.",
            fix="make the layer's inputs equal to axis 1; if the channels come last, use "
            "ops.transpose(x, (0, 3, 1, 2)).",
        ),
    )
    if bias is not None:
        bias = require_float(op_name, bias, "the bias")
        require_shape(
            op_name, "the bias", bias, (outputs,), "give one bias for each output channel."
        )
    require_same_dtype(op_name, x, weight, bias)
    return weight, bias


@replayed
def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve images `x` [N, C, H, W] with `weight` [O, C / groups, kh, kw]: [N, O, H', W'].

    `bias` is [O]. `stride` and `dilation` are an int or (height, width). So is `padding`, the zeros
    on each side; it may also be ((top, bottom), (left, right)), "valid" for none, or "same" for
    H' = ceil(H / stride), with an odd zero after the image. A LoD over the images stays.
    """
    op_name = "conv2d"
    x, groups = images_input(op_name, x), whole_number(op_name, "groups", groups, 1)
    weight, bias = _checked_weights(op_name, x, weight, bias, groups, is_transposed=False)
    down, across = spans = spans_on(op_name, x, weight.shape[2:], stride, padding, dilation)
    require_room(op_name, x, down, across)
    x, steps = static_steps(x, spans)
    return _conv2d(x, weight, bias, down.windows, across.windows, groups=groups, **steps)


@replayed
def conv2d_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = 0,
) -> Tensor:
    """The transpose of `conv2d`: `x` [N, C, H, W] by `weight` [C, O / groups, kh, kw], plus `bias`.

    The result is [N, O, H', W'], where H' = (H - 1) * stride + dilation * (kh - 1) + 1, less the
    `padding` of both sides, plus `output_padding`. With "same", H' = H * stride before that.
    """
    op_name = "conv2d_transpose"
    x, groups = images_input(op_name, x), whole_number(op_name, "groups", groups, 1)
    weight, bias = _checked_weights(op_name, x, weight, bias, groups, is_transposed=True)
    is_same = as_padding(op_name, padding) == "same"
    spans = spans_on(op_name, x, weight.shape[2:], stride, 0 if is_same else padding, dilation)
    image_size = []
    for axis, extra in enumerate(two_of(op_name, "output_padding", output_padding)):
        span = spans[axis]
        if is_same:
            total = whole_number(op_name, "the window's size", span.reach) - span.stride
            before = max(total, 0) // 2
            span = spans[axis] = span._replace(before=before, after=total - before)
        trimmed = (span.length - 1) * span.stride + (span.reach - span.before - span.after)
        image_size.append(trimmed + as_size(op_name, "output_padding", extra))
    require(
        (image_size[0] > 0) & (image_size[1] > 0),
        lambda: ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, which gives images of "
            f"{image_size[0]} by {image_size[1]}.",
            fix="use less padding: here it is cut from the result.",
        ),
    )
    return _with_bias(
        _conv2d_transpose(x, weight, *image_size, groups=groups, **static_steps(x, spans)[1]), bias
    )
