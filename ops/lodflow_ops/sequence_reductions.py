"""Reductions within sequences: pooling and softmax."""

from __future__ import annotations

from typing import Any

from lodflow_core import dtypes
from lodflow_core.autodiff import fused_compound
from lodflow_core.base import one_of
from lodflow_core.dispatch import replayed
from lodflow_core.host import index_maps
from lodflow_core.ir import AnyLoD
from lodflow_core.primitives import (
    cast,
    column,
    exp,
    isfinite,
    lengths_of,
    maximum,
    operands,
    require_float,
    segment_max,
    segment_sum,
    sequence_input,
    spread,
    sqrt,
    stop_gradient,
    stretchable,
    take_rows,
    where,
    wide_decomposition,
    widened,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import keep, view

POOL_MODES = ("sum", "mean", "sqrt", "max", "min", "first", "last")


@fused_compound("segment_softmax")
def _segment_softmax(x: Tensor, lod: AnyLoD) -> Tensor:
    return x.clone(keep)


@wide_decomposition(_segment_softmax)
def _normalise_segments(x: Tensor, lod: AnyLoD) -> Tensor:
    top = segment_max(stop_gradient(x), lod)
    weights = exp(x - spread(where(isfinite(top), top, 0), lod, x.shape[0]))
    return weights / spread(segment_sum(weights, lod), lod, x.shape[0])


def _integer_extreme(x: Tensor, mode: str, lod: AnyLoD) -> Tensor:
    def keeping_order(values: Tensor) -> Tensor:
        """uint64 sorts as int64 does once its top bit is flipped."""
        return values + -(2**63) if x.dtype == "uint64" else values

    wide = keeping_order(cast(x, dtypes.INT64))
    extreme = segment_max(wide, lod) if mode == "max" else -1 - segment_max(-1 - wide, lod)
    return cast(where(column(lengths_of(lod), x.ndim) > 0, keeping_order(extreme), 0), x.dtype)


def _pool(x: Tensor, mode: str, lod: AnyLoD) -> Tensor:
    if mode in ("first", "last"):
        return take_rows(x, index_maps.end_rows(lod, mode == "last"), None, lod.count())
    if mode in ("max", "min"):
        if not dtypes.is_float(x.dtype):
            return _integer_extreme(x, mode, lod)
        return segment_max(x, lod) if mode == "max" else 0 - segment_max(-x, lod)
    if mode == "sum":
        return segment_sum(x if dtypes.is_float(x.dtype) else cast(x, dtypes.INT64), lod)
    (x,) = operands("sequence_pool", x, floating=True)
    totals = segment_sum(widened(x), lod)
    counts = column(cast(maximum(lengths_of(lod), 1), totals.dtype), x.ndim)
    return cast(totals / (counts if mode == "mean" else sqrt(counts)), x.dtype)


@replayed
def sequence_pool(x: Any, mode: str, *, level: int = -1, empty_value: Any = 0) -> Tensor:
    """Reduce the rows of each sequence of `level` to one: [rows, ...] to [sequences, ...].

    `mode` is "sum", "mean", "sqrt" (the sum over the root of the length), "max", "min", "first"
    or "last". The result keeps the LoD levels outside `level`. A sequence without rows gives
    `empty_value`. The gradient of a maximum goes to the first row that holds it.
    """
    x, level = sequence_input("sequence_pool", x, level)
    lod = index_maps.segments(x.lod, level)
    pooled = _pool(x, one_of("sequence_pool", "mode", mode, POOL_MODES), lod)
    if not (isinstance(empty_value, int | float) and empty_value == 0):
        fill = stretchable("sequence_pool", "empty_value", empty_value, pooled)
        pooled = where(column(lengths_of(lod), x.ndim) > 0, pooled, fill)
    return view(pooled, pooled.shape, index_maps.levels(x.lod, 0, level))


@replayed
def sequence_softmax(x: Any, *, level: int = -1) -> Tensor:
    """Softmax over the rows of each sequence of `level`, for each column of `x` [rows, ...]."""
    x, level = sequence_input("sequence_softmax", x, level)
    return _segment_softmax(require_float("sequence_softmax", x), index_maps.segments(x.lod, level))
