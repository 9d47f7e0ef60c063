"""Narrow floats store values, and float32 computes with them: a result is rounded only once.

The primitives that add up see to that in their kernels. An op of several steps uses what is here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.errors import api
from lodflow_core.ir.registry import OpDef, primitive
from lodflow_core.ir.values import Scalar, kind_of
from lodflow_core.primitives.inputs import as_tensor, operand
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import as_tuple, snapshot

Function = Callable[..., Any]


def is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and dtypes.is_narrow(value.dtype)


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
    """Attach a compound's decomposition. Narrow floats take the op in float32, kernel and all."""

    def attach(function: Function) -> Function:
        # An update's kernel works in place, which is for state and not for widened copies of it.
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


@api
def cast(x: Any, dtype: Any) -> Tensor:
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


def loose_dtype(what: str, value: Any) -> np.dtype:
    if isinstance(value, int | float | Scalar) and not isinstance(value, np.generic):
        return dtypes.as_dtype(kind_of(value))
    return as_tensor(what, value, dense=True).dtype


def operands(what: str, *values: Any, floating: bool = False) -> list[Tensor]:
    """Bring values to one type. Numbers, lists and arrays follow the tensors' where they can."""
    if not any(isinstance(value, Tensor) for value in values):  # then the arrays decide
        values = tuple(as_tensor(what, x, True) if isinstance(x, np.ndarray) else x for x in values)
    dtype = None
    for value in values:
        if isinstance(value, Tensor):
            dtype = value.dtype if dtype is None else dtypes.promote(what, dtype, value.dtype)
    has_tensor = dtype is not None
    for value in values:
        if not isinstance(value, Tensor):
            loose = loose_dtype(what, value)
            if dtype is None:
                dtype = loose
            elif loose.kind == "f" and dtype.kind != "f":
                dtype = dtypes.FLOAT32 if has_tensor else loose
            elif dtype.kind == "b":
                dtype = loose
    assert dtype is not None
    if floating and dtype.kind != "f":
        dtype = dtypes.FLOAT32
    return [
        cast(value, dtype)
        if isinstance(value, Tensor) and value.dtype != dtype
        else operand(what, value, dtype)
        for value in values
    ]
