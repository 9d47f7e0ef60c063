"""Matrix products and linear layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from lodflow_core.backend import accumulator
from lodflow_cupy import blas
from lodflow_cupy.kernels.elementwise import as_type, widened
from lodflow_cupy.kernels.layout import broadcast_to
from lodflow_cupy.kernels.table import FUSED, for_floats, is_any_float, primitive
from lodflow_cupy.launcher import ALL_FLOATS, CudaKernel, Table, blocks_for
from lodflow_cupy.memory import Array, address, address_or_null, empty, zeros

_ADD_BIAS = CudaKernel("elementwise", "add_bias", ALL_FLOATS)


def _batched(x: Array, batch: tuple[int, ...], transposed: bool) -> blas.Matrix:
    *lead, rows, columns = x.shape
    if math.prod(lead) == 1:
        return blas.Matrix(x, columns, 0, transposed)
    return blas.Matrix(
        broadcast_to(x, *batch, rows, columns), columns, 0, transposed, rows * columns
    )


def product_in(
    a: Array, b: Array, dtype: np.dtype, transpose_a: bool = False, transpose_b: bool = False
) -> Array:
    """`dtype` is that of the factors or of their sums."""
    if not blas.takes(a.dtype):
        wide = product_in(widened(a), widened(b), accumulator(dtype), transpose_a, transpose_b)
        return as_type(wide, dtype)
    left, right = a.shape, b.shape
    rows, inner = left[:-3:-1] if transpose_a else left[-2:]
    columns = right[-2] if transpose_b else right[-1]
    batch = np.broadcast_shapes(left[:-2], right[:-2]) if len(left) > 2 else ()
    out = (empty if inner else zeros)((*batch, rows, columns), dtype)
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


@primitive("matmul")
def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    return product_in(a, b, a.dtype, transpose_a, transpose_b)


def weight_gradients(x: Array, gs: Sequence[Array]) -> list[Array]:
    """`x.T @ g` for each of `gs`: one product, if they are the parts of a `stacked` array."""
    whole, shape = gs[0].base, gs[0].shape
    is_stack = whole is not None and whole.shape == (len(gs), *shape) and whole.size
    if is_stack and all(g.base is whole and g.shape == shape for g in gs):
        products = matmul(x.reshape(1, *x.shape), whole, transpose_a=True)
        return [products[(address(g) - address(whole)) // g.nbytes] for g in gs]
    return [matmul(x, g, transpose_a=True) for g in gs]


def linears(layers: Sequence[Sequence[Array]], relu: bool = False) -> list[Array]:
    """A few layers (x, weight, bias), of one type. One launch adds all the biases."""
    dtype = layers[0][0].dtype
    wide = accumulator(dtype)  # so that a narrow result is rounded once
    products = [product_in(x, weight, wide) for x, weight, _ in layers]
    outs = products if wide == dtype else [empty(x.shape, dtype) for x in products]
    words: list[int] = []
    for out, product, (_, _, bias) in zip(outs, products, layers, strict=True):
        words += address(out), address(product), address_or_null(bias), out.size, out.shape[1]
    _ADD_BIAS(dtype, blocks_for(max(words[3::5])), Table.of(words), len(layers), int(relu))
    return outs


@for_floats("linear")
def linear(x: Array, weight: Array, bias: Array | None, *, relu: bool = False) -> Array:
    if bias is None and not relu:
        return matmul(x, weight)
    return linears([(x, weight, bias)], relu)[0]


FUSED.fuse("linear", "relu", accepts=is_any_float)(partial(linear, relu=True))
