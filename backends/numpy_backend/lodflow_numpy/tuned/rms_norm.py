"""RMS normalisation, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, is_given, lanes
from lodflow_numpy.tuned.jit.rows import sum_above, sum_of_squares
from lodflow_numpy.tuned.jit.vectors import load, splat, store
from lodflow_numpy.tuned.products import column_sums
from lodflow_numpy.tuned.table import FLOAT32, KERNELS, is_float
from lodflow_numpy.tuned.tape import ROWS, Matrix, Tape, link, per_row

_BLOCK = 64  # rows that share a sum for the scale's gradient, so that threads do not change it


# fmt: off
@Loop
def _forward(
    begin: int, end: int, width: int, x: Floats, x_row: int, scale: Floats, epsilon: float,
    gains: Floats, out: Floats,
) -> None:
    for row in range(begin, end):
        source, target = x + row * x_row, out + row * width
        gain = 1.0 / math.sqrt(sum_of_squares(source, width, 0.0, 0.0) / width + epsilon)
        gains[row] = gain
        for at in range(0, width, lanes(x)):
            weight = load(scale + at, width - at) if is_given(scale) else splat(x, 1.0)
            store(target + at, width - at, load(source + at, width - at) * gain * weight)


@Loop
def _backward(
    begin: int, end: int, width: int, x: Floats, x_row: int, scale: Floats, gains: Floats,
    g: Floats, d_x: Floats, d_scales: Floats,
) -> None:
    for row in range(begin, end):
        source, slopes, target = x + row * x_row, g + row * width, d_x + row * width
        gain, sums = gains[row], d_scales + row // _BLOCK * width
        for at in range(0, width, lanes(x)):
            left = width - at
            along = load(slopes + at, left) * (load(source + at, left) * gain)
            store(sums + at, left, load(sums + at, left) + along)
            store(target + at, left, along * load(scale + at, left) if is_given(scale) else along)
        mean = sum_above(target, width, 0.0) / width
        for at in range(0, width, lanes(x)):
            left = width - at
            weight = load(scale + at, left) if is_given(scale) else splat(x, 1.0)
            slope = load(slopes + at, left) * weight - load(source + at, left) * gain * mean
            store(target + at, left, slope * gain)
# fmt: on


def _operands(x: Array, scale: Array | None) -> tuple[Any, ...]:
    rows = arrays.spaced_rows(x, x.dtype, x.shape)
    return x.shape[1], *rows, arrays.optional(scale, x.dtype, x.shape[1:])


def _gradient(
    gains: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    epsilon: float,
) -> tuple[Array, Array | None]:
    dtype, (rows, width) = inputs[0].dtype, inputs[0].shape
    d_x, sums = arrays.empty((rows, width), dtype), arrays.zeros((-(-rows // _BLOCK), width), dtype)
    threads.run_range(
        *(_backward[dtype], rows, 2 * d_x.size * threads.STREAMED),
        *_operands(*inputs),
        *(arrays.dense(gains, dtype, (rows,)), arrays.dense(cotangents[0], dtype, d_x.shape)),
        *(d_x, sums),
        unit=_BLOCK,
    )
    return d_x, column_sums(sums) if needs[1] else None


@KERNELS.add("rms_norm", accepts=is_float, gradient=_gradient)
def rms_norm(x: Array, scale: Array | None, *, epsilon: float, save: bool) -> tuple[Array, Array]:
    out, gains = arrays.empty(x.shape, x.dtype), arrays.empty(x.shape[:1], x.dtype)
    work = x.size * threads.STREAMED
    threads.run_range(_forward[x.dtype], len(x), work, *_operands(x, scale), epsilon, gains, out)
    return out, gains


@link("rms_norm", "mw")
def _write(tape: Tape, x: Matrix, scale: Array | None, *, epsilon: float) -> Matrix:
    width, out = x.width, tape.new(x.width)
    operands = width, *x.spaced, tape.weight(scale, (width,)), epsilon, tape.new(1), out
    tape.split(_forward[FLOAT32], ROWS, per_row(width * threads.STREAMED), *operands)
    return out
