"""Op types that reduce, accumulate or sort along dense axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.errors import ShapeError
from lodflow_core.host import host_op, index_op, product, require, size_max
from lodflow_core.ir import Scalar, Symbol
from lodflow_core.primitives import (
    along_last_axis,
    as_axis,
    as_size,
    from_host,
    index_tensor,
    move_axis,
    narrow,
    pad,
    require_float,
    reshaped,
    take,
    to_host,
)
from lodflow_core.tensor import Tensor
from lodflow_fluid.host_tensors import size_of
from lodflow_fluid.op_table import Long, operator
from lodflow_fluid.operators._dense import bare, require_axes, rows_of
from lodflow_fluid.operators.arithmetic import require_truth
from lodflow_fluid.var_types import numpy_dtype
from lodflow_ops import functional as ops

# Takes a tensor and sorted axes, and leaves size 1 at each.
Reducer = Callable[[Tensor, tuple[int, ...]], Tensor]


def _mean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if x.dtype.kind == "f":
        return ops.mean(x, axes, True)
    total = ops.sum(x, axes, True)
    return ops.sign(total) * (abs(total) // product(x.shape[axis] for axis in axes))


def _extreme(reduce: Callable[..., Tensor]) -> Reducer:
    def each_tie_gets_the_whole_gradient(x: Tensor, axes: tuple[int, ...]) -> Tensor:
        fixed = ops.stop_gradient(x)
        best = reduce(fixed, axes, True)
        if not x.needs_grad:
            return best
        zeros = ops.where((fixed == best) & ops.isfinite(best), x - fixed, 0)
        return best + ops.sum(zeros, axes, True)

    return each_tie_gets_the_whole_gradient


@index_op("integer_product")
def _integer_product(values: np.ndarray, axis: int) -> np.ndarray:
    return np.prod(values, axis, values.dtype, keepdims=True)


def _product_along(x: Tensor, axis: int) -> Tensor:
    size = x.shape[axis]
    if isinstance(size, int) and size:
        while size > 1:  # halves are multiplied, so the work is done in few ops
            half, odd = divmod(size, 2)
            parts = [narrow(x, 0, half, axis=axis) * narrow(x, half, half, axis=axis)]
            x = ops.concat([*parts, narrow(x, size - 1, 1, axis=axis)] if odd else parts, axis)
            size = half + odd
        return x
    if x.dtype.kind != "f":
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        return from_host(_integer_product(to_host(x), axis), *shape, dtype=x.dtype)
    # An axis of unknown size. A lone zero is kept as a factor, so that it has its gradient.
    wide = ops.cast(x, dtypes.FLOAT64)
    is_zero = wide == 0
    zeros = ops.sum(is_zero, axis, True)
    magnitude = ops.exp(ops.sum(ops.log(abs(ops.where(is_zero, 1, wide))), axis, True))
    signed = ops.where(ops.sum(wide < 0, axis, True) % 2 == 1, -magnitude, magnitude)
    zero = ops.sum(ops.where(is_zero & (zeros == 1), wide, 0), axis, True)
    return signed * ops.where(zeros == 0, 1, zero)


def _product(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    for axis in axes:
        x = _product_along(x, axis)
    return x


def _register_reduction(name: str, reduce: Reducer) -> None:
    @operator(name)
    def translate(
        X: Tensor,
        *,
        dim: Sequence[int] = (0,),
        keep_dim: bool = False,
        reduce_all: bool = False,
        in_dtype: int = -1,
        out_dtype: int = -1,
    ) -> Tensor:
        x = X if out_dtype == -1 else ops.cast(X, numpy_dtype(out_dtype))
        listed = range(x.ndim) if reduce_all or not dim else dim
        axes = tuple(sorted({as_axis(name, axis, x.ndim) for axis in listed}))
        result = ops.cast(reduce(bare(x), axes), x.dtype)
        kept = [size for axis, size in enumerate(result.shape) if keep_dim or axis not in axes]
        return reshaped(result, tuple(kept) or (1,), None if 0 in axes else x.lod)


_REDUCTIONS: dict[str, Reducer] = {
    "reduce_sum": lambda x, axes: ops.sum(x, axes, True),
    "reduce_mean": _mean,
    "reduce_max": _extreme(ops.max),
    "reduce_min": _extreme(ops.min),
    "reduce_prod": _product,
    "reduce_all": lambda x, axes: ops.all(require_truth("reduce_all", x), axes, True),
    "reduce_any": lambda x, axes: ops.any(require_truth("reduce_any", x), axes, True),
}
for _name, _reduce in _REDUCTIONS.items():
    _register_reduction(_name, _reduce)


@operator("mean")
def _mean_of_all(X: Tensor) -> Tensor:
    return reshaped(ops.mean(require_float("mean", X)), (1,))


@operator("cumsum")
def _cumsum(X: Tensor, *, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    axis = as_axis("cumsum", axis, X.ndim)
    totals = ops.cast(ops.cumsum(bare(X), axis, reverse), X.dtype)
    if exclusive:  # moved by one place; subtracting X would lose digits
        size = X.shape[axis]
        moved = size_max(size - 1, 0)
        source, target = (size - moved, 0) if reverse else (0, size - moved)
        totals = pad(narrow(totals, source, moved, axis=axis), target, size, axis=axis)
    return rows_of(X, totals)


def _register_position(name: str, find: Callable[..., Tensor]) -> None:
    @operator(name)
    def translate(X: Tensor, *, axis: Long = 0, keepdims: bool = False, dtype: int = -1) -> Tensor:
        places = find(ops.stop_gradient(bare(X)), axis, keepdims)
        places = reshaped(places, places.shape or (1,))
        return places if dtype == -1 else ops.cast(places, numpy_dtype(dtype))


_register_position("arg_max", ops.argmax)
_register_position("arg_min", ops.argmin)


@operator("argsort", outputs="Out Indices")
def _argsort(X: Tensor, *, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    axis, last = as_axis("argsort", axis, X.ndim), X.ndim - 1
    moved = move_axis(bare(X), axis, last)
    order = ops.argsort(moved, last, descending)
    values = along_last_axis(moved, order)
    return rows_of(X, move_axis(values, last, axis)), rows_of(X, move_axis(order, last, axis))


@operator("top_k", outputs="Out Indices")
def _top_k(X: Tensor, K: Tensor | None = None, *, k: int = 1) -> tuple[Tensor, Tensor]:
    count = as_size("topk", "k", k if K is None else size_of(K), 1)
    x, last = ops.stop_gradient(bare(X)), X.ndim - 1
    require(
        x.shape[last] >= count,
        lambda: ShapeError(
            f"topk: k is {count}, but the last axis of the shape {x.shape} is shorter.",
            fix="ask for fewer.",
        ),
    )
    if isinstance(count, int) and count == 1:
        places = ops.argmax(x, last, True)
    elif isinstance(count, int):
        places = ops.top_k(x, count)[1]
    else:
        places = narrow(ops.argsort(x, last, descending=True), 0, count, axis=last)
    places = rows_of(X, places) if last else places
    return along_last_axis(bare(X), places), places


@host_op("distinct", lambda values: (Symbol(), Symbol(), Symbol(), Scalar()))
def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """In the order of first appearance: the first places, each place's value, and the counts."""
    _, firsts, groups, counts = np.unique(values, True, True, True)
    order = np.argsort(firsts)
    return firsts[order], np.argsort(order)[groups], counts[order], len(order)


def _unique(op_name: str, x: Tensor, dtype: int) -> tuple[Tensor, Tensor, Any]:
    require_axes(op_name, x, "elements")
    x, kind = ops.stop_gradient(x), numpy_dtype(dtype)
    firsts, groups, counts, count = _distinct(to_host(x))
    return (
        take(x, index_tensor(firsts, count)),
        ops.cast(index_tensor(groups, x.shape[0]), kind),
        ops.cast(index_tensor(counts, count), kind),
    )


@operator("unique", outputs="Out Index")
def _unique_values(X: Tensor, *, dtype: int = 2) -> tuple[Tensor, Tensor]:
    return _unique("unique", X, dtype)[:2]


@operator("unique_with_counts", outputs="Out Index Count")
def _unique_with_counts(X: Tensor, *, dtype: int = 2) -> tuple[Tensor, Tensor, Tensor]:
    return _unique("unique_with_counts", X, dtype)
