"""What the ops on sequences share: demanding a LoD, and packing a padded batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core.errors import IndexRangeError, LoDError, ShapeError, Site, plural
from lodflow_core.host import check_op, host_op, index_maps, require
from lodflow_core.ir import Dim, SymbolicLoD
from lodflow_core.lod import Index, LoD, offsets_of
from lodflow_core.primitives import (
    index_tensor,
    require_integer,
    reshaped,
    subject,
    take,
    take_rows,
    to_host,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.patches import equal_sequences


class ResetSite(Site):
    """The line of the `lod_reset` that made a LoD. LoDs that are derived from it keep this."""

    __slots__ = ()
    _HOW = "by lod_reset"

    def __str__(self) -> str:
        return super().__str__().replace(self.place, f"{self.place}, {self._HOW}", 1)


class OneLevelResetSite(ResetSite):
    """The same for a LoD of one level, which is the usual mistake at a beam search's start."""

    __slots__ = ()
    _HOW = "with one level, by lod_reset"


def origin_of(lod: LoD, owner: str) -> str:
    """A line for an error, which leads back to where `lod` came from."""
    return f"The LoD of {owner}, {lod!r}, goes back to {lod.site}" if lod.site else ""


@check_op("check_has_lod")
def _check_has_lod(op_name: str, owner: str, lod: LoD | None) -> None:
    if lod is None:
        raise LoDError(
            f"{op_name}: {owner} has no LoD, so it is not divided into sequences.",
            fix="feed the sequences as fluid.create_lod_tensor(rows, [lengths], place) or as a "
            "list of lists; if a layer dropped the LoD, put it back with layers.lod_reset.",
        )


def lod_of(op_name: str, x: Tensor, role: str = "the input") -> Any:
    """The LoD of `x`, which must have one."""
    if x.lod is None or x.lod.depth is None:
        _check_has_lod(op_name, subject(x, role), x.lod)
    return x.lod


def named_like(x: Tensor, source: Tensor) -> Tensor:
    """Give `x`, a view of `source`, the name that errors use for `source`."""
    if x is not source:
        x.name = source.name
    return x


def innermost(op_name: str, x: Tensor, role: str = "the input") -> Tensor:
    """`x` under the last level of its LoD alone."""
    return view(x, x.shape, index_maps.segments(lod_of(op_name, x, role)))


def one_per_row(op_name: str, role: str, x: Tensor) -> Tensor:
    """`x` [rows], [rows, 1] or [rows, 1, 1], as [rows] with its LoD."""
    fits: Any = x.ndim > 0
    for size in x.shape[1:]:
        fits = fits & (size == 1)
    require(
        fits,
        lambda: ShapeError(
            f"{op_name}: {subject(x, role)} has the shape {x.shape}, but one value a "
            "row is needed.",
            fix="give it the shape [rows, 1].",
        ),
    )
    return named_like(reshaped(x, x.shape[:1], x.lod), x)


def as_column(x: Tensor) -> Tensor:
    """`x` [rows] as [rows, 1], with its LoD."""
    return reshaped(x, (x.shape[0], 1), x.lod)


@host_op("lod_within", lambda *inputs: SymbolicLoD(1))
def _lod_within(op_name: str, owner: str, lengths: Index, count: int, steps: int) -> LoD:
    lengths = np.asarray(lengths).reshape(-1)
    if len(lengths) != count:
        raise ShapeError(
            f"{op_name}: {owner} holds {plural(len(lengths), 'length')}, but the padded batch has "
            f"{plural(count, 'sequence')}.",
            fix="give one length for each sequence.",
        )
    wrong = (lengths < 0) | (lengths > steps)
    if wrong.any():
        at = int(np.argmax(wrong))
        raise IndexRangeError(
            f"{op_name}: {owner} gives sequence {at} the length {lengths[at]}, but the padded "
            f"batch has {plural(steps, 'step')}.",
            fix=f"give lengths from 0 to {steps}, not offsets.",
        )
    return LoD._trusted([offsets_of(lengths)], None)


def packed(op_name: str, x: Tensor, lengths: Tensor, role: str = "the input") -> Tensor:
    """The first `lengths` steps of each sequence of `x` [sequences, steps, ...]: [rows, ...]."""
    if x.ndim < 2:
        raise ShapeError(
            f"{op_name}: {subject(x, role)} has the shape {x.shape}, but with lengths it must be a "
            "padded batch.",
            fix="give it the shape [sequences, steps, ...].",
        )
    count, steps = x.shape[:2]
    given = to_host(require_integer(op_name, lengths, "the lengths"))
    lod = _lod_within(op_name, subject(lengths, "the array of lengths"), given, count, steps)
    flat = reshaped(x, (count * steps, *x.shape[2:]))
    return named_like(take_rows(flat, index_maps.padded_places(lod, steps), lod), x)


def padded_places(lod: Any, steps: Dim) -> Tensor:
    """[sequences, steps]: the row at each place of a padded batch, or -1."""
    return index_tensor(index_maps.padded_rows(lod, steps), lod.count(), steps)


def padded(x: Tensor, steps: Dim) -> Tensor:
    """The reverse of `packed`, with zeros."""
    return take(x, padded_places(x.lod, steps))


def all_steps(x: Tensor) -> Tensor:
    """`x` [sequences, steps, ...] as packed sequences of equal length."""
    count, steps = x.shape[:2]
    return reshaped(x, (count * steps, *x.shape[2:]), equal_sequences(count, steps))
