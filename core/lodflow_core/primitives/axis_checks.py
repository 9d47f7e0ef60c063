"""Refusing calls that are right for a padded batch, and mean something else for packed rows."""

from __future__ import annotations

from typing import Any

from lodflow_core.errors import ArgumentError, ShapeError
from lodflow_core.host.sizes import require
from lodflow_core.ir.values import identical
from lodflow_core.primitives.inputs import subject
from lodflow_core.tensor import Tensor


def _has_sequences(x: Tensor) -> bool:
    """A LoD whose depth changes while the program runs may turn out to be none."""
    return x.lod is not None and x.lod.depth is not None


def require_within_sequences(what: str, x: Tensor, axis: int, within: str) -> None:
    """Refuse to go along the rows of several sequences. `within` is the call that does not."""
    if axis == 0 and _has_sequences(x):
        require(
            x.lod.count() <= 1,
            lambda: ArgumentError(
                f"{what}: axis 0 of {subject(x)} runs across all its sequences.",
                fix=f"use {within} within each sequence, or x.values to mix them.",
            ),
        )


def require_last_is_not_rows(what: str, x: Tensor, axis: Any, within: str) -> None:
    """With padding, the last axis of one number a row is a sequence. Here it is the whole batch."""
    if x.ndim == 1 and axis == -1:
        require_within_sequences(what, x, 0, within)


def require_rivals(what: str, x: Tensor, within: str) -> None:
    """Refuse to compare the numbers of each row if there is only one: the result is a constant."""
    if _has_sequences(x) and x.ndim > 1 and all(identical(size, 1) for size in x.shape[1:]):
        raise ShapeError(
            f"{what}: {subject(x)} has the shape {x.shape}, so each row's one number is compared "
            "only with itself.",
            fix=f"use {within} within each sequence.",
        )
