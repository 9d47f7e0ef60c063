"""Reductions along axes and within sequences, and running sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from lodflow_core.backend import LoD
from lodflow_cupy import sources
from lodflow_cupy.kernels import tiles
from lodflow_cupy.kernels.elementwise import divide, for_any_type, widened
from lodflow_cupy.kernels.layout import transpose
from lodflow_cupy.kernels.table import FUSED, fused, is_float, primitive
from lodflow_cupy.launcher import FLOATS, INT64, NUMBERS, TABLE_WORDS, CudaKernel, Table
from lodflow_cupy.memory import Array, address, empty

_REDUCE, _ARGMAX, _RUNNING_SUM = (
    CudaKernel("reductions", name, NUMBERS) for name in ("reduce", "argmax", "running_sum")
)
_ROUTE, _SUM_EACH = (
    CudaKernel("reductions", name, FLOATS) for name in ("route_to_maximum", "sum_each")
)
MOST_SUMS = TABLE_WORDS // 8
_REDUCTIONS = sources.enum("reductions", "Reduction")
_SCANNED_ALONE = 256  # elements of a running sum that one thread adds up


def _around(shape: tuple[int, ...], start: int, stop: int) -> tuple[int, int, int]:
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])


@for_any_type()
def _reduce(
    x: Array, *, axes: Sequence[int], reduction: int, divisor: Array | None = None
) -> Array:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    start, stop = (axes[0], axes[-1] + 1) if axes else (0, 0)
    if math.prod(shape[start:stop]) != 1:  # a kept axis lies between the reduced ones
        staying = [axis for axis in range(x.ndim) if axis not in axes]
        x, start, stop = transpose(x, axes=(*staying, *axes)), len(staying), x.ndim
    outer, length, inner = _around(x.shape, start, stop)
    while True:
        tiling = tiles.in_pieces(outer, length, inner)
        out = empty(shape if tiling.pieces == 1 else (tiling.outputs,), x.dtype)
        divisors = divisor if tiling.pieces == 1 else None
        tiling.launch(_REDUCE, x.dtype, out, x, reduction, divisors, tiling.outputs)
        if tiling.pieces == 1:
            return out
        x, length = out, tiling.pieces


for _name, _reduction in _REDUCTIONS.items():
    primitive(_name)(partial(_reduce, reduction=_reduction))


def sum_rows(x: Array) -> Array:
    """[rows, ...] to [...]."""
    total = x if len(x) == 1 else _reduce(x, axes=(0,), reduction=_REDUCTIONS["sum"])
    return total.reshape(x.shape[1:])


def sum_each(xs: Sequence[Array]) -> list[Array]:
    """`sum_rows` of up to `MOST_SUMS` arrays of one type of float, with a launch for all."""
    totals, unfinished = list(xs), list(range(len(xs)))
    while unfinished:
        given, words, blocks = list(totals), [], 0
        for at in unfinished:
            x = given[at]
            tiling = tiles.in_pieces(1, len(x), math.prod(x.shape[1:]))
            totals[at] = empty((tiling.pieces, *x.shape[1:]), x.dtype)
            words += [blocks, address(totals[at]), address(x), *tiling[1:]]
            blocks += tiling.blocks()
        _SUM_EACH(xs[0].dtype, blocks, Table.of(words), len(unfinished))
        unfinished = [at for at in unfinished if len(totals[at]) > 1]
    return [x.reshape(x.shape[1:]) for x in totals]


@FUSED.fuse("sum", "reshape", accepts=is_float)
def _reshaped_sum(x: Array, *shape: int, axes: Sequence[int]) -> Array:
    return _reduce(x, axes=axes, reduction=_REDUCTIONS["sum"]).reshape(shape)


@FUSED.fuse("sum+reshape", "divide", accepts=lambda *inputs, axes: inputs[-1].ndim == 0)
def _mean(x: Array, *rest: Any, axes: Sequence[int]) -> Array:
    return _reduce(x, axes=axes, reduction=_REDUCTIONS["sum"], divisor=rest[-1]).reshape(rest[:-1])


@primitive("sum_to")
def sum_to(x: Array, *shape: int) -> Array:
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(x.shape) if size != padded[axis]]
    return (_reduce(x, axes=axes, reduction=_REDUCTIONS["sum"]) if axes else x).reshape(shape)


@primitive("argmax")
def argmax(x: Array, *, axis: int) -> Array:
    x, out = widened(x), empty((*x.shape[:axis], 1, *x.shape[axis + 1 :]), INT64)
    tiles.along(*_around(x.shape, axis, axis + 1)).launch(_ARGMAX, x.dtype, out, x)
    return out


@primitive("cumsum")
@for_any_type()
def cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    outer, length, inner = _around(x.shape, axis, axis + 1)
    pieces = -(-length // _SCANNED_ALONE)
    tiling, totals = tiles.Tiling(None, outer * pieces * inner, length, pieces, inner, 1), None
    if pieces > 1:
        totals = empty((outer, pieces, inner), x.dtype)
        tiling.launch(_REDUCE, x.dtype, totals, x, _REDUCTIONS["sum"], None, 0)
        totals = cumsum(totals, axis=1, reverse=reverse)
    out = empty(x.shape, x.dtype)
    tiling.launch(_RUNNING_SUM, x.dtype, out, x, totals, int(reverse))
    return out


@for_any_type()
def _reduce_sequences(
    x: Array, lod: LoD, *, reduction: int, divisors: Array | None = None
) -> Array:
    out = empty((len(lod.offsets[0]) - 1, *x.shape[1:]), x.dtype)
    tiling = tiles.in_sequences(x, lod)
    tiling.launch(_REDUCE, x.dtype, out, x, reduction, divisors, tiling.inner)
    return out


primitive("segment_sum")(partial(_reduce_sequences, reduction=_REDUCTIONS["sum"]))
primitive("segment_max")(partial(_reduce_sequences, reduction=_REDUCTIONS["max"]))


@FUSED.fuse("segment_sum", "divide", accepts=is_float)
def _segment_mean(x: Array, lod: LoD, divisors: Array) -> Array:
    if divisors.shape == (lod.count(), *[1] * (x.ndim - 1)):
        return _reduce_sequences(x, lod, reduction=_REDUCTIONS["sum"], divisors=divisors)
    return divide(_reduce_sequences(x, lod, reduction=_REDUCTIONS["sum"]), divisors)


@fused("segment_max_backward")
def segment_max_backward(g: Array, x: Array, top: Array, lod: LoD) -> Array:
    out = empty(x.shape, x.dtype)
    tiles.in_sequences(x, lod).launch(_ROUTE, x.dtype, out, g, x, top)
    return out
