"""What GRU and LSTM share: groups of sequences that advance together, longest first.

At each step a group's live sequences are a prefix of its state, so the step is one small product.
Rows are read and written where they lie in the packed arrays; nothing is reordered. The processor
cannot guess the next sequence's row, so the loops prefetch it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array

# More sequences than this would push the weights out of the second-level cache.
_MAX_GROUP = 96
_WAVE = 4  # groups for each thread whose scratch memory exists at once
ONLY_SEQUENCE = np.zeros(1, np.int64)
ALONE = 2  # how many times longer a row takes, when it has a product to itself


def _deal(lod: LoD, count: int) -> list[Array]:
    """Deal the sequences back and forth, so that the groups have about the same number of rows."""
    order = np.argsort(-lod.lengths(), kind="stable")
    padded = np.full(-(-len(order) // count) * count, -1, arrays.INT64)
    padded[: len(order)] = order
    rounds = padded.reshape(-1, count)
    rounds[1::2] = rounds[1::2, ::-1]
    return [group[group >= 0] for group in rounds.T]


def run_groups(
    loop: Callable[..., None],
    arguments_for: Callable[[Array], tuple[Any, ...]],
    lod: LoD,
    work_per_row: int,
) -> None:
    """Run `loop` for each group: the numbers of some sequences, sorted by falling length."""
    if (sequences := len(lod.offsets[-1]) - 1) <= 1:
        groups, workers = [ONLY_SEQUENCE] * sequences, 1
    else:
        workers = threads.count_for(lod.rows * work_per_row, sequences, compiled=True)
        count = -(-sequences // (_MAX_GROUP * workers)) * workers
        groups = lod.derived(("groups", count), lambda: _deal(lod, count))
    for first in range(0, len(groups), _WAVE * workers):
        calls = list(map(arguments_for, groups[first : first + _WAVE * workers]))
        threads.run_calls(loop, calls, workers)


def starts_from_zeros(*inputs: Any, **attrs: Any) -> bool:
    """Whether a GRU op has no initial state, which is its input before the LoD."""
    return inputs[-2] is None


def starting_states(initial: Array | None, group: Array, size: int, dtype: np.dtype) -> Array:
    """A fresh copy of the group's initial states, which are zeros if there are none."""
    if initial is None:
        return arrays.zeros((len(group), size), dtype)
    states = arrays.empty((len(group), size), dtype)
    states[...] = initial[group]
    return states
