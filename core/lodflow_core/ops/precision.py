"""Narrow floats store values, and float32 computes with them: a result is rounded only once.

The primitives that add up see to that in their kernels. An op of several steps uses what is here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import lodflow_core as core
from lodflow_core import dtypes
from lodflow_core.registry import OpDef
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import as_tuple

Function = Callable[..., Any]


def is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and dtypes.is_narrow(value.dtype)


def widened(value: Any) -> Any:
    """A tensor of narrow floats as float32, and anything else as it is."""
    return core.ops.cast(value, dtypes.FLOAT32) if is_narrow(value) else value


def in_float32(function: Function) -> Function:
    """Let a function that returns one tensor compute in float32 if its inputs are narrower."""

    @functools.wraps(function)
    def run(*inputs: Any, **attrs: Any) -> Any:
        narrow = next(filter(is_narrow, inputs), None)
        if narrow is None:
            return function(*inputs, **attrs)
        return core.ops.cast(function(*map(widened, inputs), **attrs), narrow.dtype)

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
            return tuple(core.ops.cast(x, y.dtype) for x, y in zip(results, types, strict=True))

        return function

    return attach
