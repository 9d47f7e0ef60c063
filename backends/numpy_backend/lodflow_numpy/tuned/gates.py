"""Changing the order of a recurrent layer's gates, and adding their bias, in one pass."""

from __future__ import annotations

import numpy as np

from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.jit.compiling import Loop
from lodflow_numpy.tuned.jit.extension import Floats, Ints, is_given, lanes
from lodflow_numpy.tuned.jit.vectors import load, store
from lodflow_numpy.tuned.table import KERNELS, is_float


# fmt: off
@Loop
def _regroup(
    begin: int, end: int, blocks: int, size: int, order: Ints, signs: Ints,
    x: Floats, x_row: int, bias: Floats, out: Floats,
) -> None:
    for row in range(begin, end):
        for block in range(blocks):
            first, sign = order[block] * size, float(signs[block])
            source, target = x + (row * x_row + first), out + (row * blocks + block) * size
            for at in range(0, size, lanes(x)):
                value = load(source + at, size - at)
                if is_given(bias):
                    value += load(bias + (first + at), size - at)
                store(target + at, size - at, value * sign)
# fmt: on


@KERNELS.add("regroup_gates", accepts=is_float)
def regroup_gates(
    x: Array, bias: Array | None, *, order: tuple[int, ...], signs: tuple[int, ...]
) -> Array:
    dtype, blocks = x.dtype, len(order)
    rows, size = len(x), x.shape[1] // blocks
    given = arrays.spaced_rows(x, dtype, (rows, blocks * size))
    bias, out = arrays.optional(bias, dtype, x.shape[1:]), arrays.empty(x.shape, dtype)
    threads.run_range(
        *(_regroup[dtype], rows, x.size * threads.STREAMED, blocks, size),
        *(*np.array([order, signs], np.int64), *given, bias, out),
    )
    return out
