"""Rank tables, and sequences seen as an array of time steps: the values behind `DynamicRNN`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lodflow_core.control import TensorArray, schedules, while_loop
from lodflow_core.errors import IndexRangeError, LoDError, ShapeError, plural
from lodflow_core.host import check_same_lod, host_op, index_maps, require, size_op
from lodflow_core.ir import Dim, Symbol
from lodflow_core.lod import Index, LoD
from lodflow_core.primitives import known_depth, narrow, subject, take_rows
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view

WHAT = "DynamicRNN"


def picked(x: Tensor, order: Any, count: Dim) -> Tensor:
    """Select `count` outermost sequences of `x`, or rows if it has no LoD, by a host index."""
    if x.lod is None:
        return take_rows(x, order, None, count)
    rows, lod = index_maps.picked_sequences(x.lod, order)
    return take_rows(x, rows, lod)


def item_count(x: Tensor) -> Dim:
    """The number of outermost sequences, or of rows."""
    if x.lod is None:
        return x.shape[0]
    known_depth(WHAT, x.lod)
    return x.lod.count(0)


def leading(x: Tensor, count: Dim) -> Tensor:
    """The first `count` outermost sequences of `x`, or rows."""
    have = item_count(x)
    require(
        have >= count,
        lambda: ShapeError(
            f"{WHAT}: a memory or a static input has {have} rows or sequences, but {count} "
            "sequences are running.",
            fix="give it one row, or one sequence, for each sequence of the step input.",
        ),
    )
    lod = None if x.lod is None else schedules.leading_sequences(x.lod, count)
    rows = narrow(x, 0, count if lod is None else lod.rows, axis=0)
    return view(rows, rows.shape, lod)


def array_of(count: Dim, item: Callable[[Any], Tensor]) -> TensorArray:
    """The array of `item(0)` to `item(count - 1)`, where `count` may be a symbol."""

    def add(state: Any) -> Any:
        return state[0] + 1, state[1].write(state[0], item(state[0]))

    return while_loop(lambda state: state[0] < count, add, (0, TensorArray()))[1]


@size_op("running_at")
def _running_at(sequences: LoD, step: int) -> int:
    return int(np.count_nonzero(sequences.lengths() > step))


@host_op("items_at", lambda *inputs: Symbol())
def _items_at(sequences: LoD, step: int) -> Index:
    if not 0 <= step < sequences.longest():
        raise IndexRangeError(
            f"{WHAT}: there is no step {step}, as the longest sequence has "
            f"{plural(sequences.longest(), 'item')}.",
            fix="give the batch at least one sequence that is not empty.",
        )
    order, _, steps = schedules.time_major(sequences, False)
    return order[steps.offsets[0][step] : steps.offsets[0][step + 1]]


@dataclass(frozen=True, eq=False)
class RankTable:
    """The sequences of one level, longest first. `through` is the LoD down to that level."""

    through: Any

    @staticmethod
    def of(x: Tensor, level: int) -> RankTable:
        depth = 0 if x.lod is None else known_depth(WHAT, x.lod)
        if not 0 <= level < depth:
            has = f"{plural(depth, 'LoD level')}, so no level {level}" if depth else "no LoD"
            raise LoDError(
                f"{WHAT}: {subject(x, 'the step input')} has {has} to step along.",
                fix="declare and feed it with a LoD; for padded data, use StaticRNN or layers.rnn.",
            )
        return RankTable(index_maps.levels(x.lod, 0, level + 1))

    @property
    def level(self) -> int:
        return self.through.depth - 1

    @property
    def sequences(self) -> Any:
        """One level, whose rows are the items that the steps visit."""
        return index_maps.levels(self.through, self.level, None)

    def running_at(self, step: Any) -> Dim:
        return _running_at(self.sequences, step)

    def in_rank_order(self, x: Tensor) -> Tensor:
        have, count = item_count(x), self.sequences.count()
        require(
            have == count,
            lambda: ShapeError(
                f"{WHAT}: {subject(x, 'a memory or a static input')} has {have} rows or sequences, "
                f"but the step input has {count} sequences.",
                fix="give it one row, or one sequence, for each sequence of the step input.",
            ),
        )
        return picked(x, schedules.longest_first(self.sequences), count)

    def joined(self, array: TensorArray) -> Tensor:
        """The sequences whose steps are the items of `array`."""
        every, count = array.concat(), self.sequences.rows
        have = item_count(every)
        require(
            have == count,
            lambda: ShapeError(
                f"{WHAT}: the steps gave {have} rows or sequences in all, for {count} items.",
                fix="give each output one row, or one sequence, for each running sequence.",
            ),
        )
        y = picked(every, schedules.time_major(self.sequences, False)[1], count)
        return view(
            y,
            y.shape,
            self.through if y.lod is None else index_maps.nested_lods(self.through, y.lod),
        )


@dataclass(frozen=True, eq=False)
class Steps:
    """A lazy tensor array whose item t holds step t of each sequence of `x` that is that long."""

    x: Tensor
    table: RankTable

    @staticmethod
    def of(x: Tensor, table: RankTable) -> Steps:
        check_same_lod(WHAT, table.through, RankTable.of(x, table.level).through)
        return Steps(x, table)

    def read(self, step: Any) -> Tensor:
        table, x = self.table, self.x
        items = view(x, x.shape, index_maps.levels(x.lod, table.level + 1, None))
        return picked(items, _items_at(table.sequences, step), table.running_at(step))

    def as_array(self) -> TensorArray:
        return array_of(self.table.sequences.longest(), self.read)
