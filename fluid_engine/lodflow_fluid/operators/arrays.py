"""Tensor arrays, rank tables, and the ops that route rows by a mask."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core.base import context
from lodflow_core.control import TensorArray
from lodflow_core.errors import IndexRangeError, LoDError, LodflowError, ShapeError, Site, plural
from lodflow_core.host import check_op, host_op, index_maps, require, require_level
from lodflow_core.ir import Scalar, Symbol
from lodflow_core.lod import LoD, brief
from lodflow_core.primitives import as_axis, dense, move_axis, subject, to_host
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import keep, leaf, view
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.graph.variable import Trust, Variable
from lodflow_fluid.host_tensors import as_host_tensor, size_of
from lodflow_fluid.lowering.frames import Frame
from lodflow_fluid.lowering.rank_tables import (
    RankTable,
    Steps,
    array_of,
    item_count,
    leading,
    picked,
)
from lodflow_fluid.op_table import control_operator, operator
from lodflow_ops import functional as ops


def declared_like(slot: str, varying_rows: bool = False, levels: int = 0) -> Any:
    """Declares every output as the input in `slot` is, with `levels` more LoD levels."""

    def declare(op: Operator) -> None:
        x = op.input_var(slot)
        shape = (-1, *x.shape[1:]) if varying_rows and x.shape else x._shape
        for name in op.outputs:
            for out in op.output_vars(name):
                out.declare(shape, x.dtype, max(x.lod_level + levels, 0))
                out._trust = Trust.GUESSED

    return declare


def _declare_size(op: Operator) -> None:
    op.output_var("Out").declare([1], "int64")


def _lod_source(variable: Variable) -> Variable:
    """The variable from which this one has its LoD, by a feed or a layer that sets one."""
    seen = set()
    while variable.op is not None and variable not in seen:
        seen.add(variable)
        source = variable.op.input_var("X")
        if source is None or variable.op.type in ("lod_reset", "beam_search"):
            break
        variable = source
    return variable


@check_op("check_beam_levels")
def _check_beam_levels(lod: LoD | None, name: str, giver: str, site: Site | None) -> None:
    if lod is not None and lod.depth == 2:
        return
    has = "no LoD" if lod is None else f"{plural(lod.depth, 'LoD level')}, {lod.tolist()!s:.60}"
    each = "[0, 1, ..., sources]" if lod is None else brief(range(lod.rows + 1), 4)
    raise LoDError(
        f"The ids {name!r} that start a beam search have {has}{giver}, but they need two levels.",
        f"For one start id a source, the offsets are [{each}, {each}].",
        fix="feed the start ids and scores with lod_level=2 and the lengths [[1] * n, [1] * n], "
        "or lod_reset both from such an input.",
        site=site,
    )


def _require_beam_lod(op: Operator, frame: Frame, x: Tensor) -> None:
    """Refuse ids without a beam's two LoD levels here, before the loop fails far from the cause."""
    array = op.output_var("Out")
    for reader in frame.walk.readers.get(array, ()):
        if reader.type == "beam_search_decode" and reader.input_var("Ids") is array:
            source = _lod_source(op.input_var("X"))
            is_reset = source.op is not None and source.op.type == "lod_reset"
            giver = ", from lod_reset" if is_reset else ", as fed" if source.is_data else ""
            if x.lod is None or x.lod.depth != 2:
                _check_beam_levels(x.lod, source.name, giver, source.site)


@control_operator("write_to_array", declare=declared_like("X"))
def _write_to_array(op: Operator, frame: Frame) -> None:
    out, x = op.output_var("Out"), dense(frame.input(op, "X"))
    array, index = frame.read(out), size_of(frame.input(op, "I"))
    _require_beam_lod(op, frame, x)
    x = leaf(x) if out.name in frame.walk.always_stopped else x
    if context.builder is not None or index < 0:
        frame.write(out, array.write(index, x))
    else:  # Fluid's items may differ in rank and type too
        written = TensorArray()
        written.item, written._items = x.clone(keep), array._items.put(index, x)
        frame.write(out, written)


@control_operator("read_from_array", declare=declared_like("X"))
def _read_from_array(op: Operator, frame: Frame) -> None:
    source, index = op.input_var("X"), size_of(frame.input(op, "I"))
    array = frame.values.get(source)
    if not isinstance(array, Steps):
        array = frame.read(source)
        length = array.length
        require(
            (index >= 0) & (index < length),
            lambda: IndexRangeError(
                f"array_read: the index is {index}, but the length of {source.name!r} is {length}.",
                fix="write an item with array_write before reading it.",
            ),
        )
    frame.write(op.output_var("Out"), array.read(index))


@operator("lod_array_length", infer=False, declare=_declare_size)
def _lod_array_length(X: TensorArray) -> Tensor:
    return as_host_tensor([X.length])


def _declare_joined(op: Operator) -> None:
    x, axis = op.input_var("X"), op.attr("axis")
    shape = list(x.shape)
    if op.attr("use_stack"):
        shape.insert(axis if axis >= 0 else len(shape) + 1 + axis, -1)
    elif -len(shape) <= axis < len(shape):
        shape[axis] = -1
    op.output_var("Out").declare(shape, x.dtype)
    op.output_var("OutIndex").declare([-1], "int32")


@operator("tensor_array_to_tensor", "Out OutIndex", infer=False, declare=_declare_joined)
def _tensor_array_to_tensor(X: TensorArray, *, axis: int = 0, use_stack: bool = False) -> Any:
    count = X.length
    require(
        count > 0,
        lambda: ShapeError(
            "tensor_array_to_tensor: the array is empty.", fix="write at least one item."
        ),
    )
    first = X.read(0)
    axis = as_axis("tensor_array_to_tensor", axis, first.ndim + use_stack)
    measured = min(axis, first.ndim - 1)

    def sizes() -> Tensor:
        each = array_of(count, lambda at: as_host_tensor([X.read(at).shape[measured]], "int32"))
        return each.concat()

    if use_stack:
        return move_axis(X.stack(), 0, axis), sizes
    if axis == 0:
        return X.concat(), sizes
    if isinstance(count, Scalar):
        turned = array_of(count, lambda at: move_axis(X.read(at), axis, 0))
        joined = move_axis(turned.concat(), 0, axis)
    else:
        joined = ops.concat([item.values for item in X], axis)
    return ops.with_lod(joined, first.lod), sizes


@operator("lod_rank_table", infer=False)
def _lod_rank_table(X: Tensor, *, level: int = 0) -> RankTable:
    return RankTable.of(X, level)


@operator("max_sequence_len", infer=False, declare=_declare_size)
def _max_sequence_len(RankTable: RankTable) -> Tensor:
    return as_host_tensor([RankTable.sequences.longest()])


@operator("lod_tensor_to_array", infer=False, declare=declared_like("X", True, -1))
def _lod_tensor_to_array(X: Tensor, RankTable: RankTable) -> Steps:
    return Steps.of(X, RankTable)


@control_operator("array_to_lod_tensor", declare=declared_like("X", True, 1))
def _array_to_lod_tensor(op: Operator, frame: Frame) -> None:
    held, table = frame.values.get(op.input_var("X")), frame.input(op, "RankTable")
    is_whole = isinstance(held, Steps) and held.table is table
    frame.write(op.output_var("Out"), held.x if is_whole else table.joined(frame.input(op, "X")))  # type: ignore[union-attr]


@operator("reorder_lod_tensor_by_rank", infer=False, declare=declared_like("X"))
def _reorder_lod_tensor_by_rank(X: Tensor, RankTable: RankTable) -> Tensor:
    return RankTable.in_rank_order(X)


@operator("shrink_rnn_memory", infer=False, declare=declared_like("X", True))
def _shrink_rnn_memory(X: Tensor, I: Tensor, RankTable: RankTable) -> Tensor:  # noqa: E741
    return leading(X, RankTable.running_at(size_of(I)))


def _mask_error(label: str, have: Any, count: Any) -> LodflowError:
    return ShapeError(
        f"IfElse: the condition selects {count} rows or sequences, but {label} has {have}.",
        fix="give one truth value for each row, and have each block keep the rows that it got.",
    )


@host_op("mask_sides", lambda mask: (Symbol(), Scalar(), Symbol(), Scalar(), Symbol()))
def _mask_sides(mask: Any) -> tuple[Any, ...]:
    """The indices and count of the true rows, those of the false, and each row's place in both."""
    flat = np.asarray(mask, bool).reshape(-1)
    true, false = np.flatnonzero(flat), np.flatnonzero(~flat)
    return true, len(true), false, len(false), np.argsort(np.concatenate([true, false]))


@operator("split_lod_tensor", "OutTrue OutFalse", infer=False, declare=declared_like("X", True))
def _split_lod_tensor(X: Tensor, Mask: Tensor, *, level: int = 0) -> tuple[Tensor, Tensor]:
    if level:
        require_level("split_lod_tensor", subject(X), X.lod, level)
        X = view(X, X.shape, index_maps.levels(X.lod, level, None))
    true, true_count, false, false_count, _ = _mask_sides(to_host(Mask))
    have, count = item_count(X), true_count + false_count
    require(have == count, lambda: _mask_error(subject(X), have, count))
    return picked(X, true, true_count), picked(X, false, false_count)


@operator("merge_lod_tensor", infer=False, declare=declared_like("InTrue", True))
def _merge_lod_tensor(
    X: Tensor, Mask: Tensor, InTrue: Tensor, InFalse: Tensor, *, level: int = 0
) -> Tensor:
    _, true_count, _, false_count, order = _mask_sides(to_host(Mask))
    true_has, false_has = item_count(InTrue), item_count(InFalse)
    require(true_has == true_count, lambda: _mask_error("the true output", true_has, true_count))
    require(false_has == false_count, lambda: _mask_error("the false one", false_has, false_count))
    merged = picked(ops.concat([InTrue, InFalse]), order, true_count + false_count)
    if not level:
        return merged
    require_level("merge_lod_tensor", subject(X), X.lod, level)
    return ops.with_lod(
        merged, index_maps.nested_lods(index_maps.levels(X.lod, 0, level), merged.lod)
    )
