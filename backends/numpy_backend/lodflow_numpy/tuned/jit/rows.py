"""Small helpers on rows, which several kernels share."""

from __future__ import annotations

import math

from lodflow_numpy.tuned.jit.compiler import inlined
from lodflow_numpy.tuned.jit.extension import Floats, Floatx, Ints, lanes
from lodflow_numpy.tuned.jit.maths import exp
from lodflow_numpy.tuned.jit.vectors import (
    lane_max,
    lane_sum,
    larger,
    load,
    padded,
    splat,
    store,
    where,
)

RUN = 128  # the most terms that are added sequentially, to limit rounding error


@inlined
def length_of(offsets: Ints, sequence: int) -> int:
    return offsets[sequence + 1] - offsets[sequence]


@inlined
def row_at(offsets: Ints, sequence: int, step: int, reverse: int) -> int:
    """The packed row that a recurrent layer reads at `step`."""
    return offsets[sequence + 1] - 1 - step if reverse else offsets[sequence] + step


@inlined
def clear(out: Floats, count: int) -> None:
    for at in range(0, count, lanes(out)):
        store(out + at, count - at, splat(out, 0.0))


@inlined
def run_from(x: Floats, first: int, count: int) -> range:
    """The offsets of up to `RUN` vectors from `first`. Callers add the runs' sums in float64."""
    return range(first, min(count, first + RUN * lanes(x)), lanes(x))


@inlined
def sum_above(x: Floats, count: int, origin: float) -> float:
    """The sum of x - origin."""
    total = 0.0
    for first in range(0, count, RUN * lanes(x)):
        part = splat(x, 0.0)
        for at in run_from(x, first, count):
            part += padded(count - at, load(x + at, count - at) - origin, 0.0)
        total += lane_sum(part)
    return total


@inlined
def sum_of_squares(x: Floats, count: int, origin: float, centre: float) -> float:
    """The sum of (x - origin - centre) ** 2."""
    total = 0.0
    for first in range(0, count, RUN * lanes(x)):
        part = splat(x, 0.0)
        for at in run_from(x, first, count):
            centred = padded(count - at, load(x + at, count - at) - origin - centre, 0.0)
            part += centred * centred
        total += lane_sum(part)
    return total


@inlined
def exponentiate(x: Floats, count: int, scale: float, out: Floats) -> tuple[float, float]:
    """out = exp(scale * x - max). Returns the maximum (0 if not finite) and the sum of `out`."""
    highest, total = splat(x, -math.inf), 0.0
    for at in range(0, count, lanes(x)):
        highest = larger(highest, padded(count - at, load(x + at, count - at) * scale, -math.inf))
    peak = lane_max(highest)
    peak = peak if abs(peak) < math.inf else 0.0
    for first in range(0, count, RUN * lanes(x)):
        part = splat(x, 0.0)
        for at in run_from(x, first, count):
            weights = exp(padded(count - at, load(x + at, count - at) * scale, -math.inf) - peak)
            store(out + at, count - at, weights)
            part += weights
        total += lane_sum(part)
    return peak, total


@inlined
def finite_or_zero(x: Floatx) -> Floatx:
    return where(abs(x) < math.inf, x, 0.0)


@inlined
def add_compensated(total: Floatx, excess: Floatx, term: Floatx) -> tuple[Floatx, Floatx]:
    """One step of Kahan summation. Returns the new total and its rounding error."""
    term -= excess
    following = total + term
    return following, finite_or_zero((following - total) - term)


@inlined
def subtract_max(x: Floats, count: int) -> float:
    """Subtract the maximum from all elements, unless it is not finite. Returns the amount."""
    highest = splat(x, -math.inf)
    for at in range(0, count, lanes(x)):
        highest = larger(highest, load(x + at, count - at, -math.inf))
    peak = lane_max(highest)
    peak = peak if abs(peak) < math.inf else 0.0
    for at in range(0, count, lanes(x)):
        store(x + at, count - at, load(x + at, count - at) - peak)
    return peak
