"""Gather, scatter-add, sorting, and the range check of ids."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_cupy.kernels.elementwise import for_any_type, widened
from lodflow_cupy.kernels.layout import transpose
from lodflow_cupy.kernels.table import primitive
from lodflow_cupy.launcher import ALL_TYPES, INT64, NUMBERS, CudaKernel, blocks_for
from lodflow_cupy.memory import Array, current, empty, zeros

_TAKE = CudaKernel("indexing", "take", ALL_TYPES)
_CHECK, _FIRST = (
    CudaKernel("indexing", name, [INT64]) for name in ("check_range", "first_occurrence")
)
_ORDER, _MERGE, _ADD_ROWS = (
    CudaKernel("indexing", name, NUMBERS) for name in ("order_runs", "merge_runs", "add_rows")
)
# Sorting by counting is quadratic in a run's length. Long runs save merge launches, which pays
# while the GPU has idle threads.
_FEW_KEYS, _LONG_RUN, _SHORT_RUN = 1 << 15, 512, 64


@primitive("check_range", deferred=True)
def check_range(
    ids: Array, low: int, limit: int, lod: LoD | None, *, report: Any, site: Any = None
) -> None:
    device = current.device

    def raise_if_outside() -> None:
        values = device.to_host(ids)
        outside = (values < low) | (values >= limit)
        if outside.any():
            place = int(np.argmax(outside))
            error = report.error(place, int(values.flat[place]), values.shape, limit, lod)
            if site is not None:
                error.built_at(site)
            raise error from None

    if ids.size:
        flag = device.defer(raise_if_outside)
        _CHECK(INT64, blocks_for(ids.size), flag, ids, ids.size, low, limit)


@primitive("take")
def take(x: Array, ids: Array) -> Array:
    height, *row = x.shape
    return _TAKE.fill(x.dtype, (*ids.shape, *row), x, ids, height, math.prod(row))


def _order(x: Array) -> Array:
    """The stable order of each vector of `x` [..., n]."""
    count, width = x.size, x.shape[-1]
    run = _LONG_RUN if count <= _FEW_KEYS else _SHORT_RUN
    order = _ORDER.over(x.dtype, empty(x.shape, INT64), count, x, width, run)
    while run < width:
        order = _MERGE.over(x.dtype, empty(x.shape, INT64), count, order, x, width, run)
        run *= 2
    return order


@primitive("argsort")
def argsort(x: Array, *, axis: int) -> Array:
    swapped = list(range(x.ndim))
    swapped[axis], swapped[-1] = swapped[-1], swapped[axis]
    return transpose(_order(transpose(widened(x), axes=swapped)), axes=swapped)


@primitive("first_occurrence")
def first_occurrence(ids: Array, height: int) -> Array:
    return _FIRST.fill(INT64, ids.shape, ids, _order(ids))


def add_rows(table: Array, ids: Array, rows: Array, rate: Array | None = None) -> Array:
    """Add `rows` to `table` at `ids`, in place. Given a `rate`, subtract `rate * rows`."""
    height, *row = table.shape
    arguments = (rows, ids, _order(ids), ids.size, height, math.prod(row), rate)
    return _ADD_ROWS.over(table.dtype, table, rows.size, *arguments)


@primitive("scatter_add")
@for_any_type()
def scatter_add(rows: Array, ids: Array, height: int) -> Array:
    return add_rows(zeros((height, *rows.shape[1:]), rows.dtype), ids, rows)
