"""Refusing calls that are right for a padded batch, and mean something else for packed rows."""

from __future__ import annotations

from typing import Any

from lodflow_core.errors import ArgumentError, ShapeError
from lodflow_core.host import require
from lodflow_core.ops.inputs import subject
from lodflow_core.tensor import Tensor
from lodflow_core.values import identical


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


def require_logits(what: str, x: Tensor, activation: str) -> None:
    """Refuse what is known to come straight from the `activation` that the op applies itself."""
    while x.node is not None and x.node.definition.name in ("view", "reshape", "cast"):
        x = x.node.inputs[0]
    if x.node is not None and x.node.definition.name == activation:
        raise ArgumentError(
            f"{what}: the logits are probabilities, so the {activation} would be applied twice.",
            f"The first {activation} is at {x.node.site}" if x.node.site else "",
            fix=f"pass the scores from before the {activation}.",
        )
