"""Gather and scatter-add: an embedding and its gradient.

As in the plain kernel, `take` clips an id that is too large. The others leave it out.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_numpy import plain
from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import INT64, Array
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, Ints, lanes
from lodflow_numpy.tuned.jit.rows import clear
from lodflow_numpy.tuned.jit.vectors import load, prefetch, store
from lodflow_numpy.tuned.segments import take_and_sum
from lodflow_numpy.tuned.table import KERNELS, is_float

_ROW_WORK = 200  # the cost of a random access to a row
_PREFETCH_ROWS = 8  # the prefetch distance, since a table does not fit the caches
_MAX_REPEATS = 1024  # rows that may be added to one row without losing precision
_BUCKETS = 1024


@Loop
def _take(begin: int, end: int, x: Floats, height: int, width: int, ids: Ints, out: Floats) -> None:
    for place in range(begin, end):
        row = min(ids[place], height - 1)
        ahead = ids[min(place + _PREFETCH_ROWS, end - 1)]
        for at in range(0, width, lanes(x)):
            prefetch(x + (ahead * width + at))
            part = load(x + (max(row, 0) * width + at), width - at if row >= 0 else 0)
            store(out + (place * width + at), width - at, part)


@KERNELS.add("take", accepts=is_float)
def take(x: Array, ids: Array) -> Array:
    dtype, ids = x.dtype, arrays.dense(ids, INT64)
    out = arrays.empty(ids.shape + x.shape[1:], dtype)
    if not x.flags.c_contiguous and ids.size < len(x) // 8:  # not worth a copy of the whole table
        x = x[ids.ravel().clip(0, len(x) - 1)]
        ids = np.where(ids.ravel() < 0, -1, np.arange(ids.size, dtype=INT64))
    work = out.size * threads.STREAMED + ids.size * _ROW_WORK
    table = arrays.dense(x, dtype), len(x), math.prod(x.shape[1:])
    threads.run_range(_take[dtype], ids.size, work, *table, ids, out)
    return out


@Loop
def _scatter_add(
    begin: int, end: int, rows: Floats, count: int, width: int, ids: Ints, out: Floats
) -> None:
    """Each thread owns a span of the output, so rows are added in their order."""
    clear(out + begin * width, (end - begin) * width)
    for place in range(count):
        if begin <= ids[place] < end:
            source, target = rows + place * width, out + ids[place] * width
            for at in range(0, width, lanes(out)):
                left = width - at
                store(target + at, left, load(target + at, left) + load(source + at, left))


@Loop
def _count_in_buckets(count: int, ids: Ints, out: Ints) -> None:
    for place in range(count):
        out[ids[place] & (_BUCKETS - 1)] += ids[place] >= 0


@Loop
def _group(count: int, firsts: Ints, starts: Ints, order: Ints) -> None:
    """A counting sort of the places by `firsts`, which leaves the negative ones out."""
    for place in range(count):
        if firsts[place] >= 0:
            order[starts[firsts[place]]] = place
            starts[firsts[place]] += 1


def has_frequent(ids: Array) -> bool:
    """Whether an id may occur too often for its rows to be added one by one."""
    if ids.size <= _MAX_REPEATS:
        return False
    counts = np.zeros(_BUCKETS, INT64)
    _count_in_buckets[INT64](ids.size, arrays.dense(ids, INT64), counts)
    return counts.max() > _MAX_REPEATS


def coalesced(ids: Array, rows: Array) -> tuple[Array, Array]:
    """A sparse gradient with its duplicate ids summed accurately, if any id is frequent."""
    if not has_frequent(ids):
        return ids, rows
    ids = arrays.dense(ids, INT64, rows.shape[:1])
    firsts = first_occurrence(ids, 0)
    counts = np.bincount(firsts + 1, minlength=ids.size + 1)[1:].astype(INT64, copy=False)
    ends, distinct = np.cumsum(counts), np.flatnonzero(counts)
    order = arrays.empty((int(ends[-1]),), INT64)
    _group[INT64](ids.size, firsts, ends - counts, order)
    return ids[distinct], take_and_sum(rows, order, LoD([np.append(0, ends[distinct])]))


@KERNELS.add("scatter_add", accepts=is_float)
def scatter_add(rows: Array, ids: Array, height: int) -> Array:
    ids, rows = coalesced(ids, rows)
    dtype, ids = rows.dtype, arrays.dense(ids, INT64, rows.shape[:1])
    out = arrays.empty((height, *rows.shape[1:]), dtype)
    work = (rows.size + out.size // 2) * threads.STREAMED
    source = arrays.dense(rows, dtype), len(rows), math.prod(rows.shape[1:])
    threads.run_range(_scatter_add[dtype], height, work, *source, ids, out)
    return out


@Loop
def _count_outside(count: int, ids: Ints, low: int, limit: int, out: Ints) -> None:
    outside = 0
    for place in range(count):
        outside += (ids[place] < low) | (ids[place] >= limit)
    out[0] = outside


@KERNELS.add("check_range", accepts=lambda ids, *rest, report: ids.dtype == INT64)
def check_range(ids: Array, low: int, limit: int, lod: LoD | None, *, report: Any) -> None:
    if abs(low) < 1 << 62 and abs(limit) < 1 << 62:
        outside = np.empty(1, INT64)
        _count_outside[INT64](ids.size, arrays.dense(ids, INT64), low, limit, outside)
        if not outside[0]:
            return
    plain.check_range(ids, low, limit, lod, report=report)


@Loop
def _find_firsts(count: int, ids: Ints, slots: Ints, bits: int, out: Ints) -> None:
    """`slots` is a hash table of places, so the time does not depend on how large the ids are."""
    last = (1 << bits) - 1
    for place in range(count):
        out[place] = -1
        if ids[place] >= 0:
            slot = (ids[place] * 0x61C8864680B583EB) >> (64 - bits) & last
            while slots[slot] >= 0 and ids[slots[slot]] != ids[place]:
                slot = (slot + 1) & last
            if slots[slot] < 0:
                slots[slot] = place
            out[place] = slots[slot]


@KERNELS.add("first_occurrence")
def first_occurrence(ids: Array, height: int) -> Array:
    ids, out = arrays.dense(ids, INT64), arrays.empty(ids.shape, INT64)
    bits = ids.size.bit_length() + 1
    slots = arrays.empty((1 << bits,), INT64)
    slots.fill(-1)
    _find_firsts[INT64](ids.size, ids, slots, bits, out)
    return out
