"""Reductions within sequences: pooling and softmax."""

from __future__ import annotations

from typing import Any

from lodflow_core import dtypes, structure
from lodflow_core.autodiff import fused_compound
from lodflow_core.errors import LoDError, api, plural
from lodflow_core.host import check_op, made_at, merge_lods, require_level
from lodflow_core.lod import LoD
from lodflow_core.ops.creation import iota
from lodflow_core.ops.elementwise import cast, exp, isfinite, maximum, sqrt, where
from lodflow_core.ops.indexing import take_rows
from lodflow_core.ops.inputs import (
    as_tensor,
    index_tensor,
    one_of,
    operands,
    require_float,
    require_integer,
    require_shape,
    stop_gradient,
    subject,
)
from lodflow_core.ops.precision import wide_decomposition, widened
from lodflow_core.ops.shapes import reshaped, stretchable
from lodflow_core.registry import compound, primitive
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import keep, view

POOL_MODES = ("sum", "mean", "sqrt", "max", "min", "first", "last")

# The ops here take x [rows, ...] and a one-level LoD of those rows.


@primitive("segment_sum")
def segment_sum(x: Tensor, lod: Any) -> Tensor:
    return Tensor.spec(x.dtype, (lod.count(), *x.shape[1:]))


@primitive("segment_max")
def segment_max(x: Tensor, lod: Any) -> Tensor:
    """NaN wins, and an empty sequence gives 0."""
    return Tensor.spec(x.dtype, (lod.count(), *x.shape[1:]))


def spread(per_sequence: Tensor, lod: Any, rows: Any) -> Tensor:
    """Each sequence's row, repeated for every one of its `rows`."""
    return take_rows(per_sequence, structure.lod_row_ids(lod), None, rows)


def column(x: Tensor, rank: int) -> Tensor:
    """`x` [n] with axes of size 1 after it, up to `rank`."""
    return reshaped(x, (*x.shape, *(1,) * (rank - 1)))


@compound("segment_max_backward")
def _segment_max_backward(g: Tensor, x: Tensor, y: Tensor, lod: Any) -> Tensor:
    """Send `g` to the first row of each sequence that holds the maximum `y`."""
    return x.clone(keep)


@_segment_max_backward.decomposition
def _route_to_first(g: Tensor, x: Tensor, y: Tensor, lod: Any) -> Tensor:
    rows = x.shape[0]
    earliness = column(rows - iota(rows), x.ndim)
    first = segment_max(where((x == spread(y, lod, rows)) | (x != x), earliness, 0), lod)
    return where(earliness == spread(first, lod, rows), spread(g, lod, rows), 0)


segment_sum.gradient(lambda g, y, x, lod: lambda: spread(g, lod, x.shape[0]))
segment_max.gradient(lambda g, y, x, lod: lambda: _segment_max_backward(g, x, y, lod))


@fused_compound("segment_softmax")
def _segment_softmax(x: Tensor, lod: Any) -> Tensor:
    return x.clone(keep)


@wide_decomposition(_segment_softmax)
def _normalise_segments(x: Tensor, lod: Any) -> Tensor:
    top = segment_max(stop_gradient(x), lod)
    weights = exp(x - spread(where(isfinite(top), top, 0), lod, x.shape[0]))
    return weights / spread(segment_sum(weights, lod), lod, x.shape[0])


def sequence_input(what: str, x: Any, level: int, role: str = "the input") -> tuple[Tensor, int]:
    """`x` as a tensor whose LoD has `level`, and that level."""
    x = as_tensor(what, x)
    return x, require_level(what, subject(x, role), x.lod, level)


def id_sequences(what: str, role: str, ids: Any) -> Tensor:
    """Integers [rows] or [rows, 1] with a LoD, as [rows]."""
    ids, _ = sequence_input(what, require_integer(what, ids, role), -1, role)
    if ids.ndim == 1:
        return ids
    require_shape(what, role, ids, (ids.shape[0], 1), "give one id in each row.")
    flat = reshaped(ids, ids.shape[:1], ids.lod)
    flat.name = ids.name
    return flat


@check_op("check_paired")
def _check_paired(what: str, names: tuple[str, ...], first: LoD, second: LoD) -> None:
    if first.count() != second.count():
        raise LoDError(
            f"{what}: the {names[0]} have {plural(first.count(), 'sequence')}, but the {names[1]} "
            f"have {second.count()}.",
            *made_at(first=first, second=second),
            fix="give both one sequence for each example, an empty one if need be.",
        )


def paired_sequences(what: str, **pair: Tensor) -> tuple[Any, Any, Any]:
    """The innermost levels of two tensors whose sequences pair up, and the levels outside."""
    first, second = (x.lod for x in pair.values())
    _check_paired(what, tuple(pair), first, second)
    outer = merge_lods(what, structure.levels(first, 0, -1), structure.levels(second, 0, -1))
    return structure.segments(first), structure.segments(second), outer


def lengths_of(lod: Any, level: int = -1) -> Tensor:
    return index_tensor(structure.lod_lengths(lod, level), lod.count(level))


def _integer_extreme(x: Tensor, mode: str, lod: Any) -> Tensor:
    def keeping_order(values: Tensor) -> Tensor:
        """uint64 sorts as int64 does once its top bit is flipped."""
        return values + -(2**63) if x.dtype == "uint64" else values

    wide = keeping_order(cast(x, dtypes.INT64))
    extreme = segment_max(wide, lod) if mode == "max" else -1 - segment_max(-1 - wide, lod)
    return cast(where(column(lengths_of(lod), x.ndim) > 0, keeping_order(extreme), 0), x.dtype)


def _pool(x: Tensor, mode: str, lod: Any) -> Tensor:
    if mode in ("first", "last"):
        return take_rows(x, structure.end_rows(lod, mode == "last"), None, lod.count())
    if mode in ("max", "min"):
        if x.dtype.kind != "f":
            return _integer_extreme(x, mode, lod)
        return segment_max(x, lod) if mode == "max" else 0 - segment_max(-x, lod)
    if mode == "sum":
        return segment_sum(x if x.dtype.kind == "f" else cast(x, dtypes.INT64), lod)
    (x,) = operands("sequence_pool", x, floating=True)
    totals = segment_sum(widened(x), lod)
    counts = column(cast(maximum(lengths_of(lod), 1), totals.dtype), x.ndim)
    return cast(totals / (counts if mode == "mean" else sqrt(counts)), x.dtype)


@api
def sequence_pool(x: Any, mode: str, *, level: int = -1, empty_value: Any = 0) -> Tensor:
    """Reduce the rows of each sequence of `level` to one: [rows, ...] to [sequences, ...].

    `mode` is "sum", "mean", "sqrt" (the sum over the root of the length), "max", "min", "first"
    or "last". The result keeps the LoD levels outside `level`. A sequence without rows gives
    `empty_value`. The gradient of a maximum goes to the first row that holds it.
    """
    x, level = sequence_input("sequence_pool", x, level)
    lod = structure.segments(x.lod, level)
    pooled = _pool(x, one_of("sequence_pool", "mode", mode, POOL_MODES), lod)
    if not (isinstance(empty_value, int | float) and empty_value == 0):
        fill = stretchable("sequence_pool", "empty_value", empty_value, pooled)
        pooled = where(column(lengths_of(lod), x.ndim) > 0, pooled, fill)
    return view(pooled, pooled.shape, structure.levels(x.lod, 0, level))


@api
def sequence_softmax(x: Any, *, level: int = -1) -> Tensor:
    """Softmax over the rows of each sequence of `level`, for each column of `x` [rows, ...]."""
    x, level = sequence_input("sequence_softmax", x, level)
    return _segment_softmax(require_float("sequence_softmax", x), structure.segments(x.lod, level))
