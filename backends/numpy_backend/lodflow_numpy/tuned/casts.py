"""Casts between float32 and the narrow floats, for which NumPy takes one element at a time."""

from __future__ import annotations

import numpy as np

from lodflow_core.backend import is_bfloat16
from lodflow_core.compiler import Tensor
from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, Halves, lanes
from lodflow_numpy.tuned.jit.narrow import load_narrow, store_narrow
from lodflow_numpy.tuned.jit.target import CONVERTS_FLOAT16
from lodflow_numpy.tuned.jit.vectors import load, store
from lodflow_numpy.tuned.table import FLOAT32, KERNELS

_COST = threads.STREAMED // 2


def is_half(dtype: np.dtype) -> bool:
    """Whether loops can read and write this narrow float."""
    return is_bfloat16(dtype) or (CONVERTS_FLOAT16 and dtype.type is np.float16)


@Loop
def _widen(
    begin: int, end: int, rows: int, x: Halves, x_row: int, out: Floats, out_row: int, brain: int
) -> None:
    for row in range(rows):
        source, target = x + row * x_row, out + row * out_row
        for at in range(begin, end, lanes(out)):
            store(target + at, end - at, load_narrow(source + at, end - at, brain))


@Loop
def _narrow(begin: int, end: int, x: Floats, out: Halves, brain: int) -> None:
    for at in range(begin, end, lanes(x)):
        store_narrow(out + at, end - at, load(x + at, end - at), brain)


def widened(x: Array) -> Array:
    """Narrow floats as float32. A transposed matrix stays transposed."""
    if x.flags.c_contiguous or x.ndim < 2:
        source, rows, width, step = arrays.dense(x, x.dtype), 1, x.size, 0
    elif x.strides[-2] == x.itemsize != x.strides[-1]:
        return widened(x.mT).mT
    elif x.ndim == 2:
        (rows, width), (source, step) = x.shape, arrays.spaced_rows(x, x.dtype, x.shape)
    else:
        return widened(arrays.dense(x, x.dtype))
    out, is_brain = arrays.empty(x.shape, FLOAT32), is_bfloat16(x.dtype)
    operands = rows, source, step, out, width, is_brain
    threads.run_range(_widen[FLOAT32], width, x.size * _COST, *operands, unit=32)
    return out


def narrowed(x: Array, dtype: np.dtype) -> Array:
    """float32 rounded to a narrow float."""
    out = arrays.empty(x.shape, dtype)
    operands = arrays.dense(x, FLOAT32), out, is_bfloat16(dtype)
    threads.run_range(_narrow[FLOAT32], x.size, x.size * _COST, *operands, unit=32)
    return out


def _accepts(x: Tensor, *, dtype: np.dtype) -> bool:
    return (dtype == FLOAT32 and is_half(x.dtype)) or (x.dtype == FLOAT32 and is_half(dtype))


@KERNELS.add("cast", accepts=_accepts)
def cast(x: Array, *, dtype: np.dtype) -> Array:
    return widened(x) if dtype == FLOAT32 else narrowed(x, dtype)
