"""Assigning a reduction's columns to teams of threads: the host side of `Tiling` in common.cuh."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from lodflow_core.backend import LoD
from lodflow_cupy.kernels.transfers import offsets_of
from lodflow_cupy.launcher import THREADS, CudaKernel
from lodflow_cupy.memory import Array

_THREADS_TO_FILL = 1 << 17  # threads that keep a large GPU busy
_MAX_SHARE = 64  # elements for one thread; a longer column is cut into pieces
_NEIGHBOURS = 8  # columns that a block reads side by side, to fill a memory sector


class Tiling(NamedTuple):
    offsets: Array | None
    outputs: int
    length: int
    pieces: int
    inner: int
    team: int

    def blocks(self) -> int:
        return -(-self.outputs * self.team // THREADS)

    def launch(self, kernel: CudaKernel, dtype: np.dtype, *arguments: Any) -> None:
        kernel(dtype, self.blocks(), *arguments, *self)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _team(outputs: int, length: int, inner: int) -> int:
    """The team size: enough threads to fill the GPU, while each still has a few elements."""
    filling = min(_THREADS_TO_FILL // max(outputs, 1), length // 4)
    if inner == 1:  # a team reads neighbouring elements, so it should span a warp
        return min(_power_of_two(max(filling, min(length, 32), length // 32)), THREADS)
    return min(_power_of_two(filling), THREADS // min(_power_of_two(inner), _NEIGHBOURS))


def along(outer: int, length: int, inner: int) -> Tiling:
    """Reduce the middle axis of [outer, length, inner]."""
    return Tiling(None, outer * inner, length, 1, inner, _team(outer * inner, length, inner))


def along_rows(x: Array) -> Tiling:
    """Reduce the last axis of `x`."""
    return along(math.prod(x.shape[:-1]), x.shape[-1], 1)


def in_pieces(outer: int, length: int, inner: int) -> Tiling:
    """Like `along`, but a few long columns are cut up, giving [outer, pieces, inner]."""
    whole = along(outer, length, inner)
    share = length // whole.team
    if share <= _MAX_SHARE:
        return whole
    pieces = max(min(share // 16, 4 * _THREADS_TO_FILL // max(whole.outputs * whole.team, 1)), 1)
    return whole._replace(outputs=whole.outputs * pieces, pieces=pieces)


def in_sequences(x: Array, lod: LoD) -> Tiling:
    """Reduce the rows of each sequence of `x` [rows, ...]."""
    count, inner = len(lod.offsets[0]) - 1, math.prod(x.shape[1:])
    # Sized for a long sequence, so that one among many short ones does not hold up the rest.
    longest = lod.longest()
    team = _team(min(count, -(-8 * lod.rows // max(longest, 1))) * inner, longest, inner)
    return Tiling(offsets_of(lod), count * inner, 0, 1, inner, team)
