"""Every primitive in plain NumPy. These kernels pin down what each op means."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow_core.backend import FLOAT64, Kernels, LoD, accumulator, is_floating, is_narrow
from lodflow_numpy import plain_attention
from lodflow_numpy.random_numbers import uniform_at

Array = np.ndarray
KERNELS = Kernels()
kernel = KERNELS.add
_RUN = 128  # the most terms that are added sequentially, to limit rounding error
MAX_DEPTH = 1 << 14  # the largest inner size of one matrix product, for the same reason

for _name in (
    *("negative", "abs", "sign", "floor", "exp", "log", "log1p", "sqrt", "sin", "cos", "tanh"),
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power"),
    *("maximum", "minimum", "equal", "not_equal", "less", "less_equal"),
    *("logical_not", "logical_and", "logical_or", "where"),
):
    kernel(_name)(getattr(np, _name))


def _widened(x: Array) -> Array:
    return x.astype(accumulator(x.dtype), copy=False)


def _widest(dtype: np.dtype) -> np.dtype:
    """The type for a sum that NumPy takes one term after another."""
    return dtype if dtype.kind in "biu" else FLOAT64


_ONES = {np.dtype(name): np.ones((), name) for name in ("float32", "float64")}


@kernel("sigmoid")
def sigmoid(x: Array) -> Array:
    if x.dtype not in _ONES:
        return sigmoid(x.astype(np.float32)).astype(x.dtype)
    one = _ONES[x.dtype]  # NumPy takes a microsecond to convert a Python number
    return one / (np.exp(-x) + one)


@kernel("erf")
def erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, np.ravel(x).tolist()), x.dtype, x.size).reshape(x.shape)


@kernel("cast")
def cast(x: Array, *, dtype: np.dtype) -> Array:
    if x.dtype.kind in "biu" or dtype.kind not in "iu":
        return x.astype(dtype)
    # Out of range, NumPy gives whatever the processor does.
    x, low, high = _widened(x), np.iinfo(dtype).min, np.iinfo(dtype).max
    result = np.array(x, dtype)
    result[x <= float(low)], result[x >= float(high)], result[x != x] = low, high, 0
    return result


@kernel("copy")
def copy(x: Array) -> Array:
    return np.array(x, order="C")


@kernel("from_host")
def from_host(value: Any, *shape: int, dtype: np.dtype) -> Array:
    return np.asarray(value).astype(dtype, copy=False)


@kernel("iota")
def iota(count: int) -> Array:
    return np.arange(count, dtype=np.int64)


@kernel("uniform")
def uniform(key: Array, *shape: int) -> Array:
    return uniform_at(key, iota(math.prod(shape))).reshape(shape)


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


_WHOLE = (slice(None),)


def _span(start: int, size: int, axis: int) -> tuple[slice, ...]:
    return _WHOLE * axis + (slice(start, start + size),)


@kernel("narrow")
def narrow(x: Array, start: int, size: int, *, axis: int) -> Array:
    return x[_span(start, size, axis)]


@kernel("widen")
def pad(x: Array, start: int, size: int, *, axis: int) -> Array:
    result = np.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    result[_span(start, x.shape[axis], axis)] = x
    return result


@kernel("concat")
def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def _sum_in_runs(x: Array, axis: int) -> Array:
    """NumPy adds pairwise only along contiguous memory, so other axes are cut into runs."""
    count, left = divmod(x.shape[axis], _RUN)
    if count < 2 or (x.strides[axis] == x.itemsize and x.flags.c_contiguous):
        return np.add.reduce(x, axis, keepdims=True)
    runs = x[_span(left, count * _RUN, axis)]
    runs = runs.reshape(*x.shape[:axis], count, _RUN, *x.shape[axis + 1 :])
    rest = np.add.reduce(x[_span(0, left, axis)], axis, keepdims=True)
    return _sum_in_runs(np.add.reduce(runs, axis + 1), axis) + rest


@kernel("sum")
def sum(x: Array, *, axes: tuple[int, ...]) -> Array:
    if is_narrow(x.dtype):
        return sum(_widened(x), axes=axes).astype(x.dtype)
    if x.size > _RUN and is_floating(x.dtype) and axes:
        is_pairwise = x.flags.c_contiguous and axes[0] + len(axes) == x.ndim
        if not is_pairwise and math.prod([x.shape[axis] for axis in axes]) > _RUN:
            return functools.reduce(_sum_in_runs, axes, x)
    return np.add.reduce(x, axes, x.dtype, keepdims=True)


def _extreme_of(dtype: np.dtype, sign: int) -> Any:
    """The dtype's greatest value if `sign` is positive, and otherwise its least."""
    if dtype.kind not in "iu":
        return sign * np.inf if is_floating(dtype) else sign > 0
    return np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min


@kernel("max")
def max(x: Array, *, axes: tuple[int, ...]) -> Array:
    return np.maximum.reduce(x, axes, keepdims=True, initial=_extreme_of(x.dtype, -1))


@kernel("min")
def min(x: Array, *, axes: tuple[int, ...]) -> Array:
    return np.minimum.reduce(x, axes, keepdims=True, initial=_extreme_of(x.dtype, 1))


@kernel("argmax")
def argmax(x: Array, *, axis: int) -> Array:
    return np.argmax(_widened(x), axis, keepdims=True).astype(np.int64, copy=False)


@kernel("argsort")
def argsort(x: Array, *, axis: int) -> Array:
    return np.argsort(_widened(x), axis, kind="stable").astype(np.int64, copy=False)


@kernel("cumsum")
def cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    if reverse:
        return np.flip(cumsum(np.flip(x, axis), axis=axis, reverse=False), axis).copy()
    dtype = _widest(x.dtype) if x.shape[axis] > _RUN else accumulator(x.dtype)
    return np.cumsum(_widened(x), axis, dtype).astype(x.dtype, copy=False)


def deep_product(multiply: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """`multiply(a, b)`, with the inner axis in chunks of `MAX_DEPTH` that are summed in float64."""
    spans = [slice(start, start + MAX_DEPTH) for start in range(0, a.shape[-1], MAX_DEPTH)]
    total = multiply(a[..., spans[0]], b[..., spans[0], :]).astype(FLOAT64)
    for span in spans[1:]:
        total += multiply(a[..., span], b[..., span, :])
    return total.astype(a.dtype)


@kernel("matmul")
def matmul(a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    left, right = _widened(a.mT if transpose_a else a), _widened(b.mT if transpose_b else b)
    is_deep = left.shape[-1] > MAX_DEPTH
    result = deep_product(np.matmul, left, right) if is_deep else np.matmul(left, right)
    return result.astype(a.dtype, copy=False)


@kernel("take")
def take(x: Array, ids: Array) -> Array:
    if len(x) == 0:
        return np.zeros((*ids.shape, *x.shape[1:]), x.dtype)
    result = np.asarray(np.take(x, ids, 0, mode="clip"))
    if ids.size and ids.min() < 0:
        result[ids < 0] = 0
    return result


def _totals_by_id(rows: Array, ids: Array) -> tuple[Array, Array]:
    """The distinct ids that are not negative, and the sum of each one's rows in the widest type."""
    distinct, places = np.unique(ids[ids >= 0], return_inverse=True)
    totals = np.zeros((len(distinct), *rows.shape[1:]), _widest(rows.dtype))
    np.add.at(totals, places, rows[ids >= 0].astype(totals.dtype, copy=False))
    return distinct, totals


@kernel("scatter_add")
def scatter_add(rows: Array, ids: Array, height: int) -> Array:
    result = np.zeros((height, *rows.shape[1:]), rows.dtype)
    distinct, totals = _totals_by_id(rows, ids)
    result[distinct] = totals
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
    return _reduce_segments(np.add, x.astype(_widest(x.dtype), copy=False), lod).astype(x.dtype)


@kernel("segment_max")
def segment_max(x: Array, lod: LoD) -> Array:
    return _reduce_segments(np.maximum, x, lod)


@kernel("sgd_rows", in_place=True)
def sgd_rows(parameter: Array, ids: Array, rows: Array, rate: Array) -> Array:
    """Not a primitive, but its decomposition would touch the whole table."""
    distinct, totals = _totals_by_id(rows, ids)
    parameter[distinct] = parameter[distinct] - float(rate) * totals
    return parameter


@kernel("put_rows", in_place=True)
def put_rows(table: Array, ids: Array, *parts: Array) -> Array:
    """Not a primitive, but its decomposition would copy the whole table."""
    table = table if table.flags.writeable else table.copy()  # another backend's may not be
    for places, rows in zip(ids.T, parts, strict=True):
        table[places] = rows
    return table


kernel(
    "attention",
    accepts=lambda query, *rest, **settings: not is_narrow(query.dtype),  # those are widened first
    gradient=plain_attention.attention_gradient,
)(plain_attention.attention)
kernel("cached_attention")(plain_attention.cached_attention)
