"""Reductions and other ops along a dense axis. The LoD stays unless they work on axis 0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_core import dtypes
from lodflow_core.base.arguments import flag, whole_number
from lodflow_core.dispatch.replay import replayed
from lodflow_core.errors import ArgumentError, ShapeError, api
from lodflow_core.host.sizes import product, require, size_max
from lodflow_core.ir.registry import Kind, OpDef, compound, define, primitive
from lodflow_core.ir.values import Shape
from lodflow_core.primitives.axis_checks import (
    require_last_is_not_rows,
    require_rivals,
    require_within_sequences,
)
from lodflow_core.primitives.elementwise import exp, isfinite, log, where
from lodflow_core.primitives.indexing import along_last_axis
from lodflow_core.primitives.inputs import as_axis, as_tensor, stop_gradient
from lodflow_core.primitives.promotion import cast, operands, widened
from lodflow_core.primitives.shapes import narrow, replaced, reshaped, stretch
from lodflow_core.tensor import Tensor, TensorLike

Axes = int | Sequence[int] | None

# The call that errors suggest for doing each reduction within sequences.
_WITHIN = {
    **{mode: f"ops.sequence_pool(x, '{mode}')" for mode in ("sum", "mean", "max", "min")},
    "any": "ops.sequence_pool(x != 0, 'sum') > 0",
    "all": "ops.sequence_pool(x == 0, 'sum') == 0",
    "logsumexp": "ops.logsumexp(ops.sequence_pad(x, -math.inf), 1)",
    "argmax": "ops.argmax(ops.sequence_pad(x, x.min()), 1)",
    "argmin": "ops.argmin(ops.sequence_pad(x, x.max()), 1)",
    "top_k": "ops.top_k(ops.sequence_pad(x.reshape(x.shape[0]), x.min()), k)",
}


def _reduction(name: str) -> OpDef:
    """A primitive that leaves size 1 at each of `axes`."""

    def rule(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
        shape = tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)])
        return Tensor.spec(x.dtype, shape, None if 0 in axes else x.lod)

    return define(name, Kind.PRIMITIVE, rule)


_sum, _max, _min = _reduction("sum"), _reduction("max"), _reduction("min")
_sum.gradient(lambda g, y, x, axes: lambda: stretch(g, x.shape))


def _extreme_gradient(g: Tensor, y: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Any:
    def shared_among_ties() -> Tensor:
        chosen = (x == y) | (x != x)
        ties = _sum(cast(chosen, dtypes.accumulator(g.dtype)), axes=axes)
        return where(chosen, cast(widened(g) / ties, g.dtype), 0)

    return shared_among_ties


_max.gradient(_extreme_gradient)
_min.gradient(_extreme_gradient)


def _as_axes(op_name: str, x: Tensor, axis: Axes) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    if type(axis) is int or not isinstance(axis, Sequence):
        only = as_axis(op_name, axis, x.ndim)
        require_last_is_not_rows(op_name, x, axis, _WITHIN[op_name])
        return (only,)
    axes = tuple(sorted(as_axis(op_name, each, x.ndim) for each in axis))
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"{op_name}: an axis is named twice in {axis}.", fix="name each once.")
    return axes


def _finish(op_name: str, result: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    if flag(op_name, "keepdims", keepdims):
        return result
    shape: Shape = tuple([size for axis, size in enumerate(result.shape) if axis not in axes])
    return reshaped(result, shape, result.lod)


def _require_something(op_name: str, x: Tensor, axes: Sequence[int]) -> None:
    require(
        product(x.shape[axis] for axis in axes) > 0,
        lambda: ShapeError(
            f"{op_name}: there is nothing to choose from in the shape {x.shape}.",
            fix="skip empty batches; ops.sequence_pool gives empty sequences a value.",
        ),
    )


def _total(op_name: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = _as_axes(op_name, x, axis)
    x = x if dtypes.is_float(x.dtype) else cast(x, dtypes.INT64)
    return _finish(op_name, _sum(x, axes=axes), axes, keepdims)


@replayed
def sum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, by default over everything. Integers and truth values give int64."""
    return _total("sum", as_tensor("sum", x), axis, keepdims)


@replayed
def mean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, by default over everything. The mean of no elements is 0."""
    (x,) = operands("mean", as_tensor("mean", x), floating=True)
    axes = _as_axes("mean", x, axis)
    count = size_max(product(x.shape[at] for at in axes), 1)
    return cast(_total("mean", widened(x), axes, keepdims) / count, x.dtype)


def _extreme(definition: OpDef, x: TensorLike, axis: Axes, keepdims: bool) -> Tensor:
    x = as_tensor(definition.name, x)
    axes = _as_axes(definition.name, x, axis)
    _require_something(definition.name, x, axes)
    return _finish(definition.name, definition(x, axes=axes), axes, keepdims)


@replayed
def max(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest element over `axis`, or NaN if there is one. Ties share the gradient."""
    return _extreme(_max, x, axis, keepdims)


@replayed
def min(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least element over `axis`, or NaN if there is one. Ties share the gradient."""
    return _extreme(_min, x, axis, keepdims)


@replayed
def any(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element over `axis` is true, or not zero."""
    return _total("any", cast(as_tensor("any", x), dtypes.BOOL), axis, keepdims) > 0


@replayed
def all(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element over `axis` is true, or not zero."""
    return _total("all", ~cast(as_tensor("all", x), dtypes.BOOL), axis, keepdims) == 0


def peak(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The maximum over `axes` (kept as size 1), or 0 if not finite: the shift before `exp`."""
    top = _max(stop_gradient(x), axes=axes)
    return where(isfinite(top), top, 0)


@replayed
def logsumexp(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) over `axis`, without overflow."""
    (x,) = operands("logsumexp", as_tensor("logsumexp", x), floating=True)
    axes = _as_axes("logsumexp", x, axis)
    wide = widened(x)
    top = peak(wide, axes)
    result = cast(log(_sum(exp(wide - top), axes=axes)) + top, x.dtype)
    return _finish("logsumexp", result, axes, keepdims)


@primitive("argmax")
def _argmax(x: Tensor, *, axis: int) -> Tensor:
    return Tensor.spec(dtypes.INT64, replaced(x.shape, axis, 1), x.lod if axis else None)


def _reversed_order(x: Tensor) -> Tensor:
    """Values that sort the other way round."""
    if dtypes.is_float(x.dtype):
        return -x
    return ~x if x.dtype.kind == "b" else -x - 1  # wraps around to the bitwise complement


def _first_greatest(op_name: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        flat = _first_greatest(op_name, reshaped(x, (product(x.shape),)), 0, False)
        return reshaped(flat, (1,) * x.ndim) if flag(op_name, "keepdims", keepdims) else flat
    (axis,) = _as_axes(op_name, x, whole_number(op_name, "axis", axis, None))
    if axis:
        require_rivals(op_name, x, _WITHIN[op_name])
    _require_something(op_name, x, [axis])
    return _finish(op_name, _argmax(x, axis=axis), [axis], keepdims)


@replayed
def argmax(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int64 index of the first greatest element (or NaN) along `axis`; by default, flat."""
    return _first_greatest("argmax", as_tensor("argmax", x), axis, keepdims)


@replayed
def argmin(x: TensorLike, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int64 index of the first least element (or NaN) along `axis`; by default, flat."""
    return _first_greatest("argmin", _reversed_order(as_tensor("argmin", x)), axis, keepdims)


@primitive("argsort")
def _argsort(x: Tensor, *, axis: int) -> Tensor:
    return Tensor.spec(dtypes.INT64, x.shape, x.lod if axis else None)


@api
def argsort(x: TensorLike, axis: int = -1, descending: bool = False) -> Tensor:
    """int64 indices that sort `x` along `axis`. Equal elements keep their order; NaN goes last."""
    x = stop_gradient(as_tensor("argsort", x))
    axis, descending = as_axis("argsort", axis, x.ndim), flag("argsort", "descending", descending)
    order = "x.min()), 1, descending=True" if descending else "x.max()), 1"
    within = f"ops.sequence_unpad(ops.argsort(ops.sequence_pad(x, {order}), x.lod)"
    require_within_sequences("argsort", x, axis, within)
    if axis:
        require_rivals("argsort", x, within)
    return _argsort(_reversed_order(x) if descending else x, axis=axis)


@compound("least_places")
def _least_places(x: Tensor, *, count: int) -> Tensor:
    """The first `count` indices of `argsort` along the last axis, which is at least that long."""
    return Tensor.spec(dtypes.INT64, (*x.shape[:-1], count), x.lod if x.ndim > 1 else None)


@_least_places.decomposition
def _sort_and_cut(x: Tensor, *, count: int) -> Tensor:
    return narrow(_argsort(x, axis=x.ndim - 1), 0, count, axis=x.ndim - 1)


@replayed
def top_k(x: TensorLike, k: int) -> tuple[Tensor, Tensor]:
    """The `k` greatest elements of `x` [..., n], greatest first, and their indices: [..., k]."""
    x, k = as_tensor("top_k", x), whole_number("top_k", "k", k)
    axis = as_axis("top_k", -1, x.ndim)
    require_within_sequences("top_k", x, axis, _WITHIN["top_k"])
    require_rivals("top_k", x, _WITHIN["top_k"])
    require(
        x.shape[axis] >= k,
        lambda: ShapeError(
            f"top_k: k is {k}, but the last axis of {x.shape} is shorter.", fix="ask for fewer."
        ),
    )
    indices = _least_places(_reversed_order(stop_gradient(x)), count=k)
    return along_last_axis(x, indices), indices


@primitive("cumsum")
def _cumsum(x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return Tensor.spec(x.dtype, x.shape, x.lod)


_cumsum.gradient(lambda g, y, x, axis, reverse: lambda: _cumsum(g, axis=axis, reverse=not reverse))


@replayed
def cumsum(x: TensorLike, axis: int = -1, reverse: bool = False) -> Tensor:
    """Running sums along `axis`, from its end if `reverse`."""
    x = as_tensor("cumsum", x)
    axis, reverse = as_axis("cumsum", axis, x.ndim), flag("cumsum", "reverse", reverse)
    within = f"ops.cumsum(ops.sequence_pad(x), 1{', reverse=True' if reverse else ''})"
    require_within_sequences("cumsum", x, axis, f"ops.sequence_unpad({within}, x.lod)")
    x = x if dtypes.is_float(x.dtype) else cast(x, dtypes.INT64)
    return _cumsum(x, axis=axis, reverse=reverse)
