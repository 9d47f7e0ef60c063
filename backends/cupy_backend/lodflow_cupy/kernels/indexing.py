"""Gather, scatter-add, sorting, and the range check of ids."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_cupy.checks import RangeCheck
from lodflow_cupy.kernels.elementwise import for_any_type, widened
from lodflow_cupy.kernels.layout import transpose
from lodflow_cupy.kernels.table import FUSED, primitive
from lodflow_cupy.launcher import ALL_TYPES, INT64, NUMBERS, CudaKernel, Table, tablefuls
from lodflow_cupy.memory import Array, address, current, empty, zeros

_TAKE, _PUT_ROWS = (CudaKernel("indexing", name, ALL_TYPES) for name in ("take", "put_rows"))
_FIRST = CudaKernel("indexing", "first_occurrence", [INT64])
_ORDER, _MERGE, _ADD_ROWS = (
    CudaKernel("indexing", name, NUMBERS) for name in ("order_runs", "merge_runs", "add_rows")
)
# Sorting by counting is quadratic in a run's length. Long runs save merge launches, which pays
# while the GPU has idle threads.
_FEW_KEYS, _LONG_RUN, _SHORT_RUN = 1 << 15, 1024, 64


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
        device.thread.checks.append(RangeCheck(ids, low, limit, raise_if_outside))


@primitive("take")
def take(x: Array, ids: Array) -> Array:
    height, *row = x.shape
    return _TAKE.fill(x.dtype, (*ids.shape, *row), x, ids, height, math.prod(row))


@FUSED.add("put_rows", in_place=True)
def put_rows(table: Array, ids: Array, *parts: Array) -> Array:
    places = ids.reshape(ids.size)
    for run in tablefuls(parts, 1):
        arguments = *table.shape, places, len(parts), Table.of([*map(address, run)]), len(run)
        _PUT_ROWS.over(table.dtype, table, len(run) * run[0].size, *arguments)
        places = places[len(run) :]
    return table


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
