"""Layers on LoD tensors: [rows, ...], divided into sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.fluid._arguments import width_of
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentTypeError, api
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike, var_type

__all__ = [
    "sequence_concat",
    "sequence_conv",
    "sequence_enumerate",
    "sequence_expand",
    "sequence_expand_as",
    "sequence_first_step",
    "sequence_last_step",
    "sequence_mask",
    "sequence_pad",
    "sequence_pool",
    "sequence_reshape",
    "sequence_reverse",
    "sequence_scatter",
    "sequence_slice",
    "sequence_softmax",
    "sequence_unpad",
]


@api
def sequence_conv(
    input: Variable,
    num_filters: int,
    filter_size: int = 3,
    filter_stride: int = 1,
    padding: bool = True,
    padding_start: int | None = None,
    bias_attr: ParamAttrLike = None,
    param_attr: ParamAttrLike = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """Convolve along each sequence: [rows, width] to [rows, num_filters].

    The window starts `padding_start` rows from each row, by default -(filter_size // 2), and reads
    zeros outside its sequence. As in Fluid, sequences are padded whatever `padding` says.
    """
    op_name = "sequence_conv"
    helper = LayerHelper(op_name, name=name, bias_attr=bias_attr, act=act)
    size = whole_number(op_name, "filter_size", filter_size, 1)
    shape = [size * width_of(op_name, input), whole_number(op_name, "num_filters", num_filters, 1)]
    weight = helper.create_parameter(param_attr, shape, input.dtype)
    start = -(size // 2) if padding_start is None else padding_start
    attrs = {
        "contextLength": size,
        "contextStart": whole_number(op_name, "padding_start", start, None),
        "contextStride": filter_stride,
    }
    out = helper.emit(op_name, {"X": input, "Filter": weight}, attrs)
    return helper.append_activation(helper.append_bias_op(out))


@api
def sequence_softmax(input: Variable, use_cudnn: bool = False, name: str | None = None) -> Variable:
    """Softmax within each sequence of `input`, which is [rows] or [rows, 1]."""
    helper = LayerHelper("sequence_softmax", name=name)
    return helper.emit("sequence_softmax", {"X": input}, {"use_cudnn": use_cudnn})


@api
def sequence_pool(
    input: Variable, pool_type: str, is_test: bool = False, pad_value: float = 0.0
) -> Variable:
    """One row for each sequence of the last level, which the result loses.

    `pool_type` is "average", "sum", "sqrt", "max", "first" or "last". An empty sequence gives
    `pad_value`.
    """
    op_name = "sequence_pool"
    attrs = {
        "pooltype": pool_type.upper() if isinstance(pool_type, str) else pool_type,
        "is_test": is_test,
        "pad_value": pad_value,
    }
    out, places = LayerHelper(op_name).emit(op_name, {"X": input}, attrs, "Out MaxIndex")
    places.stop_gradient = attrs["pooltype"] == "MAX"
    return out


@api
def sequence_first_step(input: Variable) -> Variable:
    """The first row of each sequence: [sequences, ...]."""
    return sequence_pool(input, "first")


@api
def sequence_last_step(input: Variable) -> Variable:
    """The last row of each sequence: [sequences, ...]."""
    return sequence_pool(input, "last")


@api
def sequence_concat(input: Sequence[Variable], name: str | None = None) -> Variable:
    """Join sequence i of every input into one sequence."""
    if not isinstance(input, list | tuple) or not input:
        raise ArgumentTypeError(
            "sequence_concat: the input is not a list of variables.",
            fix="write sequence_concat([a, b]).",
        )
    return LayerHelper("sequence_concat", name=name).emit("sequence_concat", {"X": list(input)})


@api
def sequence_slice(
    input: Variable, offset: Variable, length: Variable, name: str | None = None
) -> Variable:
    """From each sequence, `length` rows that start at `offset`; both are [sequences, 1]."""
    inputs = {"X": input, "Offset": offset, "Length": length}
    return LayerHelper("sequence_slice", name=name).emit("sequence_slice", inputs)


@api
def sequence_expand(
    x: Variable, y: Variable, ref_level: int = -1, name: str | None = None
) -> Variable:
    """Repeat sequence i of `x` as often as entry i at `ref_level` of the LoD of `y` is long.

    Each copy is a sequence of its own. If `x` has no LoD, its rows are repeated, and the result
    has none.
    """
    attrs = {"ref_level": whole_number("sequence_expand", "ref_level", ref_level, -1)}
    helper = LayerHelper("sequence_expand", name=name)
    return helper.emit("sequence_expand", {"X": x, "Y": y}, attrs)


@api
def sequence_expand_as(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """Repeat row i of `x` for every row of sequence i of `y`, whose LoD the result has."""
    return LayerHelper("sequence_expand_as", name=name).emit("sequence_expand_as", {"X": x, "Y": y})


@api
def sequence_pad(
    x: Variable, pad_value: Variable, maxlen: int | None = None, name: str | None = None
) -> tuple[Variable, Variable]:
    """`x` [rows, ...] as [sequences, maxlen, ...], and the lengths [sequences].

    `pad_value` holds one value or one row. `maxlen` is the longest length by default.
    """
    op_name = "sequence_pad"
    attrs = {"padded_length": -1 if maxlen is None else whole_number(op_name, "maxlen", maxlen, -1)}
    inputs = {"X": x, "PadValue": pad_value}
    out, lengths = LayerHelper(op_name, name=name).emit(op_name, inputs, attrs, "Out Length")
    pad_value.stop_gradient = lengths.stop_gradient = True
    return out, lengths


@api
def sequence_unpad(x: Variable, length: Variable, name: str | None = None) -> Variable:
    """The first `length` [sequences] steps of `x` [sequences, steps, ...], as a LoD tensor."""
    helper = LayerHelper("sequence_unpad", name=name)
    return helper.emit("sequence_unpad", {"X": x, "Length": length})


@api
def sequence_reshape(input: Variable, new_dim: int) -> Variable:
    """The values of each sequence of `input` [rows, width], in rows of `new_dim`."""
    attrs = {"new_dim": whole_number("sequence_reshape", "new_dim", new_dim, 1)}
    return LayerHelper("sequence_reshape").emit("sequence_reshape", {"X": input}, attrs)


@api
def sequence_scatter(
    input: Variable, index: Variable, updates: Variable, name: str | None = None
) -> Variable:
    """`input` [n, width] with sequence i of `updates` added to row i, at sequence i of `index`."""
    inputs = {"X": input, "Ids": index, "Updates": updates}
    return LayerHelper("sequence_scatter", name=name).emit("sequence_scatter", inputs)


@api
def sequence_enumerate(
    input: Variable, win_size: int, pad_value: int = 0, name: str | None = None
) -> Variable:
    """Each id of `input` [rows, 1] and those after it in its sequence: [rows, win_size]."""
    op_name = "sequence_enumerate"
    attrs = {
        "win_size": whole_number(op_name, "win_size", win_size, 1),
        "pad_value": whole_number(op_name, "pad_value", pad_value, None),
    }
    return LayerHelper(op_name, name=name).emit(op_name, {"X": input}, attrs, stop_gradient=True)


@api
def sequence_mask(
    x: Variable, maxlen: Any = None, dtype: VarTypeLike = "int64", name: str | None = None
) -> Variable:
    """For lengths `x` [...], a mask [..., maxlen] that is 1 below each length.

    `maxlen` is an int or a variable, and by default the greatest length.
    """
    op_name = "sequence_mask"
    inputs, attrs = {"X": x}, {"out_dtype": int(var_type(dtype))}
    if isinstance(maxlen, Variable):
        inputs["MaxLenTensor"] = maxlen
    elif maxlen is not None:
        attrs["maxlen"] = whole_number(op_name, "maxlen", maxlen, -1)
    helper = LayerHelper(op_name, name=name)
    return helper.emit(op_name, inputs, attrs, "Y", stop_gradient=True, dtype=dtype)


@api
def sequence_reverse(x: Variable, name: str | None = None) -> Variable:
    """`x` with the rows of each sequence in reverse order."""
    helper = LayerHelper("sequence_reverse", name=name)
    return helper.emit("sequence_reverse", {"X": x}, outputs="Y")
