"""PyTorch's ways to hold a batch of sequences, and packing each into rows with a LoD.

`Batch` only sorts out tensors, so `torch.compile` can trace it. `Packing` reads their values.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from lodflow.torch._checks import INTEGERS, checked
from lodflow_core.errors import ArgumentError, LoDError, ShapeError
from lodflow_core.host import spans
from lodflow_core.lod import LoD

Index: TypeAlias = torch.Tensor | None


class Batch(NamedTuple):
    """Sequences as a dense tensor, and up to two tensors that say where in it they lie.

    | `layout` | `values` | `indices` |
    |---|---|---|
    | offsets | [rows, ...] | offsets |
    | jagged | [rows, ...] | offsets, and lengths if there are gaps |
    | packed | [rows, ...], time-major | batch sizes, and unsorted indices if any |
    | batch_first | [sequences, steps, ...] | a mask if any |
    | time_first | [steps, sequences, ...] | a mask if any |
    """

    layout: str
    values: torch.Tensor
    indices: tuple[Index, Index]
    given: Any

    @property
    def axes(self) -> int:
        """How many leading axes of `values` number the rows."""
        return 2 if self.layout in ("batch_first", "time_first") else 1

    def like(self, values: torch.Tensor) -> Any:
        """Other `values` for the same sequences, in the form in which those were given."""
        if self.layout == "packed":
            return PackedSequence(values, *self.given[1:])
        if self.layout == "jagged":
            # Without the longest length, to_padded_tensor would pad to the number of rows.
            least, most = self.given._maybe_min_seqlen, self.given._maybe_max_seqlen
            jagged = torch.nested.nested_tensor_from_jagged
            return jagged(values, *self.indices, min_seqlen=least, max_seqlen=most)
        return values


def count_of(layout: str, values: torch.Tensor, indices: tuple[Index, ...]) -> Any:
    """The number of sequences. That of a PackedSequence may be known only from its values."""
    first, second = indices
    if first is None or layout in ("batch_first", "time_first"):
        return values.shape[layout == "time_first"]
    if layout == "packed":
        return first[0].item() if second is None else second.shape[0]
    return first.shape[0] - 1


def is_ragged(x: Any) -> bool:
    """Whether `x` carries its own sequences: a PackedSequence or a jagged tensor."""
    return isinstance(x, PackedSequence) or (
        isinstance(x, torch.Tensor) and x.layout == torch.jagged
    )


def as_batch(
    caller: str, role: str, x: Any, offsets: Any = None, mask: Any = None, batch_first: bool = True
) -> Batch:
    """Sort out which layout `x` has. The caller checks the type and the rank of its values."""
    if is_ragged(x) + (offsets is not None) + (mask is not None) > 1:
        raise ArgumentError(
            f"{caller}: the sequences of {role} are given twice.",
            fix="pass only one of a jagged tensor, a PackedSequence, offsets and a mask.",
        )
    if isinstance(x, PackedSequence):
        return Batch("packed", x.data, (x.batch_sizes, x.unsorted_indices), x)
    if is_ragged(x):
        if x._ragged_idx != 1:
            raise ShapeError(
                f"{caller}: the ragged axis of {role} is not axis 1.",
                fix="transpose it to [sequences, ragged, ...] first.",
            )
        return Batch("jagged", x.values(), (x.offsets(), x.lengths()), x)
    if offsets is not None:
        if isinstance(offsets, (list, tuple, np.ndarray)):
            offsets = torch.tensor(offsets)
        if checked(caller, "the tensor of offsets", offsets, INTEGERS).dim() != 1:
            raise ShapeError(
                f"{caller}: the offsets have the shape {tuple(offsets.shape)}.",
                fix="give [sequences + 1]: where each sequence starts, then the number of rows.",
            )
        return Batch("offsets", x, (offsets, None), x)
    if mask is not None:
        checked(caller, "the mask", mask, (torch.bool, *INTEGERS))
        if isinstance(x, torch.Tensor) and not x.is_nested and mask.shape != x.shape[:2]:
            raise ShapeError(
                f"{caller}: the mask is {tuple(mask.shape)}, but {role} is {tuple(x.shape)}.",
                fix="give the mask the first two axes, with True at each real item.",
            )
    return Batch("batch_first" if batch_first else "time_first", x, (mask, None), x)


def require_row_axes(caller: str, role: str, batch: Batch, *row_axes: str) -> None:
    """Require each row of `batch` to have one axis for each of the given names."""
    if batch.values.dim() != batch.axes + len(row_axes):
        padded = {"batch_first": ["batch", "steps"], "time_first": ["steps", "batch"]}
        wanted = ", ".join([*padded.get(batch.layout, ["rows"]), *row_axes])
        raise ShapeError(
            f"{caller}: {role} is {tuple(batch.values.shape)}, but [{wanted}] is needed.",
            fix="pass packed rows with their offsets, or a padded batch without.",
        )


class Packing(NamedTuple):
    """Where the rows of a LoD lie in an array whose leading axes have the sizes `outer`."""

    lod: LoD
    outer: tuple[int, ...]
    places: tuple[np.ndarray, ...] | None = None  # None if they fill it in order

    def pack(self, array: np.ndarray) -> np.ndarray:
        """[*outer, ...] to [rows, ...]."""
        if self.places is None:
            return array.reshape(self.lod.rows, *array.shape[len(self.outer) :])
        return array[self.places]

    def unpack(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Write `rows` [rows, ...] into `out` [*outer, ...], and zeros where there is no row."""
        if self.places is None:
            out[...] = rows.reshape(out.shape)
            return
        if out.size != rows.size:
            out.fill(0)
        out[self.places] = rows


def _padded(shape: tuple[int, ...], mask: np.ndarray | None, time_first: bool) -> Packing:
    order = slice(None, None, -1 if time_first else 1)
    count, steps = shape[order]
    if mask is None and not time_first:
        return Packing(LoD(np.arange(count + 1) * steps), shape)
    real = np.ones((count, steps), bool) if mask is None else mask.T if time_first else mask
    return Packing(LoD.from_lengths(np.count_nonzero(real, axis=1)), shape, real.nonzero()[order])


def _time_major(caller: str, rows: int, sizes: np.ndarray, unsorted: np.ndarray | None) -> Packing:
    ranks = np.arange(sizes[0] if len(sizes) else 0)
    is_order = unsorted is None or np.array_equal(np.sort(unsorted), ranks)
    if sizes.sum() != rows or (np.diff(sizes, append=0) > 0).any() or not is_order:
        raise LoDError(
            f"{caller}: the batch sizes and indices of the PackedSequence do not fit its rows.",
            fix="make it with pack_sequence or pack_padded_sequence.",
        )
    ranks = ranks if unsorted is None else unsorted
    lod = LoD.from_lengths(np.searchsorted(-sizes, -ranks))
    starts = np.cumsum(sizes) - sizes
    return Packing(lod, (rows,), (starts[lod.positions()] + ranks[lod.row_ids()],))


def _jagged(caller: str, rows: int, offsets: np.ndarray, lengths: np.ndarray | None) -> Packing:
    lod = LoD.from_lengths(np.diff(offsets) if lengths is None else lengths)
    if lod.rows == rows and np.array_equal(lod.offsets[0], offsets):
        return Packing(lod, (rows,))
    places = spans(offsets[: lod.count()].astype(np.int64), lod.lengths())[1]
    if len(places) and (places.min() < 0 or places.max() >= rows or np.bincount(places).max() > 1):
        raise LoDError(
            f"{caller}: the jagged tensor's sequences overlap, or reach outside its {rows} rows.",
            fix="give each sequence rows of its own within the values.",
        )
    return Packing(lod, (rows,), (places,))


def packing_of(caller: str, layout: str, values: torch.Tensor, indices: Any) -> Packing:
    """The packing of the parts of a `Batch`."""
    first, second = (None if each is None else each.numpy() for each in indices)
    if first is None or layout in ("batch_first", "time_first"):
        return _padded(tuple(values.shape[:2]), first, layout == "time_first")
    rows = values.shape[0]
    if layout != "offsets":
        return (_time_major if layout == "packed" else _jagged)(caller, rows, first, second)
    lod = LoD(first)
    if lod.rows != rows:
        raise LoDError(
            f"{caller}: the offsets end at {lod.rows}, but there are {rows} rows.",
            fix="end the offsets with the number of rows.",
        )
    return Packing(lod, (rows,))
