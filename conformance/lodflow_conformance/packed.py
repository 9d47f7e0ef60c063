"""Packed rows as plain NumPy and lists, so that references do not depend on lodflow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray


def _cut(items: Any, lengths: Sequence[int]) -> list[Any]:
    parts, start = [], 0
    for length in lengths:
        parts.append(items[start : start + length])
        start += length
    return parts


def _leaves(item: Any) -> list[Any]:
    return [x for part in item for x in _leaves(part)] if isinstance(item, list) else [item]


@dataclass(frozen=True, eq=False)
class Packed:
    """What a tensor with a LoD holds. `lengths` has one list a level, the outermost first."""

    rows: Array
    lengths: list[list[int]]

    def items(self, level: int = -1) -> list[Any]:
        """The sequences of `level` as nested lists, whose leaves are rows."""
        nested: list[Any] = list(self.rows)
        for lengths in reversed(self.lengths[level:]):
            nested = _cut(nested, lengths)
        return nested

    def sequences(self, level: int = -1) -> list[Array]:
        """All the rows of each sequence of `level`, as one array."""
        return _cut(self.rows, [len(_leaves(item)) for item in self.items(level)])

    def with_items(self, items: list[Any], level: int = -1) -> Packed:
        """The reverse of `items`: the levels outside `level` stay as they are."""
        lengths = self.lengths[:level]
        for _ in self.lengths[level:]:
            lengths.append([len(item) for item in items])
            items = [part for item in items for part in item]
        return Packed(stacked(items, self.rows.shape[1:], self.rows.dtype), lengths)

    def with_rows(self, rows: Array) -> Packed:
        return Packed(rows, self.lengths)

    def with_sequences(self, sequences: Sequence[Array], *row_shape: int) -> Packed:
        """The same LoD over new rows, which are given a sequence at a time."""
        rows = [row for sequence in sequences for row in sequence]
        return self.with_rows(stacked(rows, row_shape or self.rows.shape[1:], self.rows.dtype))

    def outside(self, level: int, rows: Array) -> Packed | Array:
        """`rows`, one for each sequence of `level`, under the levels outside it."""
        return Packed(rows, self.lengths[:level]) if self.lengths[:level] else rows


def stacked(rows: Sequence[Any], row_shape: Sequence[int], dtype: Any = np.float64) -> Array:
    """`np.stack` for a list that may be empty."""
    return np.array(rows, dtype).reshape(len(rows), *row_shape)


def rows_of(value: Any) -> Array:
    return value.rows if isinstance(value, Packed) else np.asarray(value)


def with_values(value: Any, rows: Array) -> Any:
    """`rows` under the LoD of `value`, if it has one."""
    return value.with_rows(rows) if isinstance(value, Packed) else rows


def keeping_lod(function: Callable[..., Any]) -> Callable[..., Any]:
    """A reference that applies `function` to arrays; its results get the inputs' LoD."""

    def reference(*inputs: Any) -> Any:
        source = next((x for x in inputs if isinstance(x, Packed)), None)
        result = function(*map(rows_of, inputs))
        if isinstance(result, tuple | list):
            return [with_values(source, each) for each in result]
        return with_values(source, result)

    return reference


def dropping_lod(function: Callable[..., Any]) -> Callable[..., Any]:
    """A reference that applies `function` to arrays; its results are dense."""
    return lambda *inputs: function(*map(rows_of, inputs))
