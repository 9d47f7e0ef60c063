"""The batches that every case is run on, and seeded inputs that fit them."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from lodflow_conformance.packed import Array, Packed


@dataclass(frozen=True, eq=False)
class Batch:
    name: str
    lengths: list[list[int]]  # three levels; an input uses as many innermost levels as it needs
    other_lengths: list[int]  # for a second input with as many innermost sequences


MIXED = Batch("mixed", [[1, 2], [2, 0, 3], [3, 0, 1, 5, 2]], [2, 4, 0, 6, 1])
LARGER = Batch("larger", [[3, 0, 1], [0, 3, 1, 3], [0, 17, 2, 9, 2, 3, 0]], [3, 5, 2, 0, 18, 4, 0])
ONE_ROW = Batch("one row", [[1], [1], [1]], [2])
NO_ROWS = Batch("no rows", [[2], [0, 2], [0, 0]], [0, 2])
NO_SEQUENCES = Batch("no sequences", [[], [], []], [])

WITH_ROWS = (MIXED, LARGER, ONE_ROW)
EVERY_BATCH = (*WITH_ROWS, NO_ROWS, NO_SEQUENCES)


class Draw:
    """Makes a case's inputs for one batch. Floats are float64 values that are exact in float32."""

    def __init__(self, batch: Batch, seed: str) -> None:
        self._batch = batch
        self._generator = np.random.default_rng(zlib.crc32(f"{seed} {batch.name}".encode()))
        self.depends_on_batch = False

    def lengths(self, depth: int = 1, other: bool = False) -> list[list[int]]:
        self.depends_on_batch = True
        levels = self._batch.lengths
        return [*levels[:-1], self._batch.other_lengths if other else levels[-1]][-depth:]

    @property
    def rows(self) -> int:
        return sum(self.lengths()[0])

    def count(self, level: int = -1) -> int:
        """The number of sequences at `level`, which counts from the innermost."""
        return len(self.lengths(3)[level])

    def floats(self, *shape: int, scale: float = 1.0, positive: bool = False) -> Array:
        values = self._generator.normal(size=shape) * scale
        return np.array(np.abs(values) + 0.25 if positive else values, np.float32).astype(float)

    def integers(self, low: int, high: int, *shape: int, dtype: Any = np.int64) -> Array:
        return np.asarray(self._generator.integers(low, high, shape, dtype))

    def sequences(
        self, *row_shape: int, depth: int = 1, other: bool = False, **options: Any
    ) -> Packed:
        """Packed floats."""
        lengths = self.lengths(depth, other)
        return Packed(self.floats(sum(lengths[-1]), *row_shape, **options), lengths)

    def ids(
        self, low: int, high: int, *row_shape: int, depth: int = 1, dtype: Any = np.int64
    ) -> Packed:
        """Packed integers."""
        rows = self.integers(low, high, self.rows, *row_shape, dtype=dtype)
        return Packed(rows, self.lengths(depth))

    def truths(self, *row_shape: int, depth: int = 1) -> Packed:
        return self.ids(0, 2, *row_shape, depth=depth, dtype=bool)
