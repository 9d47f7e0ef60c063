"""Matrix products and linear layers."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from lodflow_cupy import blas
from lodflow_cupy.kernels.elementwise import for_any_type
from lodflow_cupy.kernels.layout import broadcast_to
from lodflow_cupy.kernels.table import FUSED, fused, is_float, primitive
from lodflow_cupy.launcher import FLOATS, CudaKernel
from lodflow_cupy.memory import Array, empty, zeros

_ADD_BIAS = CudaKernel("elementwise", "add_bias", FLOATS)


def _batched(x: Array, batch: tuple[int, ...], transposed: bool) -> blas.Matrix:
    *lead, rows, columns = x.shape
    if math.prod(lead) == 1:
        return blas.Matrix(x, columns, 0, transposed)
    return blas.Matrix(
        broadcast_to(x, *batch, rows, columns), columns, 0, transposed, rows * columns
    )


@primitive("matmul")
@for_any_type(2)
def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    left, right = a.shape, b.shape
    rows, inner = left[:-3:-1] if transpose_a else left[-2:]
    columns = right[-2] if transpose_b else right[-1]
    batch = np.broadcast_shapes(left[:-2], right[:-2]) if len(left) > 2 else ()
    out = (empty if inner else zeros)((*batch, rows, columns), a.dtype)
    if not (inner and out.size):
        return out
    if not batch:
        factors = blas.Matrix(a, left[1], 0, transpose_a), blas.Matrix(b, right[1], 0, transpose_b)
        blas.multiply(blas.Matrix(out, columns), *factors, rows, inner, columns)
        return out
    factors = _batched(a, batch, transpose_a), _batched(b, batch, transpose_b)
    target = blas.Matrix(out, columns, batch_pitch=rows * columns)
    blas.multiply(target, *factors, rows, inner, columns, math.prod(batch))
    return out


@fused("linear")
def linear(x: Array, weight: Array, bias: Array | None, *, relu: bool = False) -> Array:
    out = matmul(x, weight)
    if bias is not None or relu:
        _ADD_BIAS.over(out.dtype, out, out.size, bias, out.shape[1], int(relu))
    return out


FUSED.fuse("linear", "relu", accepts=is_float)(partial(linear, relu=True))
