"""Tensor arrays, and the rank tables that put sequences into them step by step."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._arguments import require_array, require_variable
from lodflow.fluid.layer_helper import LayerHelper
from lodflow_core.errors import ArgumentTypeError, DTypeError, IndexRangeError, api
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarType, VarTypeLike

__all__ = [
    "array_length",
    "array_read",
    "array_write",
    "create_array",
    "reorder_lod_tensor_by_rank",
]


def _require_index(op_name: str, i: Any) -> None:
    fix = "make it with layers.fill_constant([1], 'int64', value)."
    if not isinstance(i, Variable):
        raise ArgumentTypeError(f"{op_name}: the index is {i!r:.40}, not a variable.", fix=fix)
    if i.dtype not in (VarType.INT64, VarType.INT32):
        raise DTypeError(f"{op_name}: the index {i.name!r} is {i.dtype}, not an integer.", fix=fix)


def _list_index(op_name: str, i: Variable, limit: int) -> int:
    index = int(i.numpy().item())
    if not 0 <= index < limit:
        raise IndexRangeError(
            f"{op_name}: the index is {index}, but it must be from 0 to {limit - 1}.",
            fix="write the items in order, and each before it is read.",
        )
    return index


def _new_array(helper: LayerHelper, dtype: VarTypeLike, name: str | None = None) -> Variable:
    name = name or f"{helper.name}.out"
    return helper.create_variable(name=name, type=VarType.LOD_TENSOR_ARRAY, dtype=dtype)


@api
def create_array(dtype: VarTypeLike) -> Any:
    """An empty tensor array; in dygraph, a list."""
    return [] if in_dygraph_mode() else _new_array(LayerHelper("array"), dtype)


@api
def array_write(x: Variable, i: Variable, array: Any = None) -> Any:
    """Put `x` at the index `i` [1] of `array`, or of a new array, and return the array."""
    require_variable("array_write", "x", x)
    _require_index("array_write", i)
    if array is not None:
        require_array("array_write", array)
    if in_dygraph_mode():
        array = [] if array is None else array
        index = _list_index("array_write", i, len(array) + 1)
        array[index : index + 1] = [x]
        return array
    helper = LayerHelper("array_write")
    array = _new_array(helper, getattr(x, "dtype", None)) if array is None else array
    helper.append_op(type="write_to_array", inputs={"X": x, "I": i}, outputs={"Out": array})
    return array


@api
def array_read(array: Any, i: Variable) -> Variable:
    """The item at the index `i` [1], with its LoD."""
    require_array("array_read", array)
    _require_index("array_read", i)
    if in_dygraph_mode():
        return array[_list_index("array_read", i, len(array))]
    return LayerHelper("array_read").emit("read_from_array", {"X": array, "I": i})


@api
def array_length(array: Any) -> Any:
    """One more than the greatest index written: int64 [1]; in dygraph, an int."""
    require_array("array_length", array)
    if in_dygraph_mode():
        return len(array)
    helper = LayerHelper("array_length")
    return helper.emit("lod_array_length", {"X": array}, stop_gradient=True, dtype="int64")


@api
def lod_rank_table(x: Variable, level: int = 0) -> Variable:
    """The sequences of `level` in order, longest first."""
    helper = LayerHelper("lod_rank_table")
    table = helper.create_variable(name=helper.name, type=VarType.LOD_RANK_TABLE)
    helper.append_op("lod_rank_table", {"X": x}, {"Out": table}, {"level": level})
    return table


@api
def max_sequence_len(rank_table: Variable) -> Variable:
    """The longest length in a rank table: int64 [1]."""
    helper = LayerHelper("max_seqence_len")  # Fluid's spelling
    return helper.emit("max_sequence_len", {"RankTable": rank_table}, dtype="int64")


@api
def lod_tensor_to_array(x: Variable, table: Variable) -> Variable:
    """An array whose item t holds step t of the sequences that are that long, longest first."""
    helper = LayerHelper("lod_tensor_to_array")
    array = _new_array(helper, x.dtype, helper.name)
    helper.append_op("lod_tensor_to_array", {"X": x, "RankTable": table}, {"Out": array})
    return array


@api
def array_to_lod_tensor(x: Variable, table: Variable) -> Variable:
    """The reverse of `lod_tensor_to_array`."""
    helper = LayerHelper("array_to_lod_tensor")
    return helper.emit("array_to_lod_tensor", {"X": x, "RankTable": table})


@api
def reorder_lod_tensor_by_rank(x: Variable, rank_table: Variable) -> Variable:
    """The outermost sequences of `x`, or its rows, in the order of the table."""
    helper = LayerHelper("reorder_lod_tensor_by_rank")
    return helper.emit("reorder_lod_tensor_by_rank", {"X": x, "RankTable": rank_table})


@api
def shrink_memory(x: Variable, i: Variable, table: Variable) -> Variable:
    """The part of a reordered `x` that belongs to the sequences that reach step `i`."""
    helper = LayerHelper("shrink_memory")
    return helper.emit("shrink_rnn_memory", {"X": x, "I": i, "RankTable": table})
