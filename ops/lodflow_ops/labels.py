"""Checks of label sequences, for the ops that compare two batches."""

from __future__ import annotations

from typing import Any

from lodflow_core.errors import ArgumentError, LoDError, plural
from lodflow_core.host import check_op, index_maps, made_at, merge_lods
from lodflow_core.lod import LoD
from lodflow_core.primitives import require_integer, require_shape, reshaped, sequence_input
from lodflow_core.tensor import Tensor


def id_sequences(op_name: str, role: str, ids: Any) -> Tensor:
    """Integers [rows] or [rows, 1] with a LoD, as [rows]."""
    ids, _ = sequence_input(op_name, require_integer(op_name, ids, role), -1, role)
    if ids.ndim == 1:
        return ids
    require_shape(op_name, role, ids, (ids.shape[0], 1), "give one id in each row.")
    flat = reshaped(ids, ids.shape[:1], ids.lod)
    flat.name = ids.name
    return flat


@check_op("check_paired")
def _check_paired(op_name: str, names: tuple[str, ...], first: LoD, second: LoD) -> None:
    if first.count() != second.count():
        raise LoDError(
            f"{op_name}: the {names[0]} have {plural(first.count(), 'sequence')}, but the "
            f"{names[1]} have {second.count()}.",
            *made_at(first=first, second=second),
            fix="give both one sequence for each example, an empty one if need be.",
        )


def paired_sequences(op_name: str, **pair: Tensor) -> tuple[Any, Any, Any]:
    """Check that two tensors have equally many innermost sequences.

    Returns the innermost LoD level of each, and their common outer levels.
    """
    first, second = (x.lod for x in pair.values())
    _check_paired(op_name, tuple(pair), first, second)
    outer = merge_lods(op_name, index_maps.levels(first, 0, -1), index_maps.levels(second, 0, -1))
    return index_maps.segments(first), index_maps.segments(second), outer


def require_logits(op_name: str, x: Tensor, activation: str) -> None:
    """Refuse logits that come straight from `activation`, which the op applies itself."""
    while x.node is not None and x.node.definition.name in ("view", "reshape", "cast"):
        x = x.node.inputs[0]
    if x.node is not None and x.node.definition.name == activation:
        raise ArgumentError(
            f"{op_name}: the logits are probabilities, so the {activation} would be applied twice.",
            f"The first {activation} is at {x.node.site}" if x.node.site else "",
            fix=f"pass the scores from before the {activation}.",
        )
