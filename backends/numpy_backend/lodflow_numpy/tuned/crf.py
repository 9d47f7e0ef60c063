"""The linear-chain CRF: its log-partition, forward and backward, and Viterbi."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lodflow_core.backend import LoD
from lodflow_numpy.tuned import arrays, elementwise, threads
from lodflow_numpy.tuned.arrays import INT64, Array
from lodflow_numpy.tuned.jit.compiler import Loop, inlined
from lodflow_numpy.tuned.jit.extension import Floats, Ints, lanes
from lodflow_numpy.tuned.jit.maths import exp
from lodflow_numpy.tuned.jit.rows import exponentiate, finite_or_zero, subtract_max
from lodflow_numpy.tuned.jit.vectors import lane_sum, larger, load, padded, splat, store, where
from lodflow_numpy.tuned.table import FLOAT32, KERNELS, is_float
from lodflow_numpy.tuned.tape import Given, Matrix, Tape, link, per_row

# The weights' gradients are summed in this many blocks, so threads do not change them.
_BLOCKS = 8


@inlined
def _add(first: Floats, second: Floats, count: int, out: Floats) -> None:
    for at in range(0, count, lanes(out)):
        store(out + at, count - at, load(first + at, count - at) + load(second + at, count - at))


# fmt: off
@Loop
def _forward(
    begin: int, end: int, offsets: Ints, tags: int, emissions: Floats, transitions: Floats,
    start: Floats, finish: Floats, scores: Floats, leaving: Floats, out: Floats,
) -> None:
    """`scores` gets each row's forward scores, minus their maximum to preserve precision.

    `leaving` gets those scores after the next transition. For a sequence's last row, it gets each
    tag's marginal probability instead.
    """
    for sequence in range(begin, end):
        arriving, log_total, last = start, 0.0, offsets[sequence + 1] - 1
        for row in range(offsets[sequence], last + 1):
            here, onward = scores + row * tags, leaving + row * tags
            _add(arriving, emissions + row * tags, tags, here)
            log_total += subtract_max(here, tags)
            if row == last:
                _add(here, finish, tags, onward)
                peak, total = exponentiate(onward, tags, 1.0, onward)
                log_total += peak + math.log(total)
                for tag in range(tags if total != 0 else 0):
                    onward[tag] /= total
                break
            for at in range(0, tags, lanes(out)):
                left, top, sums = tags - at, splat(out, -math.inf), splat(out, 0.0)
                for tag in range(tags):
                    top = larger(top, load(transitions + (tag * tags + at), left) + here[tag])
                top = finite_or_zero(top)
                for tag in range(tags):
                    sums += exp(load(transitions + (tag * tags + at), left) + here[tag] - top)
                store(onward + at, left, sums)
                for tag in range(at, min(tags, at + lanes(out))):
                    onward[tag] = math.log(onward[tag])
                store(onward + at, left, load(onward + at, left) + top)
            arriving = onward
        out[sequence] = log_total


@Loop
def _backward(
    begin: int, end: int, offsets: Ints, tags: int, transitions: Floats, scores: Floats,
    leaving: Floats, g: Floats, block: int, d_emissions: Floats, d_weights: Floats,
) -> None:
    """Each block's `d_weights` are the rows of the transitions, then the start and the end."""
    for sequence in range(begin, end):
        first, last = offsets[sequence], offsets[sequence + 1] - 1
        if last < first:
            continue
        d_transitions = d_weights + sequence // block * (tags + 2) * tags
        d_start, d_finish = d_transitions + tags * tags, d_transitions + (tags + 1) * tags
        for tag in range(tags):
            d_emissions[last * tags + tag] = leaving[last * tags + tag] * g[sequence]
        for row in range(last - 1, first - 1, -1):
            onward, later = leaving + row * tags, d_emissions + (row + 1) * tags
            for tag in range(tags):
                total = splat(g, 0.0)
                for at in range(0, tags, lanes(g)):
                    left, place = tags - at, tag * tags + at
                    share = load(transitions + place, left) + scores[row * tags + tag]
                    share = exp(share - finite_or_zero(load(onward + at, left)))
                    share = padded(left, share * load(later + at, left), 0.0)
                    store(d_transitions + place, left, load(d_transitions + place, left) + share)
                    total += share
                d_emissions[row * tags + tag] = lane_sum(total)
        _add(d_start, d_emissions + first * tags, tags, d_start)
        _add(d_finish, d_emissions + last * tags, tags, d_finish)


@Loop
def _best_paths(
    begin: int, end: int, offsets: Ints, tags: int, emissions: Floats, transitions: Floats,
    start: Floats, finish: Floats, scores: Floats, out: Ints,
) -> None:
    """NaN wins a maximum, as in the decomposition."""
    for sequence in range(begin, end):
        first, stop = offsets[sequence], offsets[sequence + 1]
        if first < stop:
            _add(start, emissions + first * tags, tags, scores + first * tags)
        for row in range(first + 1, stop):
            for at in range(0, tags, lanes(scores)):
                left, before = tags - at, scores + (row - 1) * tags
                top, check = splat(scores, -math.inf), splat(scores, 0.0)
                for tag in range(0, tags, 2):  # two tags a turn halves the dependency chain
                    other = min(tag + 1, tags - 1)
                    one = load(transitions + (tag * tags + at), left) + before[tag]
                    two = load(transitions + (other * tags + at), left) + before[other]
                    top = larger(top, larger(one, two))
                    check = where((one != one) | (two != two), math.nan, check)
                top = where(check != check, check, top) + load(emissions + (row * tags + at), left)
                store(scores + (row * tags + at), left, top)
        into, stride = finish, 1
        for row in range(stop - 1, first - 1, -1):
            best, best_score = 0, scores[row * tags] + into[0]
            for tag in range(1, tags):
                score = scores[row * tags + tag] + into[tag * stride]
                if not score <= best_score and best_score == best_score:
                    best, best_score = tag, score
            out[row], into, stride = best, transitions + best, tags
# fmt: on


def _loop_arguments(
    emissions: Array, transitions: Array, start: Array, end: Array, lod: LoD
) -> tuple[Any, ...]:
    dtype, (rows, tags) = emissions.dtype, emissions.shape
    if tags == 0:
        raise ValueError("A kernel was given a CRF without tags.")
    return (
        *(arrays.offsets_over(lod, rows), tags),
        *(arrays.dense(emissions, dtype), arrays.dense(transitions, dtype, (tags, tags))),
        *(arrays.dense(start, dtype, (tags,)), arrays.dense(end, dtype, (tags,))),
    )


def _gradient(
    saved: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
) -> Any:
    (offsets, tags, emissions, transitions, *_), dtype = _loop_arguments(*inputs), saved.dtype
    count = len(offsets) - 1
    block = max(-(-count // _BLOCKS), 1)
    d_emissions = arrays.empty(emissions.shape, dtype)
    d_weights = arrays.zeros((-(-count // block), tags + 2, tags), dtype)
    threads.run_range(
        *(_backward[dtype], count, emissions.size * tags * threads.TRANSCENDENTAL, offsets, tags),
        *(transitions, *arrays.dense(saved, dtype, (2, *emissions.shape))),
        *(arrays.dense(cotangents[0], dtype, (count,)), block, d_emissions, d_weights),
        unit=block,
    )
    total = d_weights.sum(0)
    return d_emissions, total[:tags], total[tags], total[tags + 1], None


@KERNELS.add("crf_log_partition", accepts=is_float, gradient=_gradient)
def crf_log_partition(emissions: Array, *rest: Any, save: bool) -> tuple[Array, Array]:
    problem, dtype = _loop_arguments(emissions, *rest), emissions.dtype
    count, work = len(problem[0]) - 1, emissions.size * problem[1] * threads.TRANSCENDENTAL
    saved, out = arrays.empty((2, *emissions.shape), dtype), arrays.empty((count,), dtype)
    threads.run_range(_forward[dtype], count, work, *problem, *saved, out)
    return out, saved


@KERNELS.add("viterbi", accepts=is_float)
def viterbi(emissions: Array, *rest: Any) -> Array:
    problem, dtype = _loop_arguments(emissions, *rest), emissions.dtype
    count, work = len(problem[0]) - 1, emissions.size * problem[1] * threads.STREAMED // 2
    scores, out = arrays.empty(emissions.shape, dtype), arrays.empty(emissions.shape[:1], INT64)
    threads.run_range(_best_paths[dtype], count, work, *problem, scores, out)
    return out


@link("viterbi", "mwwwg")
def _write_viterbi(
    tape: Tape, emissions: Matrix, transitions: Array, start: Array, end: Array, lod: Given
) -> Matrix:
    tags, (offsets, count), out = emissions.width, tape.offsets(lod), tape.new(dtype=INT64)
    tape.split(
        *(_best_paths[FLOAT32], count, per_row(tags * tags * threads.STREAMED // 2), offsets, tags),
        *(elementwise.dense(tape, emissions), tape.weight(transitions, (tags, tags))),
        *(tape.weight(start, (tags,)), tape.weight(end, (tags,)), tape.new(tags), out),
    )
    return out
