"""Layers that convolve, pool and pad images, which are [images, channels, height, width]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lodflow.fluid._arguments import int_list, known_sizes, pair, require_variable
from lodflow.fluid.initializer import Normal
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import apply, variable_or
from lodflow.fluid.layers.nn._normalization import channels_of
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import one_of, whole_number
from lodflow_core.errors import ArgumentError, ShapeError, api
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable

__all__ = [
    "adaptive_pool2d",
    "conv2d",
    "conv2d_transpose",
    "pad2d",
    "pixel_shuffle",
    "pool2d",
    "shuffle_channel",
    "unfold",
]


def padding_attributes(op_name: str, padding: Any, layout: str) -> dict[str, Any]:
    """From "SAME" or "VALID", an int, [height, width], [top, bottom, left, right] or 4 pairs."""
    if isinstance(padding, str):
        rule = one_of(op_name, "the padding", padding.upper(), ("SAME", "VALID"))
        return {"paddings": [0, 0], "padding_algorithm": rule}
    if isinstance(padding, list | tuple) and all(isinstance(x, list | tuple) for x in padding):
        pairs = [int_list(op_name, "the padding", each) for each in padding]
        first = 1 if layout == "NHWC" else 2
        if [len(each) for each in pairs] != [2] * 4 or any(
            map(any, pairs[:first] + pairs[first + 2 :])
        ):
            raise ArgumentError(
                f"{op_name}: the padding is {pairs}.",
                fix=f"give a pair for each axis of {layout}, with zeros for N and C.",
            )
        padding = pairs[first] + pairs[first + 1]
    sizes = [
        whole_number(op_name, "the padding", size)
        for size in int_list(op_name, "the padding", padding)
    ]
    if len(sizes) == 4 and sizes[::2] == sizes[1::2]:
        sizes = sizes[::2]
    sizes = sizes if len(sizes) == 4 else pair(op_name, "the padding", sizes, 0)
    return {"paddings": sizes, "padding_algorithm": "EXPLICIT"}


def _channels(op_name: str, x: Any, layout: str) -> int:
    if len(require_variable(op_name, "the input", x).shape) != 4:
        raise ShapeError(
            f"{op_name}: the input {x.name!r} has the shape {tuple(x.shape)}, but images "
            f"({layout}) have four axes.",
            fix="declare it so, or use layers.reshape or layers.unsqueeze.",
        )
    return channels_of(op_name, x, layout)


def _convolution(
    op_name: str,
    x: Any,
    filters: int,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    layout: str,
) -> tuple[int, dict[str, Any]]:
    """The input's channels, and the attributes."""
    channels, groups = (
        _channels(op_name, x, layout),
        whole_number(op_name, "groups", 1 if groups is None else groups, 1),
    )
    if channels % groups or whole_number(op_name, "num_filters", filters, 1) % groups:
        raise ArgumentError(
            f"{op_name}: {channels} channels and {filters} filters do not make {groups} "
            "equal groups.",
            fix="make groups a divisor of both.",
        )
    return channels, {
        "strides": pair(op_name, "stride", stride),
        "dilations": pair(op_name, "dilation", dilation),
        "groups": groups,
        "data_format": layout,
        **padding_attributes(op_name, padding, layout),
    }


def _finished(
    helper: LayerHelper,
    op_type: str,
    x: Variable,
    weight: Variable,
    filters: int,
    attrs: dict[str, Any],
) -> Variable:
    out = helper.emit(op_type, {"Input": x, "Filter": weight}, attrs, "Output")
    bias = helper.create_parameter(helper.bias_attr, [filters], x.dtype, is_bias=True)
    if bias is not None:
        axis = 3 if attrs["data_format"] == "NHWC" else 1
        out = helper.emit("elementwise_add", {"X": out, "Y": bias}, {"axis": axis})
    return helper.append_activation(out)


@api
def conv2d(
    input: Variable,
    num_filters: int,
    filter_size: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int | None = None,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """act(convolution + bias), with filters [num_filters, channels / groups, height, width]."""
    channels, attrs = _convolution(
        "conv2d", input, num_filters, stride, padding, dilation, groups, data_format
    )
    window = pair("conv2d", "filter_size", filter_size)
    # The op type names the parameters too, so it follows Fluid's choice.
    op_type = "depthwise_conv2d" if channels == groups and not use_cudnn else "conv2d"
    helper = LayerHelper(op_type, name=name, bias_attr=bias_attr, act=act)
    start = Normal(0.0, math.sqrt(2 / (math.prod(window) * channels)))
    shape = [num_filters, channels // attrs["groups"], *window]
    weight = helper.create_parameter(param_attr, shape, input.dtype, False, start)
    return _finished(helper, op_type, input, weight, num_filters, {**attrs, "use_cudnn": use_cudnn})


def _window_for(x: Variable, output_size: Sequence[int], attrs: dict[str, Any]) -> list[int]:
    """The filter's size that spreads `x` to `output_size`."""
    first = 1 if attrs["data_format"] == "NHWC" else 2
    sizes, sides = known_sizes("conv2d_transpose", x, slice(first, first + 2)), attrs["paddings"]
    cut = [2 * side for side in sides] if len(sides) == 2 else [sum(sides[:2]), sum(sides[2:])]
    extents = zip(output_size, sizes, attrs["strides"], cut, attrs["dilations"], strict=True)
    return [(new - (old - 1) * step + lost - 1) // gap + 1 for new, old, step, lost, gap in extents]


@api
def conv2d_transpose(
    input: Variable,
    num_filters: int,
    output_size: Any = None,
    filter_size: Any = None,
    padding: Any = 0,
    stride: Any = 1,
    dilation: Any = 1,
    groups: int | None = None,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """The transpose of `conv2d`, which enlarges. Give `filter_size`, `output_size` or both."""
    op_name = "conv2d_transpose"
    channels, attrs = _convolution(
        op_name, input, num_filters, stride, padding, dilation, groups, data_format
    )
    if filter_size is None and output_size is None:
        raise ArgumentError(f"{op_name}: there is no size.", fix="give filter_size or output_size.")
    attrs["output_size"] = [] if output_size is None else pair(op_name, "output_size", output_size)
    if filter_size is None:
        filter_size = _window_for(input, attrs["output_size"], attrs)
    is_depthwise = channels == groups == num_filters and not use_cudnn
    op_type = f"depthwise_{op_name}" if is_depthwise else op_name
    helper = LayerHelper(op_type, name=name, bias_attr=bias_attr, act=act)
    shape = [channels, num_filters // attrs["groups"], *pair(op_name, "filter_size", filter_size)]
    weight = helper.create_parameter(param_attr, shape, input.dtype)
    return _finished(helper, op_type, input, weight, num_filters, {**attrs, "use_cudnn": use_cudnn})


@replayed_layer
def pool2d(
    input: Variable,
    pool_size: Any = -1,
    pool_type: str = "max",
    pool_stride: Any = 1,
    pool_padding: Any = 0,
    global_pooling: bool = False,
    use_cudnn: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
    exclusive: bool = True,
    data_format: str = "NCHW",
) -> Variable:
    """The "max" or "avg" of each window, or of each whole image. `exclusive` counts no padding."""
    attrs = {
        "pooling_type": one_of("pool2d", "pool_type", pool_type, ("max", "avg")),
        "ksize": pair("pool2d", "pool_size", pool_size, -1 if global_pooling else 1),
        "strides": pair("pool2d", "pool_stride", pool_stride),
        "global_pooling": global_pooling,
        "ceil_mode": ceil_mode,
        "exclusive": exclusive,
        "data_format": one_of("pool2d", "data_format", data_format, ("NCHW", "NHWC")),
        "use_cudnn": use_cudnn,
        **padding_attributes("pool2d", pool_padding, data_format),
    }
    if ceil_mode and attrs["padding_algorithm"] == "VALID":
        raise ArgumentError("pool2d: ceil_mode pads, but the padding is 'VALID'.", fix="drop one.")
    return LayerHelper("pool2d", name=name).emit("pool2d", {"X": input}, attrs)


@api
def adaptive_pool2d(
    input: Variable,
    pool_size: Any,
    pool_type: str = "max",
    require_index: bool = False,
    name: str | None = None,
) -> Any:
    """Pool each image down to `pool_size`. `require_index` adds where each maximum was found."""
    op_name = "adaptive_pool2d"
    attrs = {"ksize": pair(op_name, "pool_size", pool_size), "adaptive": True}
    if (
        one_of(op_name, "pool_type", pool_type, ("max",) if require_index else ("max", "avg"))
        == "avg"
    ):
        return apply("pool2d", input, name, pooling_type="avg", **attrs)
    op_type = "max_pool2d_with_index"
    found = LayerHelper(op_type, name=name).emit(op_type, {"X": input}, attrs, "Out Mask")
    return found if require_index else found[0]


@api
def pad2d(
    input: Variable,
    paddings: Any = (0, 0, 0, 0),
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Pad by [top, bottom, left, right]: with a "constant", a "reflect"ion or the "edge"."""
    inputs, listed = variable_or(paddings, "Paddings", "paddings")
    attrs = {
        "paddings": [],
        **listed,
        "mode": mode,
        "pad_value": pad_value,
        "data_format": data_format,
    }
    return LayerHelper("pad2d", name=name).emit("pad2d", {"X": input, **inputs}, attrs)


@api
def unfold(
    x: Variable,
    kernel_sizes: Any,
    strides: Any = 1,
    paddings: Any = 0,
    dilations: Any = 1,
    name: str | None = None,
) -> Variable:
    """Each window as a column: [images, channels * window, places].

    Four `paddings` are [top, left, bottom, right].
    """
    sides = int_list("unfold", "paddings", paddings)
    attrs = {
        "kernel_sizes": pair("unfold", "kernel_sizes", kernel_sizes),
        "strides": pair("unfold", "strides", strides),
        "paddings": sides if len(sides) == 4 else pair("unfold", "paddings", sides, 0) * 2,
        "dilations": pair("unfold", "dilations", dilations),
    }
    return LayerHelper("unfold", name=name).emit("unfold", {"X": x}, attrs, "Y")


@api
def pixel_shuffle(x: Variable, upscale_factor: int) -> Variable:
    """Spread each `upscale_factor` ** 2 channels over a square of as many pixels."""
    return apply("pixel_shuffle", x, upscale_factor=upscale_factor)


@api
def shuffle_channel(x: Variable, group: int, name: str | None = None) -> Variable:
    """Interleave the channels of `group` equal groups."""
    return apply("shuffle_channel", x, name, group=group)
