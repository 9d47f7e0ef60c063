"""Reductions and softmax over the rows of each sequence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import INT64, Array
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, Ints, lanes
from lodflow_numpy.tuned.jit.maths import exp
from lodflow_numpy.tuned.jit.rows import RUN, add_compensated, clear
from lodflow_numpy.tuned.jit.vectors import larger, load, prefetch, splat, store, where
from lodflow_numpy.tuned.table import KERNELS, is_float

_PIECE = 16 * RUN  # a longer sequence is summed in pieces, and then the pieces are summed
_PREFETCH_ROWS = 12  # the prefetch distance, since a table does not fit the caches


def _over_sequences(loop: Loop, like: Array, lod: LoD, cost: int, *arguments: Any) -> None:
    """Run `loop(begin, end, offsets, width, *arguments)` on spans of the sequences of `like`."""
    offsets, width = arrays.offsets_over(lod, len(like)), math.prod(like.shape[1:])
    threads.run_range(
        loop[like.dtype], len(offsets) - 1, like.size * cost, offsets, width, *arguments
    )


def _per_sequence(x: Array, lod: LoD) -> tuple[int, ...]:
    return len(lod.offsets[-1]) - 1, *x.shape[1:]


@Loop
def _sum(begin: int, end: int, offsets: Ints, width: int, x: Floats, out: Floats) -> None:
    for sequence in range(begin, end):
        start, stop = offsets[sequence], offsets[sequence + 1]
        for first in range(start, max(stop, start + 1), RUN):
            for at in range(0, width, lanes(x)):
                total, target = splat(x, 0.0), out + (sequence * width + at)
                for row in range(first, min(stop, first + RUN)):
                    total += load(x + (row * width + at), width - at)
                if first > start:
                    total += load(target, width - at)
                store(target, width - at, total)


def _pieces(lod: LoD) -> tuple[LoD, LoD]:
    """The rows in pieces that each lie within one sequence, and those pieces by sequence."""
    cuts = np.union1d(lod.offsets[-1], np.arange(0, lod.rows, _PIECE))
    return LoD([cuts]), LoD([np.searchsorted(cuts, lod.offsets[-1])])


@KERNELS.add("segment_sum", accepts=is_float)
def segment_sum(x: Array, lod: LoD) -> Array:
    if lod.longest() > _PIECE:
        pieces, by_sequence = _pieces(lod)
        return segment_sum(segment_sum(x, pieces), by_sequence)
    out = arrays.empty(_per_sequence(x, lod), x.dtype)
    _over_sequences(_sum, x, lod, threads.STREAMED // 2, arrays.dense(x, x.dtype), out)
    return out


# fmt: off
@Loop
def _sum_taken(
    begin: int, end: int, offsets: Ints, width: int, x: Floats, height: int, ids: Ints,
    scratch: Floats, out: Floats,
) -> None:
    """`_sum` fused with `take`. It adds whole rows, since the rows lie far apart in memory."""
    last = offsets[end] - 1
    for sequence in range(begin, end):
        start, stop, target = offsets[sequence], offsets[sequence + 1], out + sequence * width
        for first in range(start, max(stop, start + 1), RUN):
            total = scratch if first > start else target
            clear(total, width)
            for place in range(first, min(stop, first + RUN)):
                row, ahead = min(ids[place], height - 1), ids[min(place + _PREFETCH_ROWS, last)]
                for at in range(0, width if row >= 0 else 0, lanes(x)):
                    prefetch(x + (ahead * width + at))
                    part = load(x + (row * width + at), width - at)
                    store(total + at, width - at, load(total + at, width - at) + part)
            for at in range(0, width if first > start else 0, lanes(x)):
                left = width - at
                store(target + at, left, load(scratch + at, left) + load(target + at, left))
# fmt: on


@KERNELS.fuse("take", "segment_sum", accepts=lambda x, ids, lod: ids.ndim == 1 and is_float(x))
def take_and_sum(x: Array, ids: Array, lod: LoD) -> Array:
    if lod.longest() > _PIECE:
        pieces, by_sequence = _pieces(lod)
        return segment_sum(take_and_sum(x, ids, pieces), by_sequence)
    dtype, width, offsets = x.dtype, math.prod(x.shape[1:]), arrays.offsets_over(lod, ids.size)
    out = arrays.empty(_per_sequence(x, lod), dtype)
    problem = offsets, width, arrays.dense(x, dtype), len(x), arrays.dense(ids, INT64)

    spans = threads.spans(len(out), ids.size * width * threads.STREAMED)
    calls = [(*span, *problem, arrays.empty((width,), dtype), out) for span in spans]
    threads.run_calls(_sum_taken[dtype], calls)
    return out


@Loop
def _max(begin: int, end: int, offsets: Ints, width: int, x: Floats, out: Floats) -> None:
    for sequence in range(begin, end):
        start, stop = offsets[sequence], offsets[sequence + 1]
        for at in range(0, width, lanes(x)):
            best = splat(x, -math.inf if stop > start else 0.0)
            for row in range(start, stop):
                value = load(x + (row * width + at), width - at)
                best = where((value > best) | (value != value), value, best)
            store(out + (sequence * width + at), width - at, best)


@KERNELS.add("segment_max", accepts=is_float)
def segment_max(x: Array, lod: LoD) -> Array:
    out = arrays.empty(_per_sequence(x, lod), x.dtype)
    _over_sequences(_max, x, lod, threads.STREAMED // 2, arrays.dense(x, x.dtype), out)
    return out


@Loop
def _route_to_first(
    begin: int, end: int, offsets: Ints, width: int, g: Floats, x: Floats, y: Floats, out: Floats
) -> None:
    for sequence in range(begin, end):
        for at in range(0, width, lanes(x)):
            left, own = width - at, sequence * width + at
            unsent, best = load(g + own, left), load(y + own, left)
            for row in range(offsets[sequence], offsets[sequence + 1]):
                value = load(x + (row * width + at), left)
                is_best = (value == best) | (value != value)
                store(out + (row * width + at), left, where(is_best, unsent, 0.0))
                unsent = where(is_best, 0.0, unsent)


@KERNELS.add("segment_max_backward", accepts=is_float)
def segment_max_backward(g: Array, x: Array, y: Array, lod: LoD) -> Array:
    dtype, out = x.dtype, arrays.empty(x.shape, x.dtype)
    g, y = (arrays.dense(each, dtype, _per_sequence(x, lod)) for each in (g, y))
    _over_sequences(_route_to_first, x, lod, threads.STREAMED, g, arrays.dense(x, dtype), y, out)
    return out


@Loop
def _softmax(begin: int, end: int, offsets: Ints, width: int, x: Floats, out: Floats) -> None:
    for sequence in range(begin, end):
        start, stop = offsets[sequence], offsets[sequence + 1]
        for at in range(0, width, lanes(x)):
            left, peak, total = width - at, splat(x, -math.inf), splat(x, 0.0)
            for row in range(start, stop):
                peak = larger(peak, load(x + (row * width + at), left))
            peak = where(abs(peak) < math.inf, peak, 0.0)
            excess = splat(x, 0.0)
            for first in range(start, stop, RUN):
                part = splat(x, 0.0)
                for row in range(first, min(stop, first + RUN)):
                    weight = exp(load(x + (row * width + at), left) - peak)
                    store(out + (row * width + at), left, weight)
                    part += weight
                total, excess = add_compensated(total, excess, part)
            for row in range(start, stop):
                store(out + (row * width + at), left, load(out + (row * width + at), left) / total)


@Loop
def _softmax_backward(
    begin: int, end: int, offsets: Ints, width: int, g: Floats, y: Floats, out: Floats
) -> None:
    for sequence in range(begin, end):
        start, stop = offsets[sequence], offsets[sequence + 1]
        for at in range(0, width, lanes(y)):
            left, expected, excess = width - at, splat(y, 0.0), splat(y, 0.0)
            for first in range(start, stop, RUN):
                part = splat(y, 0.0)
                for row in range(first, min(stop, first + RUN)):
                    part += load(g + (row * width + at), left) * load(y + (row * width + at), left)
                expected, excess = add_compensated(expected, excess, part)
            for row in range(start, stop):
                place = row * width + at
                store(out + place, left, load(y + place, left) * (load(g + place, left) - expected))


def _softmax_gradient(
    saved: None,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
) -> tuple[Array, None]:
    x, lod = inputs
    g, y = (arrays.dense(each[0], x.dtype, x.shape) for each in (cotangents, outputs))
    out = arrays.empty(x.shape, x.dtype)
    _over_sequences(_softmax_backward, x, lod, threads.STREAMED, g, y, out)
    return out, None


@KERNELS.add("segment_softmax", accepts=is_float, gradient=_softmax_gradient)
def segment_softmax(x: Array, lod: LoD, *, save: bool) -> tuple[Array, None]:
    out = arrays.empty(x.shape, x.dtype)
    _over_sequences(_softmax, x, lod, threads.TRANSCENDENTAL, arrays.dense(x, x.dtype), out)
    return out, None
