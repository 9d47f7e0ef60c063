"""Layers that pick or place entries by id or index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.fluid._arguments import int_list, require_variable, require_variables, warn_of_ignored
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import redeclare, variable_or
from lodflow.fluid.layers.tensor._creation import zeros
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, IndexRangeError, api
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike

__all__ = [
    "embedding",
    "gather",
    "gather_nd",
    "index_sample",
    "index_select",
    "multiplex",
    "nonzero",
    "one_hot",
    "scatter",
    "scatter_nd",
    "scatter_nd_add",
    "shard_index",
    "where",
]


def looked_up(
    op_type: str,
    ids: Variable,
    size: Any,
    is_sparse: bool,
    is_distributed: bool,
    padding_idx: int | None,
    param_attr: ParamAttrLike,
    dtype: VarTypeLike,
) -> Variable:
    ids, shape = (
        require_variable("embedding", "the input", ids),
        int_list("embedding", "size", size),
    )
    if len(shape) != 2 or min(shape) < 1:
        raise ArgumentError(f"embedding: size is {shape}.", fix="give [vocabulary, width].")
    if is_distributed:
        warn_of_ignored("embedding", "is_distributed", "The table is kept in this process.")
    padding = -1
    if padding_idx is not None:
        padding = whole_number("embedding", "padding_idx", padding_idx, None)
        if padding < -shape[0]:
            raise IndexRangeError(
                f"embedding: padding_idx is {padding}, but the table has {shape[0]} rows.",
                fix="give the id that stands for padding, or None.",
            )
        padding += shape[0] if padding < 0 else 0
    helper = LayerHelper("embedding")
    table = helper.create_parameter(param_attr, shape, dtype)
    attrs = {"is_sparse": is_sparse, "is_distributed": False, "padding_idx": padding}
    return helper.emit(op_type, {"W": table, "Ids": ids}, attrs)


def encoded(op_type: str, ids: Variable, depth: Any, allow_out_of_range: bool) -> Variable:
    inputs, attrs = variable_or(depth, "depth_tensor", "depth")
    attrs["allow_out_of_range"] = allow_out_of_range
    stops = op_type == "one_hot"
    return LayerHelper(op_type).emit(op_type, {"X": ids, **inputs}, attrs, "Out", stops, "float32")


@api
def embedding(
    input: Variable,
    size: Any,
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: ParamAttrLike = None,
    dtype: VarTypeLike = "float32",
) -> Variable:
    """The rows of a new table of `size` [vocabulary, width] at the ids [..., 1]: [..., width].

    `padding_idx`, which may count from the end, gives zeros and no gradient.
    """
    settings = (size, is_sparse, is_distributed, padding_idx, param_attr, dtype)
    return looked_up("lookup_table", input, *settings)


@replayed_layer
def one_hot(input: Variable, depth: Any, allow_out_of_range: bool = False) -> Variable:
    """For ids [..., 1], float32 vectors [..., depth] that are 1 at the id."""
    return encoded("one_hot", input, depth, allow_out_of_range)


@replayed_layer
def gather(input: Variable, index: Variable, overwrite: bool = True) -> Variable:
    """The rows of `input` at `index` [n]. Whatever `overwrite`, repeats add their gradients."""
    return LayerHelper("gather").emit(
        "gather", {"X": input, "Index": index}, {"overwrite": overwrite}
    )


@api
def gather_nd(input: Variable, index: Variable, name: str | None = None) -> Variable:
    """The slices of `input` at `index` [..., k], which holds coordinates in its first k axes."""
    out = LayerHelper("gather_nd", name=name).emit("gather_nd", {"X": input, "Index": index})
    return redeclare(out, lod_level=input.lod_level)


@api
def index_select(input: Variable, index: Variable, dim: int = 0) -> Variable:
    """The entries of `input` along `dim` at `index` [n]."""
    return LayerHelper("index_select").emit(
        "index_select", {"X": input, "Index": index}, {"dim": dim}
    )


@api
def index_sample(x: Variable, index: Variable) -> Variable:
    """From each row of `x` [rows, n], the elements at its own `index` [rows, k]."""
    return LayerHelper("index_sample").emit("index_sample", {"X": x, "Index": index})


@api
def scatter(
    input: Variable,
    index: Variable,
    updates: Variable,
    name: str | None = None,
    overwrite: bool = True,
) -> Variable:
    """`input` with its rows at `index` replaced by the last of their `updates`, or by their sum."""
    inputs = {"X": input, "Ids": index, "Updates": updates}
    return LayerHelper("scatter", name=name).emit("scatter", inputs, {"overwrite": overwrite})


@api
def scatter_nd_add(
    ref: Variable, index: Variable, updates: Variable, name: str | None = None
) -> Variable:
    """`ref` with `updates` added at the coordinates `index` [..., k]."""
    inputs = {"X": ref, "Index": index, "Updates": updates}
    return LayerHelper("scatter_nd_add", name=name).emit("scatter_nd_add", inputs)


@api
def scatter_nd(index: Variable, updates: Variable, shape: Any, name: str | None = None) -> Variable:
    """Zeros of `shape` with `updates` added at the coordinates `index` [..., k]."""
    empty = zeros(shape, require_variable("scatter_nd", "updates", updates).dtype)
    return scatter_nd_add(empty, index, updates, name)


@api
def multiplex(inputs: Sequence[Variable], index: Variable) -> Variable:
    """Row i of the result is row i of `inputs[index[i]]`."""
    choices = require_variables("multiplex", "inputs", inputs)
    return LayerHelper("multiplex").emit("multiplex", {"X": choices, "Ids": index})


@api
def where(condition: Variable) -> Variable:
    """The coordinates of the true elements: int64 [count, rank]."""
    return LayerHelper("where_index").emit("where_index", {"Condition": condition}, dtype="int64")


@api
def nonzero(input: Variable, as_tuple: bool = False) -> Any:
    """As `where`, for any type. `as_tuple` gives one column [count, 1] for each axis."""
    found = where(input)
    return (
        tuple(found[:, axis : axis + 1] for axis in range(len(input.shape))) if as_tuple else found
    )


@api
def shard_index(
    input: Variable, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1
) -> Variable:
    """Each id's place within the shard `shard_id`, or `ignore_value` if another shard has it."""
    attrs = {"index_num": index_num, "nshards": nshards, "shard_id": shard_id}
    attrs["ignore_value"] = ignore_value
    return LayerHelper("shard_index").emit("shard_index", {"X": input}, attrs)
