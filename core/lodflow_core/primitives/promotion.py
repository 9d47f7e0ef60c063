"""Casts and type promotion.

Floats narrower than float32 are computed with in float32, and rounded once at the end. Kernels do
that for the primitives that accumulate; an op of several steps uses the helpers here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.dispatch.replay import replayed
from lodflow_core.dtypes import DTypeLike
from lodflow_core.ir.registry import OpDef, primitive
from lodflow_core.ir.values import Scalar, kind_of
from lodflow_core.primitives.inputs import as_tensor, operand
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_core.tracing.builder import as_tuple, snapshot

Function = Callable[..., Any]


def is_narrow(value: object) -> bool:
    """Whether `value` is a tensor of floats narrower than float32."""
    return (
        isinstance(value, Tensor) and value._dtype.itemsize < 4 and dtypes.is_narrow(value._dtype)
    )


def widened(value: Any) -> Any:
    """A tensor of narrow floats as float32, and anything else as it is."""
    return cast(value, dtypes.FLOAT32) if is_narrow(value) else value


def in_float32(function: Function) -> Function:
    """Let a function that returns one tensor compute in float32 if its inputs are narrower."""

    @functools.wraps(function)
    def run(*inputs: Any, **attrs: Any) -> Any:
        narrow = next(filter(is_narrow, inputs), None)
        if narrow is None:
            return function(*inputs, **attrs)
        return cast(function(*map(widened, inputs), **attrs), narrow.dtype)

    return run


def wide_decomposition(definition: OpDef) -> Callable[[Function], Function]:
    """Attach a compound's decomposition. For narrow floats, the op runs in float32 instead.

    The float32 call may use a kernel, and its results are cast back.
    """

    def attach(function: Function) -> Function:
        # An update's kernel writes into state, so it must not be run on float32 copies.
        wide = function if definition.updates else definition

        @definition.decomposition
        def decompose(*inputs: Any, **attrs: Any) -> Any:
            if not any(map(is_narrow, inputs)):
                return function(*inputs, **attrs)
            results = as_tuple(wide(*map(widened, inputs), **attrs))
            types = as_tuple(definition.rule(*inputs, **attrs))
            return tuple(cast(x, y.dtype) for x, y in zip(results, types, strict=True))

        return function

    return attach


@primitive("cast")
def _cast(x: Tensor, *, dtype: np.dtype) -> Tensor:
    return Tensor.spec(dtype, x.shape, x.lod)


_cast.gradient(lambda g, y, x, dtype: lambda: cast(g, x.dtype))


@replayed
def cast(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """`x` with another element type.

    To an integer type, a float is cut towards zero and kept within the type's limits, NaN gives 0,
    and another integer wraps around. Beyond the range of a float type, a number becomes infinite.
    """
    x = as_tensor("cast", x)
    if x.dtype is dtype or x.dtype == (dtype := dtypes.as_dtype(dtype)):
        return snapshot(x)
    result = _cast(x, dtype=dtype)
    result.name = x.name
    return result


def weak_dtype(op_name: str, value: TensorLike) -> np.dtype:
    """The type that a number, list or array has by itself. It yields to a tensor's type."""
    if isinstance(value, (int, float, Scalar)) and not isinstance(value, np.generic):
        return dtypes.as_dtype(kind_of(value))
    return as_tensor(op_name, value, dense=True).dtype


def operands(op_name: str, *values: TensorLike, floating: bool = False) -> list[Tensor]:
    """Promote values to one type. Numbers, lists and arrays take the tensors' type if they can.

    With `floating`, integers and truth values become float32.
    """
    if (
        values
        and isinstance(first := values[0], Tensor)
        and (not floating or dtypes.is_float(first._dtype))
    ):
        for value in values:
            if not isinstance(value, Tensor) or value._dtype != first._dtype:
                break
        else:  # there is nothing to convert
            return list(values)  # type: ignore[arg-type]
    if not any(isinstance(value, Tensor) for value in values):  # then the arrays decide
        values = tuple(
            as_tensor(op_name, x, True) if isinstance(x, np.ndarray) else x for x in values
        )
    dtype = None
    for value in values:
        if isinstance(value, Tensor):
            dtype = value.dtype if dtype is None else dtypes.promote(op_name, dtype, value.dtype)
    has_tensor = dtype is not None
    for value in values:
        if not isinstance(value, Tensor):
            weak = weak_dtype(op_name, value)
            if dtype is None:
                dtype = weak
            elif dtypes.is_float(weak) and not dtypes.is_float(dtype):
                dtype = dtypes.FLOAT32 if has_tensor else weak
            elif dtype.kind == "b":
                dtype = weak
    assert dtype is not None
    if floating and not dtypes.is_float(dtype):
        dtype = dtypes.FLOAT32
    return [
        cast(value, dtype)
        if isinstance(value, Tensor) and value.dtype != dtype
        else operand(op_name, value, dtype)
        for value in values
    ]
