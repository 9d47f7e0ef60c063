"""Layer normalisation, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lodflow_numpy.tuned import arrays, elementwise, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, is_given, lanes
from lodflow_numpy.tuned.jit.rows import RUN, run_from, sum_above, sum_of_squares
from lodflow_numpy.tuned.jit.vectors import lane_sum, load, padded, splat, store
from lodflow_numpy.tuned.products import column_sums
from lodflow_numpy.tuned.table import FLOAT32, KERNELS, is_float
from lodflow_numpy.tuned.tape import ROWS, Matrix, Tape, link, per_row

# The gradients of scale and shift are summed in blocks of rows, so threads do not change them.
_BLOCK = 64


# fmt: off
@Loop
def _forward(
    begin: int, end: int, width: int, x: Floats, scale: Floats, shift: Floats, epsilon: float,
    saved: Floats, out: Floats,
) -> None:
    """A row of `saved` holds the mean minus the first element, and 1 / standard deviation."""
    for row in range(begin, end):
        source = x + row * width
        origin = source[0] if width else 0.0  # shift first, to avoid cancellation
        mean = sum_above(source, width, origin) / width
        gain = 1.0 / math.sqrt(sum_of_squares(source, width, origin, mean) / width + epsilon)
        saved[2 * row], saved[2 * row + 1] = mean, gain
        for at in range(0, width, lanes(x)):
            result = (load(source + at, width - at) - origin - mean) * gain
            if is_given(scale):
                result *= load(scale + at, width - at)
            if is_given(shift):
                result += load(shift + at, width - at)
            store(out + (row * width + at), width - at, result)


@Loop
def _backward(
    begin: int, end: int, width: int, x: Floats, scale: Floats, saved: Floats, g: Floats,
    d_x: Floats, d_scales: Floats, d_shifts: Floats,
) -> None:
    for row in range(begin, end):
        mean, gain = saved[2 * row], saved[2 * row + 1]
        origin, mean_grad, mean_along = x[row * width] if width else 0.0, 0.0, 0.0
        for first in range(0, width, RUN * lanes(x)):
            total, along = splat(x, 0.0), splat(x, 0.0)
            for at in run_from(x, first, width):
                left, place, sums = width - at, row * width + at, row // _BLOCK * width + at
                normal = padded(left, (load(x + place, left) - origin - mean) * gain, 0.0)
                grad = load(g + place, left)
                store(d_scales + sums, left, load(d_scales + sums, left) + grad * normal)
                store(d_shifts + sums, left, load(d_shifts + sums, left) + grad)
                if is_given(scale):
                    grad *= load(scale + at, left)
                store(d_x + place, left, grad)
                total += grad
                along += grad * normal
            mean_grad += lane_sum(total) / width
            mean_along += lane_sum(along) / width
        for at in range(0, width, lanes(x)):
            left, place = width - at, row * width + at
            normal = (load(x + place, left) - origin - mean) * gain
            grad = load(d_x + place, left) - mean_grad - normal * mean_along
            store(d_x + place, left, grad * gain)
# fmt: on


def _gradient(
    saved: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    epsilon: float,
) -> tuple[Array | None, ...]:
    x, scale, _ = inputs
    dtype, (rows, width) = x.dtype, x.shape
    d_x, sums = arrays.empty(x.shape, dtype), arrays.zeros((2, -(-rows // _BLOCK), width), dtype)
    threads.run_range(
        *(_backward[dtype], rows, 2 * x.size * threads.STREAMED, width, arrays.dense(x, dtype)),
        *(arrays.optional(scale, dtype, (width,)), arrays.dense(saved, dtype, (rows, 2))),
        *(arrays.dense(cotangents[0], dtype, x.shape), d_x, *sums),
        unit=_BLOCK,
    )
    return (
        d_x,
        column_sums(sums[0]) if needs[1] else None,
        column_sums(sums[1]) if needs[2] else None,
    )


@KERNELS.add("layer_norm", accepts=is_float, gradient=_gradient)
def layer_norm(
    x: Array, scale: Array | None, shift: Array | None, *, epsilon: float, save: bool
) -> tuple[Array, Array]:
    dtype, (rows, width) = x.dtype, x.shape
    scale, shift = (arrays.optional(each, dtype, (width,)) for each in (scale, shift))
    out, saved = arrays.empty(x.shape, dtype), arrays.empty((rows, 2), dtype)
    threads.run_range(
        *(_forward[dtype], rows, x.size * threads.STREAMED, width, arrays.dense(x, dtype)),
        *(scale, shift, epsilon, saved, out),
    )
    return out, saved


@link("layer_norm", "mw")
def _write(
    tape: Tape, x: Matrix, scale: Array | None, shift: Array | None, *, epsilon: float
) -> Matrix:
    width, out = x.width, tape.new(x.width)
    tape.split(
        *(_forward[FLOAT32], ROWS, per_row(width * threads.STREAMED), width),
        *(elementwise.dense(tape, x), tape.weight(scale, (width,)), tape.weight(shift, (width,))),
        *(epsilon, tape.new(2), out),
    )
    return out
