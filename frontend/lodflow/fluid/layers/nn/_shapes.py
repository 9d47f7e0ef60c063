"""Layers that rearrange, join, cut and pad dense axes. Sizes may be variables of shape [1]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow.fluid._arguments import int_list, is_array, require_variable, require_variables
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers import tensor
from lodflow.fluid.layers._common import apply, named, redeclare, variable_or
from lodflow.fluid.layers.tensor._creation import assign
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ShapeError, api
from lodflow_core.primitives import as_axis
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable

__all__ = [
    "crop",
    "crop_tensor",
    "expand",
    "expand_as",
    "flatten",
    "flip",
    "pad",
    "pad_constant_like",
    "rank",
    "reshape",
    "roll",
    "shape",
    "size",
    "slice",
    "split",
    "squeeze",
    "stack",
    "strided_slice",
    "t",
    "transpose",
    "unsqueeze",
    "unstack",
]


@api
def shape(input: Variable) -> Variable:
    """The sizes that `input` has when the program runs: int32 [rank]."""
    return LayerHelper("shape").emit("shape", {"Input": input}, dtype="int32")


@api
def size(input: Variable) -> Variable:
    """The number of elements: int64 [1]."""
    return LayerHelper("size").emit("size", {"Input": input}, dtype="int64")


@api
def rank(input: Variable) -> Variable:
    """The number of declared axes: int32 [1]."""
    return assign(np.array([len(require_variable("rank", "the input", input).shape)], "int32"))


@replayed_layer
def reshape(
    x: Variable,
    shape: Any,
    actual_shape: Variable | None = None,
    act: str | None = None,
    inplace: bool = False,
    name: str | None = None,
) -> Variable:
    """The elements of `x` in another shape, where 0 copies a size and -1 takes what is left.

    The variable `actual_shape` replaces `shape` when the program runs. The LoD stays if the
    number of rows does.
    """
    helper, x = LayerHelper("reshape2", name=name, act=act), require_variable("reshape", "x", x)
    inputs, sizes = helper.sizes("shape", shape, "Shape", "ShapeTensor")
    if not inputs and actual_shape is not None:
        inputs["Shape"] = actual_shape
    level, old = x.lod_level, tuple(x.shape)
    out = x if inplace and not in_dygraph_mode() else None
    out = helper.emit("reshape2", {"X": x, **inputs}, {"shape": sizes}, "Out XShape", out=out)[0]
    if "Shape" in inputs and sizes:
        redeclare(out, [old[axis] if size == 0 else size for axis, size in enumerate(sizes)])
    if "ShapeTensor" not in inputs and tuple(out.shape[:1]) == old[:1]:
        redeclare(out, lod_level=level)
    return helper.append_activation(out)


@replayed_layer
def squeeze(input: Variable, axes: Sequence[int], name: str | None = None) -> Variable:
    """`input` without `axes`, which have size 1; without all such, if `axes` is empty."""
    attrs = {"axes": axes}
    return LayerHelper("squeeze", name=name).emit("squeeze2", {"X": input}, attrs, "Out XShape")[0]


@replayed_layer
def unsqueeze(input: Variable, axes: Any, name: str | None = None) -> Variable:
    """`input` with a new axis of size 1 put in at each of `axes`, one after the other."""
    helper = LayerHelper("unsqueeze2", name=name)
    inputs, listed = helper.sizes("axes", axes, "AxesTensor", "AxesTensorList")
    attrs = {"axes": [] if inputs else listed}
    out = helper.emit("unsqueeze2", {"X": input, **inputs}, attrs, "Out XShape")[0]
    if inputs:
        redeclare(out, [-1] * (len(input.shape) + (len(listed) or max(axes.shape[0], 1))), 0)
    return out


@replayed_layer
def flatten(x: Variable, axis: int = 1, name: str | None = None) -> Variable:
    """`x` as a matrix, whose rows are the axes before `axis`."""
    return LayerHelper("flatten", name=name).emit(
        "flatten2", {"X": x}, {"axis": axis}, "Out XShape"
    )[0]


@replayed_layer
def transpose(x: Variable, perm: Sequence[int], name: str | None = None) -> Variable:
    """`x` with its axes in the order `perm`, and without its LoD."""
    helper = LayerHelper("transpose", name=name)
    return helper.emit("transpose2", {"X": x}, {"axis": perm}, "Out XShape")[0]


@api
def t(input: Variable, name: str | None = None) -> Variable:
    """A matrix transposed, or a vector as it is."""
    if len(require_variable("t", "the input", input).shape) == 1:
        return input
    return LayerHelper("t", name=name).emit(
        "transpose2", {"X": input}, {"axis": [1, 0]}, "Out XShape"
    )[0]


@replayed_layer
def stack(x: Sequence[Variable], axis: int = 0) -> Variable:
    """Join variables of one shape, or a tensor array's items, along a new `axis`."""
    parts, axis = require_variables("stack", "an input", x), 0 if axis is None else axis
    if is_array(parts):
        return tensor.tensor_array_to_tensor(parts[0], axis, use_stack=True)[0]
    return LayerHelper("stack").emit("stack", {"X": parts}, {"axis": axis}, "Y")


@replayed_layer
def split(
    input: Variable, num_or_sections: Any, dim: Any = -1, name: str | None = None
) -> list[Variable]:
    """Cut `input` along `dim` into so many equal parts, or by sizes of which one may be -1."""
    helper, rank = (
        LayerHelper("split", name=name),
        len(require_variable("split", "the input", input).shape),
    )
    inputs, attrs = variable_or(dim, "AxisTensor", "axis")
    if attrs and rank:
        attrs["axis"] = as_axis("split", dim, rank)
    if isinstance(num_or_sections, list | tuple):
        sections, attrs["sections"] = helper.sizes(
            "sections", num_or_sections, "", "SectionsTensorList"
        )
        inputs, count = inputs | sections, len(num_or_sections)
    else:
        count = attrs["num"] = whole_number("split", "num_or_sections", num_or_sections, 1)
    parts = [helper.temporary(input.dtype) for _ in range(count)]
    helper.write("split", {"X": input, **inputs}, {"Out": parts}, attrs)
    return [redeclare(part, [-1] * rank) for part in parts] if "AxisTensor" in inputs else parts


@replayed_layer
def unstack(x: Variable, axis: int = 0, num: int | None = None) -> list[Variable]:
    """The `num` slices of `x` along `axis`, which is dropped."""
    sizes = require_variable("unstack", "x", x).shape
    count = sizes[as_axis("unstack", axis, len(sizes))] if num is None else num
    if num is None and count < 0:
        raise ShapeError(
            f"unstack: the size of axis {axis} of {x.name!r} is not known.", fix="give it as num."
        )
    helper = LayerHelper("unstack")
    parts = [helper.temporary(x.dtype) for _ in range(whole_number("unstack", "num", count, 1))]
    helper.write("unstack", {"X": x}, {"Y": parts}, {"axis": axis, "num": count})
    return parts


@replayed_layer
def expand(x: Variable, expand_times: Any, name: str | None = None) -> Variable:
    """`x` repeated along each axis as often as `expand_times` says."""
    helper = LayerHelper("expand", name=name)
    inputs, times = helper.sizes("expand_times", expand_times, "ExpandTimes", "expand_times_tensor")
    return helper.emit("expand", {"X": x, **inputs}, {"expand_times": times})


@api
def expand_as(x: Variable, target_tensor: Variable, name: str | None = None) -> Variable:
    """`x` repeated to the shape of `target_tensor`."""
    inputs = {"X": x, "target_tensor": target_tensor}
    return LayerHelper("expand_as", name=name).emit("expand_as", inputs)


def _sliced(op_type: str, x: Variable, axes: Sequence[int], **bounds: Any) -> Variable:
    helper, inputs = LayerHelper(op_type), {"Input": x}
    attrs = {"axes": int_list(op_type, "axes", axes)}
    is_known = [True] * len(attrs["axes"])
    for name, given in bounds.items():
        slot = f"{name.capitalize()}Tensor"
        tensors, listed = helper.sizes(name, given, slot, f"{slot}List")
        if slot not in tensors and len(listed) != len(is_known):
            raise ArgumentError(
                f"{op_type}: there are {len(listed)} {name} for {len(is_known)} axes.",
                fix="give one for each of axes.",
            )
        inputs.update(tensors)
        attrs[name] = [max(min(bound, 2**31 - 1), -(2**31)) for bound in listed]
        for at in range(len(is_known) if tensors else 0):
            is_known[at] &= slot not in tensors and not isinstance(given[at], Variable)
    attrs["infer_flags"] = [1 if known else -1 for known in is_known]
    return helper.emit(op_type, inputs, attrs)


@replayed_layer
def slice(input: Variable, axes: Sequence[int], starts: Any, ends: Any) -> Variable:
    """`input[start:end]` along each of `axes`, with Python's rules for the bounds."""
    return _sliced("slice", input, axes, starts=starts, ends=ends)


@api
def strided_slice(
    input: Variable, axes: Sequence[int], starts: Any, ends: Any, strides: Any
) -> Variable:
    """`input[start:end:stride]` along each of `axes`, with Python's rules for the bounds."""
    return _sliced("strided_slice", input, axes, starts=starts, ends=ends, strides=strides)


@api
def crop(x: Variable, shape: Any = None, offsets: Any = None, name: str | None = None) -> Variable:
    """The box of `x` at `offsets` that has `shape`, or the shape of that variable."""
    corner = [0] * len(require_variable("crop", "x", x).shape) if offsets is None else offsets
    like, sizes = variable_or(x if shape is None else shape, "Y", "shape")
    tensors, listed = variable_or(corner, "Offsets", "offsets")
    return LayerHelper("crop", name=name).emit("crop", {"X": x, **like, **tensors}, sizes | listed)


@api
def crop_tensor(
    x: Variable, shape: Any = None, offsets: Any = None, name: str | None = None
) -> Variable:
    """The box of `x` at `offsets` that has `shape`, where -1 takes the rest of an axis."""
    helper, rank = (
        LayerHelper("crop_tensor", name=name),
        len(require_variable("crop_tensor", "x", x).shape),
    )
    out = helper.temporary(x.dtype)
    corner, starts = helper.sizes(
        "offsets", [0] * rank if offsets is None else offsets, "Offsets", "OffsetsTensor"
    )
    extent, sizes = helper.sizes(
        "shape", [-1] * rank if shape is None else shape, "Shape", "ShapeTensor"
    )
    attrs = {"offsets": starts, "shape": sizes}
    return helper.emit("crop_tensor", {"X": x, **corner, **extent}, attrs, out=out)


@api
def pad(
    x: Variable, paddings: Sequence[int], pad_value: float = 0.0, name: str | None = None
) -> Variable:
    """`x` with `paddings[2 * i]` entries before axis i and `paddings[2 * i + 1]` after it."""
    out = apply("pad", x, name, paddings=paddings, pad_value=pad_value)
    return redeclare(out, lod_level=x.lod_level)


@api
def pad_constant_like(
    x: Variable, y: Variable, pad_value: float = 0.0, name: str | None = None
) -> Variable:
    """`y` padded at the end of each axis to the shape of `x`."""
    op_name, dtype = "pad_constant_like", require_variable("pad_constant_like", "y", y).dtype
    return LayerHelper(op_name, name=name).emit(
        op_name, {"X": x, "Y": y}, {"pad_value": pad_value}, dtype=dtype
    )


@api
def flip(input: Variable, dims: Sequence[int], name: str | None = None) -> Variable:
    """`input` in reverse order along `dims`."""
    return LayerHelper("flip", name=name).emit(
        "flip", {"X": input}, {"dims": dims}, out=named(name)
    )


@api
def roll(input: Variable, shifts: Any, dims: Any = None) -> Variable:
    """`input` moved round by `shifts` along `dims`; without `dims`, as one long vector."""
    if dims is not None:
        return apply("roll", input, shifts=shifts, dims=dims)
    rolled = apply("roll", reshape(input, [-1, 1]), shifts=shifts, dims=0)
    return reshape(rolled, input.shape, shape(input) if list(input.shape).count(-1) > 1 else None)
