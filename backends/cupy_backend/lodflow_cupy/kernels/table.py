"""The two kernel sets, which the other modules here fill."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lodflow_core.backend import Kernels
from lodflow_core.compiler import Tensor
from lodflow_cupy.launcher import ALL_FLOATS, FLOATS

PRIMITIVES, FUSED = Kernels(), Kernels()
primitive = PRIMITIVES.add


def is_float(first: Tensor, *rest: Any, **attrs: Any) -> bool:
    return first.dtype in FLOATS


def is_any_float(first: Tensor, *rest: Any, **attrs: Any) -> bool:
    return first.dtype in ALL_FLOATS


def fused(name: str, **options: Any) -> Callable[..., Any]:
    """Register a compound's kernel for float32 and float64; narrow floats are widened for it."""
    return FUSED.add(name, accepts=is_float, **options)


def for_floats(name: str, **options: Any) -> Callable[..., Any]:
    """Like `fused`, for a kernel that reads and writes narrow floats itself."""
    return FUSED.add(name, accepts=is_any_float, **options)
