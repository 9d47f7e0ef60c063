"""Refusing calls that are right for a padded batch, and mean something else for packed rows."""

from __future__ import annotations

from typing import Any

from lodflow_core.errors import ArgumentError, ShapeError
from lodflow_core.host.sizes import require
from lodflow_core.ir.values import identical
from lodflow_core.primitives.inputs import subject
from lodflow_core.tensor import Tensor


def _has_sequences(x: Tensor) -> bool:
    """Whether `x` certainly has a LoD. One whose depth varies at run time may be absent."""
    return x.lod is not None and x.lod.depth is not None


def require_within_sequences(op_name: str, x: Tensor, axis: int, within: str) -> None:
    """Refuse an op along axis 0 that would mix sequences. `within` is the call to suggest."""
    if axis == 0 and _has_sequences(x):
        require(
            x.lod.count() <= 1,
            lambda: ArgumentError(
                f"{op_name}: axis 0 of {subject(x)} runs across all its sequences.",
                fix=f"use {within} within each sequence, or x.values to mix them.",
            ),
        )


def require_last_is_not_rows(op_name: str, x: Tensor, axis: Any, within: str) -> None:
    """Refuse `axis=-1` on packed rows [rows]: it spans the whole batch, not one sequence."""
    if x.ndim == 1 and axis == -1:
        require_within_sequences(op_name, x, 0, within)


def require_rivals(op_name: str, x: Tensor, within: str) -> None:
    """Refuse to rank within rows of one element, such as [rows, 1]: the result is constant."""
    if _has_sequences(x) and x.ndim > 1 and all(identical(size, 1) for size in x.shape[1:]):
        raise ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, so each row's one number "
            "is compared only with itself.",
            fix=f"use {within} within each sequence.",
        )
