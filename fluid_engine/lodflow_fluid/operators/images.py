"""Op types that convolve, pool, pad and rearrange images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_core.base import one_of, whole_number
from lodflow_core.errors import ArgumentError, ShapeError
from lodflow_core.host import require, size_max
from lodflow_core.primitives import as_size, iota, reshaped
from lodflow_core.tensor import Tensor
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._dense import (
    bare,
    on_images,
    require_axes,
    require_count,
    require_one_dtype,
    rows_of,
    sizes_from,
)
from lodflow_fluid.operators.shapes import padded, taken_along
from lodflow_ops import functional as ops
from lodflow_ops.patches import unfold

_ALGORITHMS = ("EXPLICIT", "SAME", "VALID")


def _sides(op_name: str, paddings: Sequence[int], algorithm: str) -> Any:
    """((top, bottom), (left, right)), or the name of a rule."""
    if one_of(op_name, "the padding", algorithm, _ALGORITHMS) != "EXPLICIT":
        return "same" if algorithm == "SAME" else ((0, 0), (0, 0))
    if len(paddings) == 2:
        return tuple((size, size) for size in paddings)
    require_count(
        op_name, "the padding", paddings, 4, "[height, width] or [top, bottom, left, right]"
    )
    return tuple(paddings[:2]), tuple(paddings[2:])


@operator("conv2d", outputs="Output")
def _conv2d(
    Input: Tensor,
    Filter: Tensor,
    Bias: Tensor | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    dilations: Sequence[int] = (1, 1),
    data_format: str = "NCHW",
) -> Tensor:
    def convolve(x: Tensor) -> Tensor:
        padding = _sides("conv2d", paddings, padding_algorithm)
        spacing = (1, 1) if padding == "same" else tuple(dilations)  # as in Fluid
        return ops.conv2d(
            x, Filter, Bias, stride=tuple(strides), padding=padding, dilation=spacing, groups=groups
        )

    require_one_dtype("conv2d", Input, Filter, Bias)
    return rows_of(Input, on_images("conv2d", Input, data_format, convolve))


operator("depthwise_conv2d", outputs="Output")(_conv2d)


@operator("conv2d_transpose", outputs="Output")
def _conv2d_transpose(
    Input: Tensor,
    Filter: Tensor,
    Bias: Tensor | None = None,
    *,
    output_size: Sequence[int] = (),
    groups: int = 1,
    dilations: Sequence[int] = (1, 1),
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    data_format: str = "NCHW",
    padding_algorithm: str = "EXPLICIT",
) -> Tensor:
    op_name = "conv2d_transpose"

    def spread(x: Tensor) -> Tensor:
        require_axes(op_name, Filter, "channels", "filters", "height", "width", role="the filter")
        sides, spacing = _sides(op_name, paddings, padding_algorithm), tuple(dilations)
        extents = list(zip(x.shape[2:], Filter.shape[2:], strides, strict=True))
        if sides == "same":  # Fluid pads as a forward convolution of this input would
            totals = [
                int(size_max((-(-size // step) - 1) * step + window - size, 0))
                for size, window, step in extents
            ]
            sides, spacing = tuple((total // 2, total - total // 2) for total in totals), (1, 1)
        least = [
            (size - 1) * step - sum(pair) + gap * (window - 1) + 1
            for (size, window, step), pair, gap in zip(extents, sides, spacing, strict=True)
        ]
        extra = tuple(want - have for want, have in zip(output_size or least, least, strict=True))
        for more, step in zip(extra if output_size else (), strides, strict=False):
            require(
                (more >= 0) & (more < step),
                lambda: ShapeError(
                    f"{op_name}: output_size is {list(output_size)}, but the input gives {least}.",
                    fix="ask for that size, or for less than one stride more.",
                ),
            )
        return ops.conv2d_transpose(
            x,
            Filter,
            Bias,
            stride=tuple(strides),
            padding=sides,
            dilation=spacing,
            groups=groups,
            output_padding=extra if output_size else 0,
        )

    require_one_dtype(op_name, Input, Filter, Bias)
    for name, pair in (
        ("stride", strides),
        ("dilation", dilations),
        ("output_size", output_size or (0, 0)),
    ):
        require_count(op_name, name, pair, 2, "[height, width]")
    return on_images(op_name, Input, data_format, spread)


operator("depthwise_conv2d_transpose", outputs="Output")(_conv2d_transpose)


@operator("pool2d")
def _pool2d(
    X: Tensor,
    *,
    pooling_type: str = "max",
    ksize: Sequence[int] = (),
    global_pooling: bool = False,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    exclusive: bool = True,
    adaptive: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
    padding_algorithm: str = "EXPLICIT",
) -> Tensor:
    mode = "max" if one_of("pool2d", "pool_type", pooling_type, ("max", "avg")) == "max" else "mean"

    def pool(x: Tensor) -> Tensor:
        if global_pooling:
            return ops.pool2d(x, mode)
        if adaptive:
            return ops.adaptive_pool2d(x, mode, tuple(ksize))
        sides = _sides("pool2d", paddings, padding_algorithm)
        if ceil_mode and sides != "same":
            pairs = zip(sides, strides, strict=False)
            sides = tuple((before, after + step - 1) for (before, after), step in pairs)
        return ops.pool2d(
            x, mode, tuple(ksize), stride=tuple(strides), padding=sides, exclusive=exclusive
        )

    return rows_of(X, on_images("pool2d", X, data_format, pool))


@operator("max_pool2d_with_index", outputs="Out Mask")
def _max_pool2d_with_index(
    X: Tensor,
    *,
    ksize: Sequence[int] = (),
    global_pooling: bool = False,
    adaptive: bool = False,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
) -> tuple[Tensor, Any]:
    options: dict[str, Any] = {"global_pooling": global_pooling, "adaptive": adaptive}
    pooled = bare(_pool2d(X, ksize=ksize, strides=strides, paddings=paddings, **options))

    def windows(axis: int) -> Tensor:
        """[windows, size]: which places of the axis each window covers."""
        size, count = X.shape[2 + axis], pooled.shape[2 + axis]
        numbers = reshaped(iota(count), (count, 1))
        if adaptive or global_pooling:
            start, stop = numbers * size // count, -(-(numbers + 1) * size // count)
        else:
            start = numbers * strides[axis] - paddings[axis]
            stop = start + ksize[axis]
        return (iota(size) >= start) & (iota(size) < stop)

    def places() -> Tensor:
        covered = windows(0)[:, None, :, None] & windows(1)[None, :, None, :]
        seen = ops.where(covered, bare(X)[:, :, None, None], float("-inf"))
        return ops.cast(
            ops.argmax(reshaped(seen, (*pooled.shape, X.shape[2] * X.shape[3])), -1), "int32"
        )

    return pooled, places


@operator("pad2d")
def _pad2d(
    X: Tensor,
    Paddings: Tensor | None = None,
    *,
    paddings: Sequence[int] = (),
    pad_value: float = 0.0,
    mode: str = "constant",
    data_format: str = "NCHW",
) -> Tensor:
    one_of("pad2d", "mode", mode, ("constant", "reflect", "edge"))
    listed = sizes_from("pad2d", paddings, Paddings)
    require_count("pad2d", "paddings", listed, 4, "[top, bottom, left, right]")
    widths = [as_size("pad2d", "a padding", width) for width in listed]

    def pad_axis(x: Tensor, axis: int, before: Any, after: Any) -> Tensor:
        if mode == "constant":
            return padded(x, axis, before, after, pad_value)
        size = x.shape[axis]
        require(
            size > (size_max(before, after) if mode == "reflect" else 0),
            lambda: ShapeError(
                f"pad2d: an axis of size {size} is too short to {mode}-pad by {widths}.",
                fix="pad by less than the image's size, or use the mode 'constant'.",
            ),
        )
        places, last = iota(before + size + after) - before, size - 1
        inside = ops.clip(places, 0, last) if mode == "edge" else last - abs(last - abs(places))
        return taken_along(x, inside, axis)

    def pad(x: Tensor) -> Tensor:
        return pad_axis(pad_axis(x, 2, *widths[:2]), 3, *widths[2:])

    return rows_of(X, on_images("pad2d", X, data_format, pad))


@operator("unfold", outputs="Y")
def _unfold(
    X: Tensor,
    *,
    kernel_sizes: Sequence[int] = (),
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0, 0, 0),
    dilations: Sequence[int] = (1, 1),
) -> Tensor:
    require_count("unfold", "paddings", paddings, 4, "[top, left, bottom, right]")
    sides = tuple(paddings[::2]), tuple(paddings[1::2])
    return unfold(
        bare(X),
        tuple(kernel_sizes),
        stride=tuple(strides),
        padding=sides,
        dilation=tuple(dilations),
    )


def _channels_divided(op_name: str, x: Tensor, parts: int) -> Any:
    require_axes(op_name, x, "images", "channels", "height", "width")
    require(
        x.shape[1] % parts == 0,
        lambda: ArgumentError(
            f"{op_name}: {x.shape[1]} channels do not divide into {parts} parts.",
            fix=f"make the number of channels a multiple of {parts}.",
        ),
    )
    return x.shape[1] // parts


@operator("pixel_shuffle")
def _pixel_shuffle(X: Tensor, *, upscale_factor: int = 1) -> Tensor:
    factor = whole_number("pixel_shuffle", "upscale_factor", upscale_factor, 1)
    channels = _channels_divided("pixel_shuffle", X, factor * factor)
    images, _, height, width = X.shape
    apart = reshaped(X, (images, channels, factor, factor, height, width))
    shape = (images, channels, height * factor, width * factor)
    return reshaped(ops.transpose(apart, (0, 1, 4, 2, 5, 3)), shape)


@operator("shuffle_channel")
def _shuffle_channel(X: Tensor, *, group: int = 1) -> Tensor:
    size = _channels_divided(
        "shuffle_channel", X, whole_number("shuffle_channel", "group", group, 1)
    )
    apart = reshaped(X, (X.shape[0], group, size, *X.shape[2:]))
    return reshaped(ops.transpose(apart, (0, 2, 1, 3, 4)), X.shape)
