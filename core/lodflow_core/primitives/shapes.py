"""Ops that rearrange dense axes. The LoD stays as long as the rows do."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from lodflow_core.base.arguments import whole_number
from lodflow_core.base.thread_state import context
from lodflow_core.dispatch.replay import replayed, replayed_if_dense
from lodflow_core.errors import ArgumentError, ArgumentTypeError, ShapeError
from lodflow_core.host import index_maps
from lodflow_core.host.sizes import merge_lods, product, require, same_size, size_max, stretches_to
from lodflow_core.ir.graph import Op
from lodflow_core.ir.registry import primitive
from lodflow_core.ir.values import AnyLoD, Dim, Scalar, Shape, identical, same_shape
from lodflow_core.plugins.discovery import current_backend
from lodflow_core.primitives.axis_checks import require_last_is_not_rows
from lodflow_core.primitives.inputs import (
    as_axis,
    as_shape,
    as_sizes,
    as_tensor,
    operand,
    require_shape,
)
from lodflow_core.primitives.promotion import operands
from lodflow_core.tensor import ShapeLike, Tensor, TensorLike
from lodflow_core.tracing.builder import snapshot, view


def replaced(shape: Shape, axis: int, size: Dim) -> Shape:
    """`shape` with `size` at `axis`."""
    return (*shape[:axis], size, *shape[axis + 1 :])


@primitive("reshape", aliases=True)
def _reshape(x: Tensor, *shape: Dim) -> Tensor:
    return Tensor.spec(x.dtype, shape)


_reshape.gradient(lambda g, y, x, *shape: lambda: reshaped(g, x.shape))


def reshaped(x: Tensor, shape: Shape, lod: AnyLoD | None = None) -> Tensor:
    """`reshape` for a shape that is known to fit."""
    if same_shape(x._shape, shape):
        return view(x, shape, lod)
    return _reshape(x, *shape) if lod is None else view(_reshape(x, *shape), shape, lod)


def _cancel(have: Sequence[Dim], want: Sequence[Dim]) -> tuple[list[Dim], list[Dim]]:
    """Both lists without the sizes that they share."""
    left, right = list(have), []
    for size in want:
        at = next((at for at, other in enumerate(left) if identical(size, other)), None)
        if at is None:
            right.append(size)
        else:
            del left[at]
    return left, right


def _keeps_rows(have: Shape, want: Shape) -> bool:
    """Whether a reshape keeps axis 0. It compares the size of a row, as the count may be traced."""
    if not have or not want:
        return False
    if not any(identical(size, -1) for size in want[1:]):
        old, new = product(have[1:]), product(want[1:])
        if identical(want[0], -1):
            return identical(old, new)
        if isinstance(old, int) and isinstance(new, int) and (old or new):
            return old == new
    return identical(want[0], have[0])


@replayed_if_dense
def reshape(x: TensorLike, shape: ShapeLike) -> Tensor:
    """The elements of `x` in another `shape`, of which one size may be -1.

    The LoD stays if a row keeps its size. To make sure of that with -1 at a later axis, give
    `x.shape[0]` itself as the first size.
    """
    x, sizes = as_tensor("reshape", x), list(as_shape("reshape", shape, -1))
    asked = tuple(sizes)
    free = [axis for axis, size in enumerate(sizes) if identical(size, -1)]

    def error() -> ShapeError:
        return ShapeError(
            f"reshape: the shape {x.shape} cannot become {asked}.",
            fix="keep the number of elements; at most one size may be -1.",
        )

    require(len(free) <= 1, error)
    keeps_rows = _keeps_rows(x.shape, asked)
    if free == [0] and keeps_rows:
        sizes[0] = x.shape[0]
    elif free:
        left, right = _cancel(x.shape, [size for size in sizes if not identical(size, -1)])
        total, known = product(left), product(right)
        if not identical(known, 1):
            require((known > 0) & (total % size_max(known, 1) == 0), error)
        sizes[free[0]] = total if identical(known, 1) else total // known
    else:
        for size in sizes:
            if isinstance(size, Scalar):
                require(size >= 0, error)
        require(product(x.shape) == product(sizes), error)
    if keeps_rows and x.lod is not None:
        return reshaped(x, (x.shape[0], *sizes[1:]), x.lod)
    return snapshot(reshaped(x, tuple(sizes)))


@replayed
def unsqueeze(x: TensorLike, axis: int) -> Tensor:
    """`x` with a new axis of size 1 at `axis`."""
    x = as_tensor("unsqueeze", x)
    axis = as_axis("unsqueeze", axis, x.ndim + 1)
    return reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:]), x.lod if axis else None)


@replayed
def squeeze(x: TensorLike, axis: int) -> Tensor:
    """`x` without `axis`, which must have size 1."""
    x = as_tensor("squeeze", x)
    axis = as_axis("squeeze", axis, x.ndim)
    require(
        x.shape[axis] == 1,
        lambda: ShapeError(
            f"squeeze: axis {axis} of the shape {x.shape} is not of size 1.",
            fix="index or reduce that axis instead.",
        ),
    )
    return reshaped(x, (*x.shape[:axis], *x.shape[axis + 1 :]), x.lod if axis else None)


@primitive("transpose", aliases=True)
def _transpose(x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    return Tensor.spec(x.dtype, tuple(x.shape[axis] for axis in axes), None if axes[0] else x.lod)


_transpose.gradient(
    lambda g, y, x, axes: lambda: transpose(g, [*map(axes.index, range(len(axes)))])
)


@replayed
def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """`x` with its axes in the order `axes`; by default reversed."""
    x = as_tensor("transpose", x)
    given = range(x.ndim)[::-1] if axes is None else axes if isinstance(axes, Sequence) else [axes]
    order = tuple(as_axis("transpose", axis, x.ndim) for axis in given)
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(
            f"transpose: {axes} is not an order of the axes of the shape {x.shape}.",
            fix="name each axis once.",
        )
    return snapshot(x if order == tuple(range(x.ndim)) else _transpose(x, axes=order))


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    """`x` with the axis `source` moved to the position `target`."""
    if source == target:  # `transpose` would copy a parameter
        return x
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return transpose(x, order)


@primitive("broadcast_to", aliases=True)
def _broadcast_to(x: Tensor, *shape: Dim) -> Tensor:
    return Tensor.spec(x.dtype, shape)


_broadcast_to.gradient(lambda g, y, x, *shape: lambda: sum_to(g, x.shape))


def stretch(x: Tensor, shape: Shape) -> Tensor:
    """`broadcast_to` for a shape that is known to fit."""
    return x if same_shape(x.shape, shape) else _broadcast_to(x, *shape)


def _can_stretch(shape: Shape, target: Shape) -> Any:
    fits: Any = len(shape) <= len(target)
    for have, want in zip(shape[::-1], target[::-1] if fits else (), strict=False):
        if not (identical(have, 1) or identical(have, want)):
            fits = fits & stretches_to(have, want)
    return fits


def stretchable(op_name: str, name: str, value: TensorLike, like: Tensor) -> Tensor:
    """An argument as a tensor with the type of `like`, checked to broadcast to its shape."""
    value = operand(op_name, value, like.dtype)
    require(
        _can_stretch(value.shape, like.shape),
        lambda: ShapeError(
            f"{op_name}: {name} has the shape {value.shape}, which cannot stretch to {like.shape}.",
            fix="give one number, or sizes that are equal or 1, counting from the last axis.",
        ),
    )
    return value


@replayed_if_dense
def broadcast_to(x: TensorLike, shape: ShapeLike) -> Tensor:
    """`x` repeated along new leading axes and axes of size 1, to `shape`.

    Without new axes the LoD stays, so its rows do not stretch.
    """
    x, sizes = as_tensor("broadcast_to", x, dense=True), as_shape("broadcast_to", shape)
    fits, keeps_rows = _can_stretch(x.shape, sizes), x.lod is not None and x.ndim == len(sizes)
    require(
        fits & (x.shape[0] == sizes[0]) if keeps_rows else fits,
        lambda: ShapeError(
            f"broadcast_to: the shape {x.shape} cannot stretch to {sizes}.",
            fix="only sizes of 1 stretch, counting from the last axis, and never rows under a LoD.",
        ),
    )
    sizes = replaced(sizes, 0, x.shape[0]) if keeps_rows else sizes
    return snapshot(view(stretch(x, sizes), sizes, x.lod if keeps_rows else None))


@primitive("sum_to", aliases=True)
def _sum_to(x: Tensor, *shape: Dim) -> Tensor:
    return Tensor.spec(x.dtype, shape)


_sum_to.gradient(lambda g, y, x, *shape: lambda: stretch(g, x.shape))


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo broadcasting: sum over the axes along which `shape` would stretch to that of `x`."""
    return x if x._shape is shape or same_shape(x._shape, shape) else _sum_to(x, *shape)


@primitive("narrow", aliases=True)
def narrow(x: Tensor, start: Dim, size: Dim, *, axis: int) -> Tensor:
    """`size` entries of an axis from `start`, which are known to exist."""
    return Tensor.spec(x._dtype, replaced(x._shape, axis, size), x._lod if axis else None)


@primitive("widen")
def pad(x: Tensor, start: Dim, size: Dim, *, axis: int) -> Tensor:
    """`x` placed at `start` in an axis of `size` zeros: the reverse of `narrow`."""
    return Tensor.spec(x._dtype, replaced(x._shape, axis, size), x._lod if axis else None)


narrow.gradient(lambda g, y, x, start, size, axis: lambda: pad(g, start, x.shape[axis], axis=axis))
pad.gradient(lambda g, y, x, start, size, axis: lambda: narrow(g, start, x.shape[axis], axis=axis))


def _concat_vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    axis = op.attrs["axis"]
    sizes = [x.shape[axis] for x in op.inputs]
    return [
        narrow(cotangents[0], start, size, axis=axis) if needed else None
        for start, size, needed in zip(accumulate(sizes, initial=0), sizes, needs, strict=False)
    ]


@primitive("concat", vjp=_concat_vjp)
def _concat(*parts: Tensor, axis: int) -> Tensor:
    def error() -> ShapeError:
        return ShapeError(
            f"concat: the shapes {' and '.join(str(x.shape) for x in parts[:6])}"
            f"{' and more' if len(parts) > 6 else ''} cannot be joined along axis {axis}.",
            fix="make all other axes equal.",
        )

    if axis:
        lod = None
        for x in parts:
            lod = lod if x._lod is None else merge_lods("concat", lod, x._lod)
    elif (lods := [x._lod for x in parts]).count(None) == len(lods):
        lod = None
    else:
        index_maps.require_one_depth("concat", [0 if lod is None else lod.depth for lod in lods])
        lod = index_maps.joined_lods(*lods)
    shape = list(parts[0]._shape)
    for x in parts[1:]:
        require(len(x._shape) == len(shape), error)
        for at, size in enumerate(x._shape):
            if at == axis:
                shape[at] += size
            elif size is not shape[at]:
                shape[at] = same_size(shape[at], size, error)
    return Tensor.spec(parts[0]._dtype, tuple(shape), lod)


def tensor_list(op_name: str, tensors: Any) -> list[Tensor]:
    """Check a non-empty list of tensors, and promote them to one type."""
    if not isinstance(tensors, (list, tuple)):
        raise ArgumentTypeError(
            f"{op_name}: the first argument is a {type(tensors).__name__}, not a list of tensors.",
            fix=f"write {op_name}([a, b]).",
        )
    if not tensors:
        raise ArgumentError(f"{op_name}: the list is empty.", fix="pass at least one tensor.")
    return operands(
        op_name, *[as_tensor(op_name, x) if isinstance(x, list) else x for x in tensors]
    )


@replayed
def concat(tensors: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors along `axis`. Along axis 0 their sequences follow one another."""
    parts = tensor_list("concat", tensors)
    given, axis = axis, as_axis("concat", axis, parts[0].ndim)
    if given == -1 and axis == 0 and len(parts) > 1 and parts[0].lod is not None:
        raise ArgumentError(
            "concat: the last axis is that of the rows, so whole batches would follow one another.",
            fix="use ops.sequence_concat to join sequence i of each, or axis=0 to join batches.",
        )
    return snapshot(parts[0] if len(parts) == 1 else _concat(*parts, axis=axis))


@replayed
def stack(tensors: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new `axis`."""
    first, *others = parts = tensor_list("stack", tensors)
    axis = as_axis("stack", axis, first.ndim + 1)
    for x in others:
        require_shape(
            "stack", "an input", x, first.shape, "pad them, or join them with ops.concat."
        )
    return concat([unsqueeze(x, axis) for x in parts], axis)


@replayed
def split(x: TensorLike, sections: int | Sequence[Any], axis: int = -1) -> list[Tensor]:
    """Cut `x` along `axis` into so many equal parts, or into parts of the listed sizes."""
    x = as_tensor("split", x)
    given, axis = axis, as_axis("split", axis, x.ndim)
    require_last_is_not_rows("split", x, given, "ops.sequence_slice(x, start, length)")
    total = x.shape[axis]
    if type(sections) is not int and isinstance(sections, Sequence):
        sizes = as_sizes("split", sections)
    else:
        sizes = (total // (count := whole_number("split", "sections", sections, 1)),) * count
    starts = list(accumulate(sizes, initial=0))
    require(
        starts[-1] == total,
        lambda: ShapeError(
            f"split: axis {axis} of the shape {x.shape} cannot be cut into {sections}.",
            fix="the parts must add up to the size of the axis.",
        ),
    )
    return [narrow(x, start, size, axis=axis) for start, size in zip(starts, sizes, strict=False)]


_MAX_COMPILED_PARTS = 64


def concat_steps(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """`concat`, in chunks if need be: XLA's compile time is quadratic in the parts."""
    if context.builder is None and current_backend().device.compiles:
        while len(parts) > _MAX_COMPILED_PARTS:
            starts = range(0, len(parts), _MAX_COMPILED_PARTS)
            parts = [concat(parts[start : start + _MAX_COMPILED_PARTS], axis) for start in starts]
    return concat(parts, axis)
