"""Drawing ids without sorting a row: a heap finds the top k, and a histogram the top p."""

from __future__ import annotations

import math

from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import INT64, Array
from lodflow_numpy.tuned.jit.compiler import Loop, inlined
from lodflow_numpy.tuned.jit.extension import Doubles, Floats, Ints, lanes
from lodflow_numpy.tuned.jit.maths import exp_of_negative
from lodflow_numpy.tuned.jit.rows import clear, sum_above
from lodflow_numpy.tuned.jit.vectors import lane_max, larger, load, splat, store, where
from lodflow_numpy.tuned.table import FLOAT64, KERNELS, is_float
from lodflow_ops.sampling import BAD_UNIFORM, NOT_A_NUMBER, NOTHING_POSSIBLE

_BINS, _BINS_PER_UNIT = 2048, 48.0  # of the logarithms of the weights, downwards from 0
_RUN = 256  # weights that the draw can pass over at once


@inlined
def _sift(heap: Ints, size: int, start: int, x: Floats, sign: float) -> None:
    """Move `heap[start]` down. The root is the first place with the greatest `sign * x`."""
    at = start
    for _ in range(size):
        best = at
        for other in range(2 * at + 1, min(2 * at + 3, size)):
            ours, theirs = sign * x[heap[other]], sign * x[heap[best]]
            if ours > theirs or (ours == theirs and heap[other] < heap[best]):
                best = other
        if best == at:
            break
        heap[at], heap[best] = heap[best], heap[at]
        at = best


@inlined
def _peak(x: Floats, count: int) -> float:
    """The maximum, with NaN counted as infinity."""
    highest = splat(x, -math.inf)
    for at in range(0, count, lanes(x)):
        part = load(x + at, count - at, -math.inf)
        highest = larger(highest, where(part != part, math.inf, part))
    return lane_max(highest)


@inlined
def _keep_greatest(x: Floats, count: int, top_k: int, values: Doubles, ids: Ints) -> int:
    """List the `top_k` greatest and their ties, in order of id. Returns how many there are."""
    for at in range(top_k):
        ids[at] = at
    for at in range(top_k // 2, -1, -1):
        _sift(ids, top_k, at, x, -1.0)
    least, kept = x[ids[0]], 0
    for at in range(top_k, count):
        if x[at] > least:
            ids[0] = at
            _sift(ids, top_k, 0, x, -1.0)
            least = x[ids[0]]
    for at in range(count):
        if x[at] >= least:
            values[kept], ids[kept] = x[at], at
            kept += 1
    return kept


@inlined
def _bin(value: float, peak: float, temperature: float) -> int:
    return int(min((peak - value) / temperature * _BINS_PER_UNIT, _BINS - 1.0))


# fmt: off
@inlined
def _keep_nucleus(
    values: Doubles, weights: Doubles, count: int, peak: float, temperature: float, top_p: float,
    masses: Doubles, heap: Ints,
) -> None:
    """Zero the weights of all but the fewest greatest `values` that have the share `top_p`."""
    clear(masses, _BINS)
    for at in range(count):
        heap[at] = _bin(values[at], peak, temperature)
    for at in range(count):
        masses[heap[at]] += weights[at]
    wanted, reached, edge, size = top_p * sum_above(weights, count, 0.0), 0.0, 0, 0
    while edge < _BINS - 1 and reached + masses[edge] < wanted:
        reached, edge = reached + masses[edge], edge + 1
    for at in range(count):
        number = heap[at]
        weights[at] *= number <= edge
        heap[size] = at
        size += number == edge
    for at in range(size // 2, -1, -1):
        _sift(heap, size, at, values, 1.0)
    while size and (reached < wanted or reached == 0):
        reached, size = reached + weights[heap[0]], size - 1
        heap[0] = heap[size]
        _sift(heap, size, 0, values, 1.0)
    for at in range(size):
        weights[heap[at]] = 0.0


@inlined
def _draw(weights: Doubles, count: int, uniform: float) -> int:
    point, first = uniform * sum_above(weights, count, 0.0), 0
    for _ in range(count // _RUN):
        run = sum_above(weights + first, _RUN, 0.0)
        if run > point:
            break
        point, first = point - run, first + _RUN
    for at in range(first, count):
        point -= weights[at]
        if point < 0:
            return at
    last = count - 1
    while last and weights[last] == 0:  # rounding has carried the point past the end
        last -= 1
    return last


@Loop
def _sample(
    begin: int, end: int, values: Doubles, ids: Ints, width: int, logits: Floats, logits_row: int,
    uniform: Doubles, temperature: float, top_k: int, top_p: float, out: Ints,
) -> None:
    """`values` has room for two rows and the bins, and `ids` for two rows."""
    weights, is_cut = values + width, 0 < top_k < width
    for row in range(begin, end):
        x, count = logits + row * logits_row, width
        peak = _peak(x, width) + 0.0
        if not 0 <= uniform[row] < 1:
            out[row] = BAD_UNIFORM
            continue
        if abs(peak) == math.inf:
            out[row] = NOT_A_NUMBER if peak > 0 else NOTHING_POSSIBLE
            continue
        if is_cut:
            count = _keep_greatest(x, width, top_k, values, ids)
        else:
            for at in range(width):
                values[at] = x[at]
        for at in range(0, count, lanes(values)):
            shifted = (load(values + at, count - at, peak) - peak) / temperature
            store(weights + at, count - at, exp_of_negative(shifted))
        if top_p < 1:
            masses, heap = weights + width, ids + width
            _keep_nucleus(values, weights, count, peak, temperature, top_p, masses, heap)
        place = _draw(weights, count, uniform[row])
        out[row] = ids[place] if is_cut else place
# fmt: on


@KERNELS.add("sample", accepts=is_float)
def sample(logits: Array, uniform: Array, *, temperature: float, top_k: int, top_p: float) -> Array:
    dtype, (rows, width) = logits.dtype, logits.shape
    if not temperature > 0:
        raise ValueError(f"A kernel was given the temperature {temperature}.")
    out = arrays.empty((rows,), INT64)
    problem = (
        *(width, *arrays.spaced_rows(logits, dtype, logits.shape)),
        *(arrays.dense(uniform, FLOAT64, (rows,)), temperature, top_k, top_p, out),
    )
    calls = [
        (*span, arrays.empty((2 * width + _BINS,), FLOAT64), arrays.empty((2 * width,), INT64))
        for span in threads.spans(rows, logits.size * threads.TRANSCENDENTAL)
    ]
    threads.run_calls(_sample[dtype], [each + problem for each in calls])
    return out
