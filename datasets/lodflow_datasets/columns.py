"""Column types, and the packed storage of many rows of a column."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from lodflow_core.errors import DataError
from lodflow_core.lod import Index, offsets_of
from lodflow_datasets.values import (
    Array,
    Row,
    UnfitValueError,
    axis_lengths,
    element_type,
    is_untyped,
    lod_of,
    nested,
    shape_of,
    text_array,
    text_scalar,
    was_empty_list,
)

TEXT_TYPES = ("str", "bytes")


@dataclass
class ColumnType:
    """The element type of a column and its rows' shape, with -1 for each axis that varies.

    `element` is None at first. `admit` updates the type with each row.
    """

    element: str | None = None
    shape: tuple[int, ...] = (0,)
    _saw_untyped: bool = False

    @property
    def depth(self) -> int:
        """How many leading axes a batch of this column needs LoD levels for."""
        return max((axis + 1 for axis, size in enumerate(self.shape) if size < 0), default=0)

    def admit(self, value: Any, exact: bool = False) -> None:
        """Note a row's value, or refuse one of another type or rank.

        `[]` fits any column of sequences, and unless `exact` so does `np.array([])`.
        """
        element, shape = element_type(value), shape_of(value)
        if element == self.element and shape == self.shape:
            return
        if was_empty_list(value) if exact else is_untyped(value):
            if self.element is None:
                self._saw_untyped = True
                return
            element, shape = self.element, (0, *self.shape[1:])
        elif self.element is None:
            self.element = element
            self.shape = (0, *shape[1:]) if self._saw_untyped else shape
        if len(shape) != len(self.shape):
            raise UnfitValueError(
                f"the value has rank {len(shape)} (shape {shape}), but the rows before it have "
                f"rank {len(self.shape)}",
                "give every row of a column the same number of axes.",
            )
        if element != self.element:
            raise UnfitValueError(
                f"the value's dtype is {element}, but the rows before it are {self.element}",
                "give every row of a column the same dtype, as with np.array(value, dtype=...).",
            )
        self.shape = tuple(a if a == b else -1 for a, b in zip(self.shape, shape, strict=True))

    def apply_default_type(self) -> None:
        """Use float64, as NumPy does, for a column in which every row was `[]`."""
        self.element = self.element or "float64"

    def typed(self, value: Any) -> Any:
        """Return `value`, or for `[]` an empty value of this column's type and rank."""
        if not is_untyped(value) or self.element is None:
            return value
        return np.empty((0, *(max(size, 0) for size in self.shape[1:])), self.element)

    def __str__(self) -> str:
        axes = ", ".join("*" if size < 0 else str(size) for size in self.shape)
        return f"{self.element}[{axes}]" if self.shape else str(self.element)


def measure_depths(columns: Sequence[str], rows: Iterable[Row]) -> dict[str, int]:
    """Find each column's LoD depth. Stop reading once every axis is known to vary."""
    types = {name: ColumnType() for name in columns}
    try:
        for row in rows:
            for column, value in zip(types.values(), row, strict=True):
                column.admit(value)
            if all(kind.element and kind.depth == len(kind.shape) for kind in types.values()):
                break
    except (DataError, UnfitValueError):
        return {}  # reported if that row is ever used
    return {name: column.depth for name, column in types.items() if column.element}


def spans(starts: Index, counts: Index, offsets: Index) -> Index:
    """Return range(start, start + count) for each pair, joined. `offsets` sums the counts."""
    places = np.repeat(starts - offsets[:-1], counts)
    places += np.arange(offsets[-1])
    return places


def flatten(values: Sequence[Any], element: str) -> Array:
    """Join the elements of `values`. Text becomes an array of Python objects."""
    if element in TEXT_TYPES:
        items = [item for v in values for item in (v.ravel().tolist() if v.ndim else [v.item()])]
        return np.fromiter(items, object, len(items))
    if not values or values[0].ndim == 0:
        return np.array(values, element)
    return np.concatenate(values, axis=None)


@dataclass
class Packed:
    """One column of many rows: row i is `values[offsets[i]:offsets[i + 1]]` in `shapes[i]`.

    A row with a LoD has -1 in its shape for each level, and those levels' lengths, one level
    after another, in row i of `lengths`.
    """

    element: str
    values: Array
    offsets: Index
    shapes: Index
    lengths: Packed | None = None

    @staticmethod
    def of_vectors(element: str, values: Array, offsets: Index) -> Packed:
        return Packed(element, values, offsets, np.diff(offsets)[:, None])

    @staticmethod
    def of_scalars(element: str, values: Array) -> Packed:
        count = len(values)
        return Packed(element, values, np.arange(count + 1), np.empty((count, 0), np.int64))

    @staticmethod
    def of_values(values: Sequence[Any], column: ColumnType) -> Packed:
        """Pack values that `column` has admitted."""
        element, rank = column.element or "float64", len(column.shape)
        if rank == 0:
            return Packed.of_scalars(element, flatten(values, element))
        values = [value if value.size else column.typed(value) for value in values]
        shapes = np.array([shape_of(value) for value in values], np.int64).reshape(-1, rank)
        offsets = offsets_of([value.size for value in values])
        packed = Packed(element, flatten(values, element), offsets, shapes)
        if (shapes < 0).any():
            levels = [_lod_lengths(value) for value in values]
            packed.lengths = Packed.of_values(levels, ColumnType("int64", (-1,)))
        return packed

    def __len__(self) -> int:
        return len(self.shapes)

    def slice(self, start: int, stop: int) -> Packed:
        offsets = self.offsets[start : stop + 1]
        return Packed(
            self.element,
            self.values[offsets[0] : offsets[-1]],
            offsets - offsets[0],
            self.shapes[start:stop],
            None if self.lengths is None else self.lengths.slice(start, stop),
        )

    def take(self, rows: Index) -> Packed:
        starts = self.offsets[rows]
        counts = self.offsets[rows + 1] - starts
        offsets = offsets_of(counts)
        lengths = None if self.lengths is None else self.lengths.take(rows)
        values = self.values[spans(starts, counts, offsets)]
        return Packed(self.element, values, offsets, self.shapes[rows], lengths)

    def lod_lengths(self) -> Packed:
        """`lengths`, or an empty row of them for each row."""
        if self.lengths is not None:
            return self.lengths
        return Packed.of_vectors("int64", np.empty(0, np.int64), np.zeros(len(self) + 1, np.int64))

    @staticmethod
    def join(parts: Sequence[Packed]) -> Packed:
        has_lod = any(part.lengths is not None for part in parts)
        return Packed(
            parts[0].element,
            np.concatenate([part.values for part in parts]),
            offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            np.concatenate([part.shapes for part in parts]),
            Packed.join([part.lod_lengths() for part in parts]) if has_lod else None,
        )

    def elements(self, start: int = 0, stop: int | None = None) -> Array:
        """A copy of a run of the values, text in NumPy's own types."""
        values = self.values[start:stop]
        if self.element in TEXT_TYPES:
            return text_array(values.tolist(), self.element)
        return values.copy()

    def __iter__(self) -> Iterator[Any]:
        if self.shapes.shape[1] == 0:
            yield from map(text_scalar if self.element in TEXT_TYPES else np.array, self.values)
            return
        bounds = pairwise(self.offsets.tolist())
        for row, (shape, (start, stop)) in enumerate(
            zip(self.shapes.tolist(), bounds, strict=True)
        ):
            if self.lengths is None or -1 not in shape:
                yield self.elements(start, stop).reshape(shape)
            else:
                levels = split_levels(self.lengths.slice(row, row + 1).values, shape)
                rows = (int(levels[-1].sum()), *shape[len(levels) + 1 :])
                yield nested(self.elements(start, stop).reshape(rows), levels)

    def is_consistent(self) -> bool:
        """Whether the shapes, read from a file, describe exactly the values."""
        counts = np.diff(self.offsets)
        # Floats, because a product of absurd sizes could wrap around to a plausible one.
        sizes = self.shapes.astype(np.float64)
        if (np.abs(sizes).clip(1).prod(axis=1) > 2**53).any():
            return False
        is_dense = (self.shapes >= 0).all(axis=1)
        if (sizes.prod(axis=1) != counts)[is_dense].any():
            return False
        lengths = self.lod_lengths()
        for row in np.flatnonzero(~is_dense).tolist():
            shape, flat = self.shapes[row].tolist(), lengths.slice(row, row + 1).values
            depth, levels = shape.count(-1), split_levels(flat, shape)
            if min(shape) < -1 or shape[1 : depth + 1] != [-1] * depth or (flat < 0).any():
                return False
            totals = [shape[0], *(sum(level.tolist()) for level in levels)]
            if totals[:-1] != [len(level) for level in levels]:
                return False
            if totals[-1] * math.prod(shape[depth + 1 :]) != counts[row]:
                return False
        return True


Block = tuple[Packed, ...]  # the same rows of every column


def _lod_lengths(value: Any) -> Index:
    lod = lod_of(value)
    if lod is None:
        return np.empty(0, np.int64)
    return np.concatenate(axis_lengths(value, lod.depth + 1)[1:])


def split_levels(lengths: Index, shape: list[int]) -> list[Index]:
    """Divide one row's LoD lengths into levels; each level's sum is the next one's size."""
    levels, count = [], shape[0]
    for _ in range(shape.count(-1)):
        levels.append(lengths[:count])
        lengths, count = lengths[count:], int(levels[-1].sum())
    return levels


def join_blocks(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    return tuple(Packed.join(parts) for parts in zip(*blocks, strict=True))


def slice_block(block: Block, start: int, stop: int) -> Block:
    return tuple(column.slice(start, stop) for column in block)
