"""Host ops on a LoD's structure. Most sequence ops are one of these index maps, then a `take`.

In an index map, -1 stands for a row of zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lodflow_core.errors import IndexRangeError, LoDError, ShapeError, plural
from lodflow_core.host.sizes import check_same_lod, host_op, index_op, made_at
from lodflow_core.ir.values import AnyLoD, Symbol, SymbolicLoD
from lodflow_core.lod import Index, LoD, frozen, offsets_of


def cached(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the result on the LoD that is the first argument."""

    @functools.wraps(function)
    def call(lod: LoD, *rest: Any) -> Any:
        return lod.derived((function.__name__, *rest), lambda: function(lod, *rest))

    return call


def derive(levels: Sequence[Any], source: LoD) -> Any:
    """An unchecked LoD of `levels`, attributed to the line that made `source`; None if empty."""
    return LoD._trusted(levels, source.site) if len(levels) else None


def descend(lod: LoD, level: int, items: Index) -> tuple[list[Index], Index]:
    """Select the sequences `items` of `level`. Returns their offsets at each level, and their rows.

    At `level == lod.depth` the items are rows.
    """
    levels = []
    for offsets in lod.offsets[level:]:
        starts = offsets[items]
        picked, items = spans(starts, offsets[items + 1] - starts)
        levels.append(picked)
    return levels, frozen(items)


def spans(starts: Index, lengths: Index) -> tuple[Index, Index]:
    """The offsets of runs laid end to end, and the concatenation of `range(start, start + n)`."""
    offsets = offsets_of(lengths)
    return offsets, np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


@host_op(
    "lod_levels",
    lambda lod, start, stop: SymbolicLoD(lod.depth and len(range(lod.depth)[start:stop])),
)
@cached
def _lod_levels(lod: LoD, start: int | None, stop: int | None) -> LoD | None:
    return derive(lod.offsets[start:stop], lod)


def levels(lod: AnyLoD, start: int | None, stop: int | None) -> Any:
    """The LoD made of `lod`'s levels `start:stop`; None if that leaves none."""
    if lod.depth is not None:
        kept = len(range(lod.depth)[start:stop])
        if kept in (0, lod.depth):
            return lod if kept else None
    return _lod_levels(lod, start, stop)


@host_op("lod_segments", lambda lod, level: SymbolicLoD(1, getattr(lod, "known_rows", None)))
@cached
def _lod_segments(lod: LoD, level: int) -> LoD:
    return derive([lod.row_offsets(level)], lod)


def segments(lod: AnyLoD, level: int = -1) -> Any:
    """The one-level LoD that divides the rows among the sequences of `level`."""
    return lod if lod.depth == 1 else _lod_segments(lod, level)


@index_op("lod_lengths")
def lod_lengths(lod: LoD, level: int) -> Index:
    """Each sequence's length at `level`: [sequences]."""
    return lod.lengths(level)


@index_op("lod_row_ids")
def lod_row_ids(lod: LoD) -> Index:
    """The innermost sequence that holds each row: [rows]."""
    return lod.row_ids()


@index_op("lod_positions")
def lod_positions(lod: LoD) -> Index:
    """Each row's position in its innermost sequence: [rows]."""
    return lod.positions()


@index_op("end_rows")
@cached
def end_rows(lod: LoD, last: bool) -> Index:
    """Each sequence's first or last row, or -1 if it is empty: [sequences]."""
    offsets = lod.offsets[-1]
    return frozen(np.where(lod.lengths() > 0, offsets[1:] - 1 if last else offsets[:-1], -1))


@index_op("window_rows")
@cached
def window_rows(lod: LoD, size: int, start: int, dilation: int) -> Index:
    """[rows, size]: the rows at `start`, `start + dilation`, ... from each row, in its sequence."""
    shifts = start + dilation * np.arange(size)
    positions = lod.positions()[:, None] + shifts
    inside = (positions >= 0) & (positions < lod.lengths()[lod.row_ids()][:, None])
    return frozen(np.where(inside, np.arange(lod.rows)[:, None] + shifts, -1))


@index_op("padded_places")
@cached
def padded_places(lod: LoD, *sizes: int) -> Index:
    """[rows]: each row's flat index in an array [sequences, *sizes], with one size a level."""
    places = np.arange(lod.count(0))
    for level, size in enumerate(sizes):
        _, places = spans(places * size, lod.lengths(level))
    return frozen(places)


@index_op("padded_rows")
@cached
def padded_rows(lod: LoD, *sizes: int) -> Index:
    """[sequences, *sizes]: the row at each place of the padded array."""
    rows = np.full((lod.count(0), *sizes), -1)
    rows.reshape(-1)[padded_places(lod, *sizes)] = np.arange(lod.rows)
    return frozen(rows)


def _same_depth(lod: AnyLoD, *rest: Any) -> tuple[Symbol, SymbolicLoD]:
    return Symbol(), SymbolicLoD(lod.depth)


def _refill(lod: LoD, level: int, offsets: Index, items: Index) -> tuple[Index, LoD]:
    """The rows and LoD that result when the sequences of `level` hold `items` instead."""
    below, rows = descend(lod, level + 1, items)
    return rows, derive([*lod.offsets[:level], offsets, *below], lod)


@host_op("reversed_rows", _same_depth)
@cached
def reversed_rows(lod: LoD, level: int) -> tuple[Index, LoD]:
    """The index map [rows] and the LoD that reverse the items of each sequence of `level`."""
    offsets = lod.offsets[level := level % lod.depth]
    mirror = np.repeat(offsets[:-1] + offsets[1:] - 1, lod.lengths(level))
    return _refill(lod, level, offsets, mirror - np.arange(offsets[-1]))


def _one_per_sequence(op_name: str, name: str, given: ArrayLike, count: int) -> Index:
    array = np.asarray(given, np.int64)
    if array.ndim and array.shape not in ((count,), (count, 1)):
        raise ShapeError(
            f"{op_name}: {name} has the shape {array.shape}, for {plural(count, 'sequence')}.",
            fix="give one number, or one for each sequence.",
        )
    return np.broadcast_to(array.reshape(-1) if array.ndim else array, count)


@host_op("sliced_rows", _same_depth)
def sliced_rows(
    lod: LoD, level: int, start: ArrayLike, length: Any, clip: bool
) -> tuple[Index, LoD]:
    """The index map and the LoD that keep `length` items from `start` in each sequence."""
    have = lod.lengths(level := level % lod.depth)
    given = _one_per_sequence("sequence_slice", "start", start, len(have))
    first = np.where(given < 0, given + have, given)
    if clip:
        first = np.clip(first, 0, have)
    wanted = have - first
    if length is not None:
        asked = _one_per_sequence("sequence_slice", "length", length, len(have))
        wanted = np.minimum(asked, wanted) if clip else asked
    wrong = (first < 0) | (first > have) | (wanted < 0) | (wanted > have - first)
    if wrong.any():
        at = int(np.argmax(wrong))
        extent = "" if length is None else f" of length {wanted[at]}"
        raise IndexRangeError(
            f"sequence_slice: sequence {at} has length {have[at]}, so it has no slice{extent} "
            f"that starts at {given[at]}.",
            fix="keep each slice inside its sequence, or pass clip=True to cut it short.",
        )
    return _refill(lod, level, *spans(lod.offsets[level][:-1] + first, wanted))


def _join(lods: Sequence[LoD]) -> LoD:
    joined = [
        offsets_of(np.concatenate([lod.lengths(level) for lod in lods]))
        for level in range(lods[0].depth)
    ]
    return derive(joined, lods[0])


def require_one_depth(op_name: str, depths: Sequence[int | None]) -> None:
    """Require all known LoD depths to be equal."""
    known = sorted({depth for depth in depths if depth is not None})
    if len(known) > 1:
        raise LoDError(
            f"{op_name}: one input has {plural(known[0], 'LoD level')} and another has "
            f"{known[-1]}.",
            fix="give all inputs the same depth, or drop their LoDs with .values.",
        )


@host_op("joined_lods", lambda *lods: SymbolicLoD(getattr(lods[0], "depth", None)))
def joined_lods(*lods: LoD | None) -> LoD | None:
    """The LoD of batches laid one after another."""
    require_one_depth("concat", [0 if lod is None else lod.depth for lod in lods])
    return None if lods[0] is None else _join([lod for lod in lods if lod is not None])


@host_op("interleaved_rows", lambda level, lod, *rest: _same_depth(lod))
def interleaved_rows(level: int, *lods: LoD) -> tuple[Index, LoD]:
    """Join sequence i of every LoD. The rows index the inputs laid one after another."""
    require_one_depth("sequence_concat", [lod.depth for lod in lods])
    first, level = lods[0], level % lods[0].depth
    for other in lods[1:]:
        check_same_lod("sequence_concat", levels(first, 0, level), levels(other, 0, level))
        if other.count(level) != first.count(level):
            raise LoDError(
                f"sequence_concat: one input has {plural(first.count(level), 'sequence')} and "
                f"another has {other.count(level)}.",
                *made_at(first=first, other=other),
                fix="give each input one sequence per result; ops.concat appends whole batches.",
            )
    joined = _join(lods)
    order = np.arange(joined.count(level)).reshape(len(lods), first.count(level)).T.reshape(-1)
    (offsets, *below), rows = descend(joined, level, order)
    return rows, derive([*first.offsets[:level], offsets[:: len(lods)], *below], first)


def resolve_indices(op_name: str, indices: ArrayLike, count: int, noun: str) -> Index:
    """Check indices or a mask against `count` items, and count negative ones from the end."""
    indices = np.asarray(indices)
    if indices.dtype.kind == "b":
        if indices.shape != (count,):
            raise ShapeError(
                f"{op_name}: the mask has the shape {indices.shape}, for {plural(count, noun)}.",
                fix=f"give one truth value for each {noun}.",
            )
        return np.flatnonzero(indices)
    wrong = (indices < -count) | (indices >= count)
    if wrong.any():
        raise IndexRangeError(
            f"{op_name}: index {indices[wrong].flat[0]} is out of range for {plural(count, noun)}.",
            fix=f"use an index from {-count} to {count - 1}."
            if count
            else "check for an empty batch.",
        )
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices + count, indices)


@host_op("picked_sequences", _same_depth)
def picked_sequences(lod: LoD, indices: ArrayLike) -> tuple[Index, LoD]:
    """The index map and the LoD that select outermost sequences, by indices or by a mask."""
    items = resolve_indices("indexing", indices, lod.count(0), "sequence").reshape(-1)
    picked, rows = descend(lod, 0, items)
    return rows, derive(picked, lod)


@index_op("sliced_range")
def sliced_range(count: int, start: int | None, stop: int | None, step: int | None) -> Index:
    """`range(count)[start:stop:step]` as an array."""
    return frozen(np.arange(*slice(start, stop, step).indices(count)))


@index_op("repeated_range")
def repeated_range(count: int, repeats: ArrayLike) -> Index:
    """`range(count)` with each number repeated: `repeats` is one count, or [count]."""
    repeats = _one_per_sequence("sequence_repeat", "repeats", repeats, count)
    if (repeats < 0).any():
        raise IndexRangeError(
            f"sequence_repeat: a sequence cannot be repeated {repeats.min()} times.",
            fix="give counts of 0 or more.",
        )
    return frozen(np.repeat(np.arange(count), repeats))


@host_op("filtered_rows", _same_depth)
def filtered_rows(lod: LoD, keep: ArrayLike) -> tuple[Index, LoD]:
    """The rows where `keep` is true, each staying in its sequence."""
    rows = resolve_indices("sequence_filter", keep, lod.rows, "row")
    return frozen(rows), derive([*lod.offsets[:-1], np.searchsorted(rows, lod.offsets[-1])], lod)


@index_op("whole_windows")
def whole_windows(lod: LoD, reach: int) -> Any:
    """bool [rows]: whether each row is followed by at least `reach` more in its sequence."""
    return lod.positions() + reach < lod.lengths()[lod.row_ids()]


@host_op("lod_from_lengths", lambda lengths: SymbolicLoD(1))
def lod_from_lengths(lengths: ArrayLike) -> LoD:
    """A one-level LoD from lengths of shape [sequences] or [sequences, 1]."""
    array = np.asarray(lengths)
    return LoD.from_lengths([array[:, 0] if array.shape[1:] == (1,) else array])


@host_op(
    "nested_lods",
    lambda outer, inner: SymbolicLoD(outer.depth and inner.depth and outer.depth + inner.depth),
)
def nested_lods(outer: LoD, inner: LoD) -> LoD:
    """The levels of `outer`, whose rows are the outermost sequences of `inner`, then `inner`'s."""
    return derive([*outer.offsets, *inner.offsets], inner)


@host_op("one_row_each", lambda rows: SymbolicLoD(1, rows))
def one_row_each(rows: int) -> LoD:
    """A LoD in which every row is a sequence."""
    return LoD._trusted([np.arange(rows + 1)], None)
