"""Packing sequences end to end into a few slots, so that a scan over them has little padding."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from lodflow_core.backend import LoD
from lodflow_jax.buckets import SMALLEST
from lodflow_jax.calls import Call
from lodflow_jax.padding import Array, resize, rows_at
from lodflow_jax.tables import Table, with_tables


def _pack(lod: LoD) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
    """Each sequence's slot and first step, and the shape [steps, slots] that holds them."""
    lengths = lod.lengths().tolist()
    # Use as many slots as stay full while the longest sequence runs. The count grows by factors of
    # 4, so that similar batches get the same count and no count reuses another's code.
    count = SMALLEST
    while 4 * count * max(lod.longest(), 1) <= lod.rows:
        count *= 4
    loads = [(0, slot) for slot in range(count)]
    slots, starts = np.zeros((2, len(lengths)), np.int64)
    for sequence in np.argsort(-lod.lengths(), kind="stable").tolist():
        load, slot = starts[sequence], slots[sequence] = loads[0]
        heapq.heapreplace(loads, (load + lengths[sequence], slot))
    return slots, starts, (max(loads)[0], count)


def _slot_tables(*inputs: Any, reverse: bool) -> Sequence[np.ndarray]:
    lod: LoD = inputs[-1]

    def make() -> Sequence[np.ndarray]:
        slots, starts, shape = lod.derived("slots", lambda: _pack(lod))
        owners, positions = lod.row_ids(), lod.positions()
        if reverse:
            positions = lod.lengths()[owners] - 1 - positions
        steps, slots = starts[owners] + positions, slots[owners]
        rows, beginning = np.full((2, *shape), -1)
        rows[steps, slots] = np.arange(lod.rows)
        beginning[steps, slots] = np.where(positions == 0, owners, -1)
        return rows, beginning, steps, slots

    return lod.derived(("slot tables", reverse), make)


with_slots = with_tables(
    _slot_tables,
    *[Table("the steps or slots of a recurrent layer", 2)] * 2,
    *[Table("the rows of a recurrent layer", fill=0)] * 2,
)


class Slots:
    """Moves values between packed rows [rows, width] and slots [steps, slots, width]."""

    def __init__(self, call: Call, shape: Sequence[int] | None = None) -> None:
        rows, beginning, self._steps, self._slots = call.tables
        # A gradient must use the padded sizes of its forward kernel.
        self._rows, self._beginning = (resize(x, shape or x.shape, -1) for x in (rows, beginning))
        self.continues = ((self._rows >= 0) & (self._beginning < 0))[..., None]
        self.count = self._rows.shape[1]

    def spread(self, x: Array | None) -> Array | None:
        return None if x is None else rows_at(x, self._rows)

    def starts(self, initial: Array | None) -> Array | None:
        """Each sequence's initial state, at the place where it begins."""
        return None if initial is None else rows_at(initial, self._beginning)

    def packed(self, x: Array) -> Array:
        return x.at[self._steps, self._slots].get(mode="clip")

    def at_starts(self, x: Array, initial: Array | None) -> Array | None:
        """The reverse of `starts`."""
        if initial is None:
            return None
        targets = jnp.where(self._beginning < 0, len(initial), self._beginning)
        return jnp.zeros_like(initial).at[targets].add(x, mode="drop")
