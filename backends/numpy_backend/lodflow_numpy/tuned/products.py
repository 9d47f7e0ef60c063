"""`linear` and `matmul`, and the column sums that are a bias's gradient."""

from __future__ import annotations

from functools import partial

import numpy as np

from lodflow_core.backend import Steady
from lodflow_core.compiler import Tensor
from lodflow_numpy import plain
from lodflow_numpy.tuned import arrays, blas, casts, gemm, narrow_products, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.gemm import Weight
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, lanes
from lodflow_numpy.tuned.jit.rows import RUN
from lodflow_numpy.tuned.jit.target import VECTOR_BYTES
from lodflow_numpy.tuned.jit.vectors import load, splat, store
from lodflow_numpy.tuned.table import KERNELS, is_float
from lodflow_numpy.tuned.tape import link

# With AVX our product keeps up with BLAS until all three sides are large. Other processors may have
# matrix units that only their BLAS can reach.
MIN_BLAS_SIDE = 1536 if VECTOR_BYTES > 16 else 64
_STREAMED = "streamed"
_ROWS_SUMMED_AT_ONCE = 8
_ROWS_PER_PIECE = RUN * _ROWS_SUMMED_AT_ONCE
_MAX_TINY_SUMS = 256  # elements; up to here, NumPy's setup costs more than our loop
_MAX_TINY_PRODUCTS = 1024  # multiply-adds; up to here, NumPy is faster than entering a loop


def _suits_blas(rows: int, depth: int, columns: int) -> bool:
    if columns == 1:  # a tile would use one lane
        return rows * depth >= 1 << 16
    return min(rows, depth, columns) >= MIN_BLAS_SIDE


def _multiply(
    a: Array, b: Weight, bias: Array | None = None, relu: bool = False, transpose_b: bool = False
) -> Array:
    matrix, known = (b.array, b.derived) if isinstance(b, Steady) else (b, None)
    matrix = matrix.T if transpose_b else matrix
    if a.itemsize == 2:
        return narrow_products.multiply(a, matrix, bias, _multiply)
    if known and 0 < len(a) <= gemm.FEW_ROWS and (streamed := known.get((_STREAMED, transpose_b))):
        return streamed.multiply(a, bias, relu)
    is_large = matrix.nbytes > gemm.MAX_CACHED_BYTES
    if len(a) * matrix.size <= _MAX_TINY_PRODUCTS:
        out = a.dot(matrix)
    elif len(matrix) > plain.MAX_DEPTH:
        out = plain.deep_product(_multiply, a, matrix)
    elif _suits_blas(len(a), *matrix.shape):
        out = blas.multiply(a, matrix)
    # A weight is prepacked once it is used a second time, unless its copy would be large.
    elif isinstance(b, Steady) and transpose_b in b.derived and not is_large:
        return gemm.prepared(b, transpose_b).multiply(a, bias, relu)
    else:
        if known is not None:
            known.setdefault(transpose_b)
            if 0 < len(a) <= gemm.FEW_ROWS and matrix.flags.c_contiguous and is_large:
                known[_STREAMED, transpose_b] = gemm.Streamed(matrix, a.dtype)
        return gemm.multiply(a, matrix, bias, relu)
    if bias is not None:
        out += bias
    return np.maximum(out, 0, out=out) if relu else out


def _is_any_float(first: Tensor, *rest: object, **attrs: object) -> bool:
    return is_float(first) or casts.is_half(first.dtype)


@KERNELS.add("linear", accepts=_is_any_float, steady=(1,))
def linear(x: Array, weight: Weight, bias: Array | None) -> Array:
    return _multiply(x, weight, bias)


@KERNELS.fuse("linear", "relu", accepts=is_float, steady=(1,))
def linear_relu(x: Array, weight: Weight, bias: Array | None) -> Array:
    return _multiply(x, weight, bias, relu=True)


def _is_always_ours(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `_multiply` takes our own product for any count of rows below `MIN_BLAS_SIDE`."""
    depth, columns = map(int, weight.shape)
    return columns > 1 and depth * columns > _MAX_TINY_PRODUCTS and depth <= plain.MAX_DEPTH


link("linear", "mw", _is_always_ours)(partial(gemm.write_product, relu=False))
link("linear+relu", "mw", _is_always_ours)(partial(gemm.write_product, relu=True))


@KERNELS.add("matmul", accepts=_is_any_float, steady=(1,))
def matmul(a: Array, b: Weight, *, transpose_a: bool, transpose_b: bool) -> Array:
    a = a.mT if transpose_a else a
    if a.ndim == 2:
        return _multiply(a, b, None, False, transpose_b)
    b = gemm.array_of(b).mT if transpose_b else gemm.array_of(b)
    if a.itemsize == 2:
        wide = partial(matmul, transpose_a=False, transpose_b=False)
        return narrow_products.multiply_stacks(a, b, wide)
    if a.shape[-1] > plain.MAX_DEPTH:
        return plain.deep_product(_multiply_stacks, a, b)
    return _multiply_stacks(a, b)


def _multiply_stacks(a: Array, b: Array) -> Array:
    is_narrow = b.shape[-1] * b.itemsize < VECTOR_BYTES // 2
    if is_narrow or _suits_blas(a.shape[-2], a.shape[-1], b.shape[-1]):
        return blas.multiply_stacks(a, b)
    return gemm.multiply_stacks(a, b)


@Loop
def _add_rows(
    begin: int, end: int, rows: int, columns: int, x: Floats, x_row: int, out: Floats
) -> None:
    """`out` has a row for each piece of `x`."""
    for first in range(0, max(rows, 1), _ROWS_SUMMED_AT_ONCE):
        target, goes_on = out + first // _ROWS_PER_PIECE * columns, first % _ROWS_PER_PIECE
        for at in range(begin, end, lanes(x)):
            total = splat(x, 0.0)
            for row in range(first, min(rows, first + _ROWS_SUMMED_AT_ONCE)):
                total += load(x + (row * x_row + at), end - at)
            store(target + at, end - at, total + load(target + at, end - at) if goes_on else total)


def column_sums(x: Array) -> Array:
    """The sum of the rows of a matrix: [columns]."""
    dtype, (rows, columns) = x.dtype, x.shape
    pieces = max(-(-rows // _ROWS_PER_PIECE), 1)
    out, work = arrays.empty((pieces, columns), dtype), x.size * threads.STREAMED // 3
    operand = arrays.spaced_rows(x, dtype, x.shape)
    threads.run_range(_add_rows[dtype], columns, work, rows, columns, *operand, out, unit=64)
    return out[0] if pieces == 1 else column_sums(out)


def _sums_rows(x: Tensor, *, axes: tuple[int, ...]) -> bool:
    """The row count plays no part, so that eager and traced code get the same bits."""
    if x.ndim != 2 or not is_float(x):
        return False
    return axes == (0,) or (axes == (0, 1) and isinstance(x.shape[1], int) and x.shape[1] == 1)


@KERNELS.add("sum", accepts=_sums_rows)
def sum_rows(x: Array, *, axes: tuple[int, ...]) -> Array:
    dtype, (rows, columns) = x.dtype, x.shape
    if columns == 0 or (columns == 1 and rows > _MAX_TINY_SUMS):  # our loop would use one lane
        return plain.sum(x, axes=axes)
    if x.size > _MAX_TINY_SUMS:
        return column_sums(x).reshape(1, columns)
    out = np.empty((1, columns), dtype)
    _add_rows[dtype](0, columns, rows, columns, np.ascontiguousarray(x), columns, out)
    return out
