"""The order in which `scan` visits rows: sequences sorted longest first, then step by step.

Each step then works on a contiguous run of rows, and on a prefix of the previous step's sequences.
Every LoD here has the scanned sequences as its level 0.
"""

from __future__ import annotations

import numpy as np

from lodflow_core.host.index_maps import cached, derive, descend
from lodflow_core.host.sizes import host_op, index_op
from lodflow_core.ir.values import Symbol, SymbolicLoD
from lodflow_core.lod import Index, LoD, frozen, offsets_of


@index_op("longest_first")
@cached
def longest_first(lod: LoD) -> Index:
    """The indices of the sequences, stably sorted by falling length: [sequences]."""
    return frozen(np.argsort(-lod.lengths(0), kind="stable"))


@cached
def _step_items(lod: LoD, reverse: bool) -> tuple[Index, Index]:
    """Where each step starts among the items in time-major order, and those items."""
    lengths, order = lod.lengths(0), longest_first(lod)
    active = len(lengths) - np.cumsum(np.bincount(lengths, minlength=1))[:-1]
    starts = offsets_of(active)
    step = np.repeat(np.arange(len(active)), active)
    sequence = order[np.arange(starts[-1]) - starts[step]]
    offsets = lod.offsets[0]
    return starts, offsets[sequence + 1] - 1 - step if reverse else offsets[sequence] + step


@host_op("time_major", lambda lod, reverse: (Symbol(), Symbol(), SymbolicLoD(1)))
@cached
def time_major(lod: LoD, reverse: bool) -> tuple[Index, Index, LoD]:
    """The rows in the order visited, the inverse of that, and a LoD with one sequence a step."""
    starts, items = _step_items(lod, reverse)
    below, rows = descend(lod, 1, items)
    for offsets in below:
        starts = offsets[starts]
    inverse = np.empty_like(rows)
    inverse[rows] = np.arange(len(rows))
    return rows, frozen(inverse), derive([starts], lod)


@host_op("step_lod", lambda lod, reverse, step: SymbolicLoD(lod.depth - 1))
@cached
def step_lod(lod: LoD, reverse: bool, step: int) -> LoD:
    """The LoD of the inner sequences that a step visits."""
    starts, items = _step_items(lod, reverse)
    chosen = items[starts[step] : starts[step + 1]] if len(items) else items
    return derive(descend(lod, 1, chosen)[0], lod)


@host_op("leading_sequences", lambda lod, count: SymbolicLoD(lod.depth))
@cached
def leading_sequences(lod: LoD, count: int) -> LoD:
    """The LoD of the first `count` outermost sequences."""
    kept = []
    for offsets in lod.offsets:
        kept.append(offsets[: count + 1])
        count = offsets[count]
    return derive(kept, lod)


@index_op("final_rows")
@cached
def final_rows(lod: LoD) -> Index:
    """The row of each sequence's final state, in all steps' states followed by the initial ones."""
    starts, lengths = _step_items(lod, False)[0], lod.lengths(0)
    rank = np.argsort(longest_first(lod))
    return frozen(
        np.where(lengths > 0, starts[lengths - 1] + rank, starts[-1] + np.arange(len(rank)))
    )


@host_op("one_row_a_step", lambda steps: SymbolicLoD(1))
@cached
def one_row_a_step(steps: LoD) -> LoD:
    """A LoD with as many sequences as `steps`, each of one row."""
    return derive([np.arange(steps.count() + 1)], steps)
