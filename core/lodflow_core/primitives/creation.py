"""Ops that make tensors from sizes: constants and ranges."""

from __future__ import annotations

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base.arguments import whole_number
from lodflow_core.dispatch.replay import replayed
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import ArgumentError, api
from lodflow_core.host.sizes import size_max
from lodflow_core.ir.registry import primitive
from lodflow_core.ir.values import AnyLoD, Dim
from lodflow_core.primitives.inputs import allocatable, as_size, as_tensor, operand
from lodflow_core.primitives.promotion import cast
from lodflow_core.primitives.shapes import broadcast_to, stretch
from lodflow_core.tensor import ShapeLike, SizeLike, Tensor, TensorLike
from lodflow_core.tracing.builder import view


@replayed
def full(shape: ShapeLike, value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of `shape` filled with `value`, whose type it has unless `dtype` is given."""
    if dtype is None:
        return broadcast_to(as_tensor("full", value), shape)
    dtype = dtypes.as_dtype(dtype)
    fill = cast(value, dtype) if isinstance(value, Tensor) else operand("full", value, dtype)
    return broadcast_to(fill, shape)


@replayed
def zeros(shape: ShapeLike, dtype: DTypeLike = "float32") -> Tensor:
    """Zeros of `shape`."""
    return full(shape, 0, dtype)


@replayed
def ones(shape: ShapeLike, dtype: DTypeLike = "float32") -> Tensor:
    """Ones of `shape`."""
    return full(shape, 1, dtype)


def filled(
    shape: tuple[Dim, ...], value: float, dtype: np.dtype, lod: AnyLoD | None = None
) -> Tensor:
    """`full` for sizes that need no check."""
    return view(stretch(operand("full", value, dtype), shape), shape, lod)


@replayed
def zeros_like(x: TensorLike) -> Tensor:
    """Zeros with the shape, type and LoD of `x`."""
    x = as_tensor("zeros_like", x)
    return filled(x.shape, 0, x.dtype, x.lod)


@replayed
def ones_like(x: TensorLike) -> Tensor:
    """Ones with the shape, type and LoD of `x`."""
    x = as_tensor("ones_like", x)
    return filled(x.shape, 1, x.dtype, x.lod)


@primitive("iota")
def iota(count: Dim) -> Tensor:
    """0, 1, ..., count - 1 as int64."""
    return Tensor.spec(dtypes.INT64, allocatable("A range", (count,)))


@api
def arange(
    start: SizeLike, stop: SizeLike | None = None, step: int = 1, dtype: DTypeLike = "int64"
) -> Tensor:
    """The integers of Python's `range(start, stop, step)`, or of `range(start)`: [count]."""
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop = as_size("arange", "start", start, None), as_size("arange", "stop", stop, None)
    if whole_number("arange", "step", step, None) == 0:
        raise ArgumentError("arange: step is 0.", fix="give an int other than 0.")
    span = stop + -1 * start
    values = iota(size_max(span if step == 1 else -(-span // step), 0))
    values = values if step == 1 else values * step
    return cast(values if isinstance(start, int) and start == 0 else values + start, dtype)
