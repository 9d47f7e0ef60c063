"""Every primitive in plain NumPy. These kernels pin down what each op means."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_core.backend import Kernels, LoD

Array = np.ndarray
KERNELS = Kernels()
kernel = KERNELS.add

for _name in (
    *("negative", "abs", "sign", "floor", "exp", "log", "log1p", "sqrt", "sin", "cos", "tanh"),
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power"),
    *("maximum", "minimum", "equal", "not_equal", "less", "less_equal"),
    *("logical_not", "logical_and", "logical_or", "where"),
):
    kernel(_name)(getattr(np, _name))


@kernel("sigmoid")
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@kernel("erf")
def erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, np.ravel(x).tolist()), x.dtype, x.size).reshape(x.shape)


@kernel("cast")
def cast(x: Array, *, dtype: np.dtype) -> Array:
    return x.astype(dtype)


@kernel("copy")
def copy(x: Array) -> Array:
    return np.array(x, order="C")


@kernel("from_host")
def from_host(value: Any, *shape: int, dtype: np.dtype) -> Array:
    return np.asarray(value).astype(dtype, copy=False)


@kernel("iota")
def iota(count: int) -> Array:
    return np.arange(count, dtype=np.int64)


_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(bits: Array) -> Array:
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


@kernel("uniform")
def uniform(key: Array, *shape: int) -> Array:
    seed, counter = key.astype(np.uint64)
    stream = _mix(_mix(seed + _GOLDEN) + counter)
    bits = _mix(stream + _GOLDEN * np.arange(1, math.prod(shape) + 1, dtype=np.uint64))
    return ((bits >> 40).astype(np.float32) / (1 << 24)).reshape(shape)


@kernel("reshape")
def reshape(x: Array, *shape: int) -> Array:
    return x.reshape(shape)


@kernel("transpose")
def transpose(x: Array, *, axes: tuple[int, ...]) -> Array:
    return x.transpose(axes)


@kernel("broadcast_to")
def broadcast_to(x: Array, *shape: int) -> Array:
    return np.broadcast_to(x, shape)


@kernel("sum_to")
def sum_to(x: Array, *shape: int) -> Array:
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return (sum(x, axes=axes) if axes else x).reshape(shape)


def _span(start: int, size: int, axis: int) -> tuple[slice, ...]:
    return (*(slice(None),) * axis, slice(start, start + size))


@kernel("narrow")
def narrow(x: Array, start: int, size: int, *, axis: int) -> Array:
    return x[_span(start, size, axis)]


@kernel("widen")
def widen(x: Array, start: int, size: int, *, axis: int) -> Array:
    result = np.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    result[_span(start, x.shape[axis], axis)] = x
    return result


@kernel("concat")
def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


@kernel("sum")
def sum(x: Array, *, axes: tuple[int, ...]) -> Array:
    return np.add.reduce(x, axes, x.dtype, keepdims=True)


def _extreme_of(dtype: np.dtype, sign: int) -> Any:
    """The value that no other exceeds, in the direction of `sign`."""
    if dtype.kind in "fb":
        return sign * np.inf if dtype.kind == "f" else sign > 0
    return np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min


@kernel("max")
def max(x: Array, *, axes: tuple[int, ...]) -> Array:
    return np.maximum.reduce(x, axes, keepdims=True, initial=_extreme_of(x.dtype, -1))


@kernel("min")
def min(x: Array, *, axes: tuple[int, ...]) -> Array:
    return np.minimum.reduce(x, axes, keepdims=True, initial=_extreme_of(x.dtype, 1))


@kernel("argmax")
def argmax(x: Array, *, axis: int) -> Array:
    return np.argmax(x, axis, keepdims=True).astype(np.int64, copy=False)


@kernel("argsort")
def argsort(x: Array, *, axis: int) -> Array:
    return np.argsort(x, axis, kind="stable").astype(np.int64, copy=False)


@kernel("cumsum")
def cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    if reverse:
        return np.flip(np.cumsum(np.flip(x, axis), axis, x.dtype), axis).copy()
    return np.cumsum(x, axis, x.dtype)


@kernel("matmul")
def matmul(a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    return np.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)


@kernel("take")
def take(x: Array, ids: Array) -> Array:
    if len(x) == 0:
        return np.zeros((*ids.shape, *x.shape[1:]), x.dtype)
    result = np.asarray(np.take(x, ids, 0, mode="clip"))
    if ids.size and ids.min() < 0:
        result[ids < 0] = 0
    return result


@kernel("scatter_add")
def scatter_add(rows: Array, ids: Array, height: int) -> Array:
    result = np.zeros((height, *rows.shape[1:]), rows.dtype)
    np.add.at(result, ids[ids >= 0], rows[ids >= 0])
    return result


@kernel("first_occurrence")
def first_occurrence(ids: Array, height: int) -> Array:
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return np.where(ids < 0, -1, first[inverse]).astype(np.int64)


@kernel("check_range")
def check_range(ids: Array, low: int, limit: int, lod: LoD | None, *, report: Any) -> None:
    if ids.size and (ids.min() < low or ids.max() >= limit):
        place = int(np.argmax((ids < low) | (ids >= limit)))
        raise report.error(place, int(ids.flat[place]), ids.shape, limit, lod)


def _reduce_segments(function: np.ufunc, x: Array, lod: LoD) -> Array:
    # reduceat would give an empty sequence its neighbour's row, so it sees only the others.
    filled = lod.lengths() > 0
    result = np.zeros((len(filled), *x.shape[1:]), x.dtype)
    result[filled] = function.reduceat(x, lod.offsets[0][:-1][filled], axis=0)
    return result


@kernel("segment_sum")
def segment_sum(x: Array, lod: LoD) -> Array:
    return _reduce_segments(np.add, x, lod)


@kernel("segment_max")
def segment_max(x: Array, lod: LoD) -> Array:
    return _reduce_segments(np.maximum, x, lod)


@kernel("sgd_rows", in_place=True)
def sgd_rows(parameter: Array, ids: Array, rows: Array, rate: Array) -> Array:
    """Not a primitive, but its decomposition would touch the whole table."""
    np.subtract.at(parameter, ids[ids >= 0], rate * rows[ids >= 0])
    return parameter
