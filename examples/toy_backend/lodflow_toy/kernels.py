"""One kernel for each primitive. lodflow has checked shapes and types before any is called."""

import functools
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from lodflow_core.backend import Kernels, LoD, is_floating
from lodflow_toy.device import Buffer

Array = np.ndarray
KERNELS = Kernels()


def kernel(function: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    """Register a function of NumPy arrays. Sizes, LoDs and other host values reach it unchanged."""

    @KERNELS.add(name or function.__name__)
    def launch(*inputs: Any, **attrs: Any) -> Buffer | None:
        result = function(*(x.memory if isinstance(x, Buffer) else x for x in inputs), **attrs)
        return None if result is None else Buffer(result)

    return function


def adding(function: Callable[..., Array]) -> Callable[..., Array]:
    """Let a kernel add floats up as float64, so that long sums and narrow types lose nothing."""

    @functools.wraps(function)
    def run(x: Array, *rest: Any, **attrs: Any) -> Array:
        wide = x.astype("float64") if is_floating(x.dtype) else x
        return function(wide, *rest, **attrs).astype(x.dtype)

    return run


# Elementwise. Inputs broadcast, and have one type.
for name in (
    *("abs", "negative", "sign", "floor", "sqrt", "exp", "log", "log1p", "sin", "cos", "tanh"),
    *("add", "subtract", "multiply", "divide", "power", "floor_divide", "remainder", "where"),
    *("minimum", "maximum", "less", "less_equal", "equal", "not_equal", "copy"),
    *("logical_and", "logical_or", "logical_not"),
):
    kernel(getattr(np, name), name)
kernel(adding(lambda x: np.reciprocal(1 + np.exp(-x))), "sigmoid")
kernel(lambda x: np.vectorize(math.erf, [x.dtype])(x), "erf")


@kernel
def cast(x: Array, *, dtype: np.dtype) -> Array:
    """A float stays within an integer type's limits, and NaN gives 0."""
    if not is_floating(x.dtype) or dtype.kind not in "iu":
        return x.astype(dtype)
    low, high = limits(dtype)
    whole = [0 if math.isnan(v) else int(min(max(v, low), high)) for v in x.ravel().tolist()]
    return np.array(whole, dtype).reshape(x.shape)


# Making and rearranging. Sizes are positional, since they may change from batch to batch.
kernel(lambda value, *shape, dtype: np.asarray(value).astype(dtype), "from_host")
kernel(lambda count: np.arange(count, dtype="int64"), "iota")
kernel(lambda x, *shape: np.reshape(x, shape), "reshape")
kernel(lambda x, *shape: np.broadcast_to(x, shape), "broadcast_to")
kernel(lambda x, *, axes: np.transpose(x, axes), "transpose")
kernel(lambda *parts, axis: np.concatenate(parts, axis), "concat")
kernel(lambda x, start, size, *, axis: np.split(x, [start, start + size], axis)[1], "narrow")


@kernel
def widen(x: Array, start: int, size: int, *, axis: int) -> Array:
    """`x` at `start` among `size` zeros."""
    margins = [(0, 0)] * x.ndim
    margins[axis] = start, size - start - x.shape[axis]
    return np.pad(x, margins)


def splitmix(z: Any) -> Any:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return z ^ (z >> np.uint64(31))


@kernel
def uniform(key: Array, *shape: int) -> Array:
    """The same numbers on every backend: a hash of the seed, the counter and the index."""
    step, (seed, counter) = np.uint64(0x9E3779B97F4A7C15), key.astype("uint64")
    index = np.arange(math.prod(shape), dtype="uint64").reshape(shape)
    bits = splitmix(splitmix(splitmix(seed + step) + counter) + step * (index + np.uint64(1)))
    return (bits >> np.uint64(40)).astype("float32") * np.float32(2**-24)


def limits(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


# Reductions keep their axes, with size 1. The extreme of no values is the type's far limit.
kernel(adding(lambda x, *, axes: x.sum(axes, x.dtype, keepdims=True)), "sum")
kernel(lambda x, *, axes: x.max(axes, keepdims=True, initial=limits(x.dtype)[0]), "max")
kernel(lambda x, *, axes: x.min(axes, keepdims=True, initial=limits(x.dtype)[1]), "min")
kernel(lambda x, *, axis: x.argmax(axis, keepdims=True).astype("int64"), "argmax")
kernel(lambda x, *, axis: x.argsort(axis, stable=True).astype("int64"), "argsort")


@kernel
@adding
def sum_to(x: Array, *shape: int) -> Array:
    """Undo a broadcast from `shape`, by adding up."""
    x = x.sum(tuple(range(x.ndim - len(shape))), x.dtype)
    return x.sum(tuple(at for at, size in enumerate(shape) if size == 1), x.dtype, keepdims=True)


@kernel
@adding
def cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    flipped = (axis,) if reverse else ()
    return np.flip(np.flip(x, flipped).cumsum(axis, x.dtype), flipped)


@kernel
@adding
def matmul(a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


@kernel
def take(x: Array, ids: Array) -> Array:
    """Rows by id, and zeros for a negative one. No id may make it read outside `x`."""
    rows, is_valid = np.zeros(ids.shape + x.shape[1:], x.dtype), (ids >= 0) & (ids < len(x))
    rows[is_valid] = x[ids[is_valid]]
    return rows


@kernel
@adding
def scatter_add(rows: Array, ids: Array, height: int) -> Array:
    table = np.zeros((height, *rows.shape[1:]), rows.dtype)
    for row, target in zip(rows, ids, strict=True):
        if target >= 0:
            table[target] += row
    return table


@kernel
def first_occurrence(ids: Array, height: int) -> Array:
    """For each id, the first position that holds it; -1 for a negative id."""
    first: dict[int, int] = {}
    found = [-1 if x < 0 else first.setdefault(x, at) for at, x in enumerate(ids.tolist())]
    return np.array(found, "int64")


@kernel
def check_range(ids: Array, low: int, limit: int, lod: LoD | None, *, report: Any) -> None:
    """The backend finds the first bad id, and `report` builds the error."""
    for place, value in enumerate(ids.ravel().tolist()):
        if not low <= value < limit:
            raise report.error(place, value, ids.shape, limit, lod)


def by_sequence(reduce: Callable[..., Array], x: Array, lod: LoD) -> Array:
    """One row for each sequence; zeros for an empty one."""
    offsets = lod.offsets[0]
    rows = np.zeros((len(offsets) - 1, *x.shape[1:]), x.dtype)
    for at, (start, end) in enumerate(pairwise(offsets)):
        if end > start:
            rows[at] = reduce(x[start:end], axis=0)
    return rows


kernel(adding(lambda x, lod: by_sequence(np.sum, x, lod)), "segment_sum")
kernel(lambda x, lod: by_sequence(np.max, x, lod), "segment_max")
