"""The layers on LoD tensors that Fluid keeps in `layers.nn`."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._arguments import whole_numbers, width_of
from lodflow.fluid._nests import convert_to_list
from lodflow.fluid._unsupported import unsupported
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph.variable import Variable

__all__ = ["hash", "im2sequence", "lod_append", "lod_reset", "row_conv"]


hash = unsupported(
    "layers.hash",
    "every call of it raises a TypeError in Paddle 1.8.5 too",
    fix="hash the ids in the reader, before they are fed.",
)


def _set_lod(helper: LayerHelper, x: Variable, role: str, given: Any, append: bool) -> Variable:
    if isinstance(given, Variable):
        return helper.emit("lod_reset", {"X": x, "Y": given}, {"append": append})
    offsets = whole_numbers(helper.layer_type, role, given)
    return helper.emit("lod_reset", {"X": x}, {"append": append, "target_lod": offsets})


@api
def lod_reset(x: Variable, y: Variable | None = None, target_lod: Any = None) -> Variable:
    """The rows of `x` under another LoD.

    A `y` that has a LoD lends all its levels. Otherwise `y` or `target_lod` holds the offsets
    (not the lengths) of one level.
    """
    if y is None and target_lod is None:
        raise ArgumentError(
            "lod_reset: neither y nor target_lod is given.",
            fix="pass a variable whose LoD to take, or offsets such as target_lod=[0, 2, 5].",
        )
    role, given = ("target_lod", target_lod) if y is None else ("y", y)
    return _set_lod(LayerHelper("lod_reset"), x, role, given, append=False)


@api
def lod_append(x: Variable, level: Any) -> Variable:
    """`x` with the offsets `level` as a new last level. A variable's own LoD replaces the old."""
    return _set_lod(LayerHelper("lod_append"), x, "level", level, append=True)


@api
def row_conv(
    input: Variable,
    future_context_size: int,
    param_attr: ParamAttrLike = None,
    act: str | None = None,
) -> Variable:
    """Add up each row and those after it, with a weight for each step and column.

    `input` is [rows, width] with a LoD, or [batch, steps, width]; the result has its shape.
    """
    op_name = "row_conv"
    helper = LayerHelper(op_name, act=act)
    size = whole_number(op_name, "future_context_size", future_context_size) + 1
    weight = helper.create_parameter(param_attr, [size, width_of(op_name, input)], input.dtype)
    return helper.append_activation(helper.emit(op_name, {"X": input, "Filter": weight}))


@api
def im2sequence(
    input: Variable,
    filter_size: Any = 1,
    stride: Any = 1,
    padding: Any = 0,
    input_image_size: Variable | None = None,
    out_stride: Any = 1,
    name: str | None = None,
) -> Variable:
    """Each image of `input` [N, C, H, W] as a sequence of patches: [patches, C * kh * kw].

    `padding` is one int, [vertical, horizontal] or [up, left, down, right]. In a batch of several
    images, each is read only up to `input_image_size` [N, 2] divided by `out_stride`.
    """
    is_full = isinstance(padding, list | tuple) and len(padding) == 4
    paddings = convert_to_list(padding, 4 if is_full else 2, "padding")
    attrs = {
        "kernels": convert_to_list(filter_size, 2, "filter_size"),
        "strides": convert_to_list(stride, 2, "stride"),
        "paddings": paddings if is_full else paddings * 2,
        "out_stride": convert_to_list(out_stride, 2, "out_stride"),
    }
    inputs = {"X": input, "Y": input_image_size}
    return LayerHelper("im2sequence", name=name).emit("im2sequence", inputs, attrs)
