"""`linear` and `matmul`, and the column sums that are a bias's gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_numpy.tuned import arrays, blas, gemm, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.gemm import Weight
from lodflow_numpy.tuned.jit.compiling import Loop
from lodflow_numpy.tuned.jit.extension import Floats, lanes
from lodflow_numpy.tuned.jit.target import VECTOR_BYTES
from lodflow_numpy.tuned.jit.vectors import load, splat, store
from lodflow_numpy.tuned.table import KERNELS, is_float

# With AVX our product keeps up with BLAS until all three sides are large. Other processors may have
# matrix units that only their BLAS can reach.
_LEAST_BLAS_SIDE = 1536 if VECTOR_BYTES > 16 else 64
_ROWS_SUMMED_AT_ONCE = 8
_MOST_TINY_PRODUCTS = 1024  # NumPy has finished these before a compiled loop is entered


def _suits_blas(rows: int, depth: int, columns: int) -> bool:
    if columns == 1:  # a tile would use one lane
        return rows * depth >= 1 << 16
    return min(rows, depth, columns) >= _LEAST_BLAS_SIDE


def _multiply(
    a: Array, b: Weight, bias: Array | None = None, rectify: bool = False, transpose_b: bool = False
) -> Array:
    matrix = gemm.array_of(b).T if transpose_b else gemm.array_of(b)
    if len(a) * matrix.size <= _MOST_TINY_PRODUCTS:
        out = a.dot(matrix)
    elif _suits_blas(len(a), *matrix.shape):
        out = blas.multiply(a, matrix)
    else:
        return gemm.multiply(a, b, bias, rectify, None, transpose_b)
    if bias is not None:
        out += bias
    return np.maximum(out, 0, out=out) if rectify else out


@KERNELS.add("linear", accepts=is_float, steady=(1,))
def linear(x: Array, weight: Weight, bias: Array | None) -> Array:
    return _multiply(x, weight, bias)


@KERNELS.fuse("linear", "relu", accepts=is_float, steady=(1,))
def linear_relu(x: Array, weight: Weight, bias: Array | None) -> Array:
    return _multiply(x, weight, bias, rectify=True)


@KERNELS.add("matmul", accepts=is_float, steady=(1,))
def matmul(a: Array, b: Weight, *, transpose_a: bool, transpose_b: bool) -> Array:
    a = a.mT if transpose_a else a
    if a.ndim == 2:
        return _multiply(a, b, None, False, transpose_b)
    b = gemm.array_of(b).mT if transpose_b else gemm.array_of(b)
    is_narrow = b.shape[-1] * b.itemsize < VECTOR_BYTES // 2
    if is_narrow or _suits_blas(*a.shape[-2:], b.shape[-1]):
        return blas.multiply_stacks(a, b)
    return gemm.multiply_stacks(a, b)


@Loop
def _add_rows(begin: int, end: int, rows: int, x: Floats, x_row: int, out: Floats) -> None:
    for first in range(0, max(rows, 1), _ROWS_SUMMED_AT_ONCE):
        for at in range(begin, end, lanes(x)):
            total = splat(x, 0.0)
            for row in range(first, min(rows, first + _ROWS_SUMMED_AT_ONCE)):
                total += load(x + (row * x_row + at), end - at)
            store(out + at, end - at, total + load(out + at, end - at) if first else total)


def column_sums(x: Array) -> Array:
    """The sum of the rows of a matrix: [columns]."""
    dtype, (rows, columns) = x.dtype, x.shape
    out, work = arrays.empty((columns,), dtype), x.size * threads.STREAMED // 3
    operand = arrays.spaced_rows(x, dtype, x.shape)
    threads.run_range(_add_rows[dtype], columns, work, rows, *operand, out, unit=64)
    return out


def _sums_wide_rows(x: Any, *, axes: tuple[int, ...]) -> bool:
    is_narrow = x.ndim == 2 and isinstance(x.shape[1], int) and x.shape[1] < 2
    return x.ndim == 2 and axes == (0,) and not is_narrow and is_float(x)


@KERNELS.add("sum", accepts=_sums_wide_rows)
def sum_rows(x: Array, *, axes: tuple[int, ...]) -> Array:
    return column_sums(x).reshape(1, x.shape[1])
