"""The CTC loss, forward and backward.

A label of n ids has 2n + 1 states. Each sequence has a table with a row of states for the start
and for each frame, and two places of -inf before each row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import INT64, Array
from lodflow_numpy.tuned.jit.compiler import Loop, inlined
from lodflow_numpy.tuned.jit.extension import Floats, Floatx, Ints, lanes
from lodflow_numpy.tuned.jit.maths import exp
from lodflow_numpy.tuned.jit.rows import exponentiate, finite_or_zero, subtract_max
from lodflow_numpy.tuned.jit.vectors import larger, load, padded, store
from lodflow_numpy.tuned.table import KERNELS, is_float

_STATE_WORK = 10 * threads.TRANSCENDENTAL


@inlined
def _passed_back(score: Floatx, arrived: Floats, share: Floats, count: int) -> Floatx:
    """The part of the next frame's gradient `share` that flows back to the state with `score`."""
    part = exp(score - finite_or_zero(load(arrived, count))) * load(share, count)
    return padded(count, part, 0.0)


# fmt: off
@Loop
def _forward(
    begin: int, end: int, offsets: Ints, classes: int, edges: Ints, extended: Ints, skips: Floats,
    tables: Ints, scores: Floats, arrived: Floats, probs: Floats, log_probs: Floats, out: Floats,
) -> None:
    """`arrived` gets each state's score before its frame's emission.

    `scores` gets it after the emission, minus the row's maximum.
    """
    for sequence in range(begin, end):
        first, states = edges[sequence], edges[sequence + 1] - edges[sequence]
        place, log_total = tables[sequence] + 2, 0.0
        for state in range(-2, states):
            scores[place + state] = 0.0 if state == 0 else -math.inf
        for row in range(offsets[sequence], offsets[sequence + 1]):
            before, place = scores + place, place + states + 2
            here, reached = scores + place, arrived + place
            for at in range(0, states, lanes(out)):
                left = states - at
                same, near = load(before + at, left), load(before + (at - 1), left)
                far = load(before + (at - 2), left) + load(skips + (first + at), left)
                top = finite_or_zero(larger(larger(same, near), far))
                store(here + at, left, top)
                store(reached + at, left, exp(same - top) + exp(near - top) + exp(far - top))
            for state in range(states):
                reached[state] = math.log(reached[state]) + here[state]
                here[state] = reached[state] + log_probs[row * classes + extended[first + state]]
            scores[place - 2] = scores[place - 1] = -math.inf
            log_total += subtract_max(here, states)
        peak, total = exponentiate(scores + (place + states - 2), 2, 1.0, probs + 2 * sequence)
        out[sequence] = 0.0 - (log_total + peak + math.log(total))


@Loop
def _backward(
    begin: int, end: int, offsets: Ints, classes: int, edges: Ints, extended: Ints, skips: Floats,
    tables: Ints, scores: Floats, arrived: Floats, probs: Floats, g: Floats, shares: Floats,
    out: Floats,
) -> None:
    """`shares` and `out` start as zeros."""
    for sequence in range(begin, end):
        first, states = edges[sequence], edges[sequence + 1] - edges[sequence]
        share, place = shares + first, tables[sequence + 1] - states
        total = probs[2 * sequence] + probs[2 * sequence + 1]
        if total == 0:
            continue
        for state in range(max(states - 2, 0), states):
            share[state] = -g[sequence] * probs[2 * sequence + state + 2 - states] / total
        for row in range(offsets[sequence + 1] - 1, offsets[sequence] - 1, -1):
            for state in range(states):
                out[row * classes + extended[first + state]] += share[state]
            reached, place = arrived + place, place - states - 2
            for at in range(0, states, lanes(out)):
                left = states - at
                before = load(scores + (place + at), left)
                skipping = before + load(skips + (first + at + 2), left - 2)
                passed = _passed_back(before, reached + at, share + at, left)
                passed += _passed_back(before, reached + (at + 1), share + (at + 1), left - 1)
                passed += _passed_back(skipping, reached + (at + 2), share + (at + 2), left - 2)
                store(share + at, left, passed)
# fmt: on


def _loop_arguments(log_probs: Array, labels: Array, lod: LoD, label_lod: LoD, blank: int) -> Any:
    """The loops' first arguments. `skips` is 0 where a state may skip a blank, else -inf."""
    (rows, classes), count = log_probs.shape, lod.count()
    offsets, label_offsets = (
        arrays.offsets_over(lod, rows),
        arrays.offsets_over(label_lod, len(labels)),
    )
    if label_lod.count() != count or not 0 <= blank < classes:
        raise ValueError("A kernel was given labels or a blank that do not fit the frames.")
    labels = arrays.dense(labels, INT64, (len(labels),)).clip(0, classes - 1)
    edges = 2 * label_offsets + np.arange(count + 1)
    places = 2 * np.arange(len(labels)) + label_lod.row_ids() + 1
    extended, skips = np.full(edges[-1], blank, INT64), np.full(edges[-1], -np.inf, log_probs.dtype)
    extended[places] = labels
    skips[places[1:][(labels[1:] != labels[:-1]) & (labels[1:] != blank)]] = 0
    tables = np.zeros(count + 1, INT64)
    np.cumsum((lod.lengths() + 1) * (np.diff(edges) + 2), out=tables[1:])
    return offsets, classes, edges, extended, skips, tables


def _gradient(
    saved: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    blank: int,
) -> Any:
    log_probs, (problem, kept) = inputs[0], saved
    dtype, count, size = log_probs.dtype, len(problem[0]) - 1, int(problem[-1][-1])
    out = arrays.zeros((int(problem[0][-1]), problem[1]), dtype)
    threads.run_range(
        *(_backward[dtype], count, size * _STATE_WORK // 2),
        *(*problem, *kept),
        *(arrays.dense(cotangents[0], dtype, (count,)), arrays.zeros(problem[3].shape, dtype), out),
    )
    return out, None, None, None


@KERNELS.add("ctc", accepts=is_float, gradient=_gradient)
def ctc(
    log_probs: Array, labels: Array, lod: LoD, label_lod: LoD, *, blank: int, save: bool
) -> tuple[Array, Any]:
    problem, dtype = _loop_arguments(log_probs, labels, lod, label_lod, blank), log_probs.dtype
    count, size = lod.count(), int(problem[-1][-1])
    kept = [arrays.empty(shape, dtype) for shape in ((size,), (size,), (count, 2))]
    out = arrays.empty((count,), dtype)
    threads.run_range(
        *(_forward[dtype], count, size * _STATE_WORK),
        *(*problem, *kept, arrays.dense(log_probs, dtype), out),
    )
    return out, (problem, kept)
