"""The segment sum and maximum, on which pooling and softmax within sequences are built."""

from __future__ import annotations

from typing import Any

from lodflow_core.host import index_maps
from lodflow_core.host.sizes import require_level
from lodflow_core.ir.registry import compound, primitive
from lodflow_core.ir.values import AnyLoD
from lodflow_core.primitives.creation import iota
from lodflow_core.primitives.elementwise import where
from lodflow_core.primitives.inputs import as_tensor, index_tensor, subject
from lodflow_core.primitives.rows import take_rows
from lodflow_core.primitives.shapes import reshaped
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_core.tracing.builder import keep

# The ops here take x [rows, ...] and a one-level LoD of those rows.


@primitive("segment_sum")
def segment_sum(x: Tensor, lod: AnyLoD) -> Tensor:
    """The sum of each sequence's rows: [rows, ...] to [sequences, ...]. An empty one gives 0."""
    return Tensor.spec(x.dtype, (lod.count(), *x.shape[1:]))


@primitive("segment_max")
def segment_max(x: Tensor, lod: AnyLoD) -> Tensor:
    """Each sequence's maximum: [rows, ...] to [sequences, ...]. NaN wins; an empty one gives 0."""
    return Tensor.spec(x.dtype, (lod.count(), *x.shape[1:]))


def spread(per_sequence: Tensor, lod: AnyLoD, rows: Any) -> Tensor:
    """Repeat each sequence's row for all of its rows: [sequences, ...] to [rows, ...]."""
    return take_rows(per_sequence, index_maps.lod_row_ids(lod), None, rows)


def column(x: Tensor, rank: int) -> Tensor:
    """`x` [n] with axes of size 1 after it, up to `rank`."""
    return reshaped(x, (*x.shape, *(1,) * (rank - 1)))


@compound("segment_max_backward")
def _segment_max_backward(g: Tensor, x: Tensor, y: Tensor, lod: AnyLoD) -> Tensor:
    """Send `g` to the first row of each sequence that holds the maximum `y`."""
    return x.clone(keep)


@_segment_max_backward.decomposition
def _route_to_first(g: Tensor, x: Tensor, y: Tensor, lod: AnyLoD) -> Tensor:
    rows = x.shape[0]
    earliness = column(rows - iota(rows), x.ndim)
    first = segment_max(where((x == spread(y, lod, rows)) | (x != x), earliness, 0), lod)
    return where(earliness == spread(first, lod, rows), spread(g, lod, rows), 0)


segment_sum.gradient(lambda g, y, x, lod: lambda: spread(g, lod, x.shape[0]))
segment_max.gradient(lambda g, y, x, lod: lambda: _segment_max_backward(g, x, y, lod))


def sequence_input(
    op_name: str, x: TensorLike, level: int, role: str = "the input"
) -> tuple[Tensor, int]:
    """`x` as a tensor whose LoD has `level`, and that level."""
    x = as_tensor(op_name, x)
    return x, require_level(op_name, subject(x, role), x.lod, level)


def lengths_of(lod: AnyLoD, level: int = -1) -> Tensor:
    """Each sequence's length at `level`, as an int64 tensor [sequences]."""
    return index_tensor(index_maps.lod_lengths(lod, level), lod.count(level))
