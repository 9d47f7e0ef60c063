"""Rotary positions, in one pass over rows that may be a slice of wider ones."""

from __future__ import annotations

import numpy as np

from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, lanes
from lodflow_numpy.tuned.jit.vectors import load, store
from lodflow_numpy.tuned.table import FLOAT32, KERNELS, is_float
from lodflow_numpy.tuned.tape import ROWS, Given, Matrix, Tape, link, per_row


# fmt: off
@Loop
def _rotate(
    begin: int, end: int, width: int, pairs: int, interleaved: int, x: Floats, x_row: int,
    cosines: Floats, sines: Floats, out: Floats,
) -> None:
    for row in range(begin, end):
        cosine, sine = cosines + row * pairs, sines + row * pairs
        for head in range(0, width, 2 * pairs):
            source, target = x + (row * x_row + head), out + (row * width + head)
            if interleaved:
                for at in range(pairs):
                    even, odd = source[2 * at], source[2 * at + 1]
                    target[2 * at] = even * cosine[at] - odd * sine[at]
                    target[2 * at + 1] = odd * cosine[at] + even * sine[at]
                continue
            for at in range(0, pairs, lanes(x)):
                left = pairs - at
                first, second = load(source + at, left), load(source + (pairs + at), left)
                cos, sin = load(cosine + at, left), load(sine + at, left)
                store(target + at, left, first * cos - second * sin)
                store(target + (pairs + at), left, second * cos + first * sin)
# fmt: on


def _turns(
    rows: int, positions: Array, frequencies: Array, width: int, dtype: np.dtype
) -> tuple[Array, Array]:
    """The cosines and the sines, each [rows, pairs]."""
    if not (pairs := len(frequencies)) or width % (2 * pairs):
        raise ValueError(f"A kernel was given {pairs} frequencies for rows of {width}.")
    angles = positions.astype(frequencies.dtype)[:, None] * frequencies
    angles = arrays.dense(angles, dtype, (rows, pairs))
    return np.cos(angles), np.sin(angles)


@KERNELS.add("rotary", accepts=is_float)
def rotary(x: Array, positions: Array, frequencies: Array, *, interleaved: bool) -> Array:
    dtype, (rows, width) = x.dtype, x.shape
    turns, out = _turns(rows, positions, frequencies, width, dtype), arrays.empty(x.shape, dtype)
    threads.run_range(
        *(_rotate[dtype], rows, x.size * threads.STREAMED, width, len(frequencies), interleaved),
        *(*arrays.spaced_rows(x, dtype, x.shape), *turns, out),
    )
    return out


@link("rotary", "mgw")
def _write(
    tape: Tape, x: Matrix, positions: Given, frequencies: Array, *, interleaved: bool
) -> Matrix:
    width, out = x.width, tape.new(x.width)
    turns = tape.each_run("aa", _turns, positions, frequencies, width, FLOAT32)
    operands = width, len(frequencies), interleaved, *x.spaced, *turns, out
    tape.split(_rotate[FLOAT32], ROWS, per_row(width * threads.STREAMED), *operands)
    return out
