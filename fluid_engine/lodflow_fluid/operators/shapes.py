"""Op types that rearrange, join, cut and pad dense axes.

XShape outputs only serve Fluid's own gradient ops, so they are left out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ShapeError
from lodflow_core.host import product, require, size_max, size_op
from lodflow_core.ir import Dim, Scalar, identical
from lodflow_core.primitives import (
    as_axis,
    as_shape,
    iota,
    move_axis,
    narrow,
    pad,
    require_shape,
    reshaped,
    stretch,
    subject,
    take,
)
from lodflow_core.tensor import Tensor
from lodflow_fluid.host_tensors import HostTensor
from lodflow_fluid.op_table import Long, operator
from lodflow_fluid.operators._dense import (
    as_matrix,
    axis_from,
    bare,
    in_shape,
    lod_if_rows_stay,
    require_count,
    require_one_dtype,
    rows_of,
    sizes_from,
)
from lodflow_ops import functional as ops


def _with_older_form(name: str, **options: Any) -> Callable[[Any], Any]:
    """Register NAME2, and NAME, which older models use and which has no XShape."""

    def register(translate: Any) -> Any:
        operator(name, **options)(translate)
        return operator(name + "2", outputs="Out XShape", **options)(translate)

    return register


@size_op("resolved_size")
def _resolved_size(axis: int, rank: int, *sizes: int) -> int:
    """One size of a shape that was computed in the program, where 0 and -1 may stand anywhere."""
    have, asked = sizes[:rank], sizes[rank:]
    want = [have[at] if size == 0 and at < rank else size for at, size in enumerate(asked)]
    if want[axis] != -1:
        return want[axis]
    return int(product(have)) // max(-int(product(want)), 1) if want.count(-1) == 1 else -1


@_with_older_form("reshape")
def _reshape(
    X: Tensor,
    Shape: Tensor | None = None,
    ShapeTensor: Sequence[Tensor] = (),
    *,
    shape: Sequence[int] = (),
) -> Tensor:
    sizes = sizes_from("reshape", shape, None if ShapeTensor else Shape, ShapeTensor)
    copied = {axis for axis, size in enumerate(shape) if size == 0 and ShapeTensor}
    sizes = [
        X.shape[axis] if (identical(size, 0) or axis in copied) and axis < X.ndim else size
        for axis, size in enumerate(sizes)
    ]
    # A size that comes from data may turn out to be 0 or -1; one from `layers.shape` is as it is.
    measured = {axis for axis, part in enumerate(ShapeTensor) if isinstance(part, HostTensor)}
    sizes = [
        _resolved_size(axis, X.ndim, *X.shape, *sizes)
        if isinstance(size, Scalar)
        and axis not in measured
        and not any(size is own for own in X.shape)
        else size
        for axis, size in enumerate(sizes)
    ]
    # Fluid passes no LoD on where it learns a size only from a list of tensors.
    return in_shape(bare(X) if ShapeTensor else X, ops.reshape(bare(X), sizes).shape)


@_with_older_form("squeeze")
def _squeeze(X: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    """Without `axes`, a size that varies stays: a batch of one must not change the rank."""
    dropped = {as_axis("squeeze", axis, X.ndim) for axis in axes}
    for axis in dropped:
        ops.squeeze(bare(X), axis)  # checks the size
    dropped = dropped or {axis for axis, size in enumerate(X.shape) if identical(size, 1)}
    return in_shape(X, tuple(size for axis, size in enumerate(X.shape) if axis not in dropped))


@_with_older_form("unsqueeze")
def _unsqueeze(
    X: Tensor,
    AxesTensor: Tensor | None = None,
    AxesTensorList: Sequence[Tensor] = (),
    *,
    axes: Sequence[int] = (),
) -> Tensor:
    shape = list(X.shape)
    for axis in axes or sizes_from("unsqueeze", (), AxesTensor, AxesTensorList):
        shape.insert(as_axis("unsqueeze", int(axis), len(shape) + 1), 1)
    return in_shape(X if axes else bare(X), tuple(shape))


@_with_older_form("flatten")
def _flatten(X: Tensor, *, axis: int = 1) -> Tensor:
    if not 0 <= axis <= X.ndim:
        raise ShapeError(
            f"flatten: the shape {X.shape} cannot be cut before axis {axis}.",
            fix=f"give an axis from 0 to {X.ndim}.",
        )
    return in_shape(X, as_matrix(X, axis).shape)


@_with_older_form("transpose")
def _transpose(X: Tensor, *, axis: Sequence[int] = ()) -> Tensor:
    return ops.transpose(bare(X), list(axis))


@operator("concat")
def _concat(X: Sequence[Tensor], AxisTensor: Tensor | None = None, *, axis: int = 0) -> Tensor:
    first = X[0]
    require_one_dtype("concat", *X)
    axis = as_axis("concat", axis_from("concat", axis, AxisTensor), first.ndim)
    if axis:
        joined = ops.concat([bare(x) for x in X], axis)
        return joined if first.lod is None else rows_of(first, joined)
    has_lods = all(x.lod is not None for x in X)
    return ops.concat(list(X) if has_lods else [bare(x) for x in X])


@operator("split")
def _split(
    X: Tensor,
    AxisTensor: Tensor | None = None,
    SectionsTensorList: Sequence[Tensor] = (),
    *,
    sections: Sequence[int] = (),
    num: int = 0,
    axis: int = 0,
) -> list[Tensor]:
    axis = as_axis("split", axis_from("split", axis, AxisTensor), X.ndim)
    sizes = sizes_from("split", sections, None, SectionsTensorList)
    if not sizes:
        return ops.split(X, num, axis)
    free = [at for at, size in enumerate(sizes) if identical(size, -1)]
    if len(free) > 1:
        raise ArgumentError("split: several sections are -1.", fix="leave at most one size open.")
    if free:
        sizes[free[0]] = size_max(X.shape[axis] - sum(sizes) - 1, 0)
    return ops.split(X, sizes, axis)


@operator("stack", outputs="Y")
def _stack(X: Sequence[Tensor], *, axis: int = 0) -> Tensor:
    require_one_dtype("stack", *X)
    for x in X[1:]:
        require_shape("stack", "an input", x, X[0].shape, "pad them, or use layers.concat.")
    stacked = ops.stack([bare(x) for x in X], axis)
    return rows_of(X[0], stacked) if axis % stacked.ndim else stacked


@operator("unstack", outputs="Y")
def _unstack(X: Tensor, *, axis: int = 0, num: int = 1) -> list[Tensor]:
    axis = as_axis("unstack", axis, X.ndim)
    require(
        X.shape[axis] == num,
        lambda: ShapeError(
            f"unstack: axis {axis} of the shape {X.shape} does not have {num} entries.",
            fix="set num to the size of that axis.",
        ),
    )
    shape = (*X.shape[:axis], *X.shape[axis + 1 :]) or (1,)
    return [reshaped(narrow(X, at, 1, axis=axis), shape) for at in range(num)]


def _tiled(x: Tensor, times: Sequence[Dim]) -> Tensor:
    apart: list[Dim] = []
    repeated: list[Dim] = []
    for count, size in zip(times, x.shape, strict=True):
        if not identical(count, 1):
            apart.append(1)
            repeated.append(count)
        if not identical(size, 1):
            apart.append(size)
            repeated.append(size)
    shape = tuple(count * size for count, size in zip(times, x.shape, strict=True))
    result = reshaped(stretch(reshaped(x, tuple(apart)), tuple(repeated)), shape)
    return rows_of(x, result) if identical(times[0], 1) else result


@operator("expand")
def _expand(
    X: Tensor,
    ExpandTimes: Tensor | None = None,
    expand_times_tensor: Sequence[Tensor] = (),
    *,
    expand_times: Sequence[int] = (),
) -> Tensor:
    times = sizes_from("expand", expand_times, ExpandTimes, expand_times_tensor)
    require_count("expand", "expand_times", times, X.ndim, f"one for each axis of {X.shape}")
    is_fixed = ExpandTimes is None and list(expand_times[:1]) == [1]
    return _tiled(X if is_fixed else bare(X), as_shape("expand", times))


@operator("expand_as")
def _expand_as(X: Tensor, target_tensor: Tensor) -> Tensor:
    target = target_tensor.shape

    def error() -> ShapeError:
        return ShapeError(
            f"expand_as: the shape {X.shape} cannot be repeated to {target}.",
            fix="give x as many axes as the target, with sizes that divide the target's.",
        )

    require(X.ndim == len(target), error)
    times = []
    for have, want in zip(X.shape, target, strict=True):
        count = 1 if identical(have, want) else want // size_max(have, 1)
        require(count * have == want, error)
        times.append(count)
    return reshaped(_tiled(bare(X), times), target)


def taken_along(x: Tensor, places: Tensor, axis: int) -> Tensor:
    """The entries of an axis at `places` [n], which are known to exist. The LoD is dropped."""
    return move_axis(take(move_axis(bare(x), axis, 0), places), 0, axis)


def _reversed(op_name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in {as_axis(op_name, axis, x.ndim) for axis in axes}:
        x = taken_along(x, x.shape[axis] - 1 - iota(x.shape[axis]), axis)
    return bare(x)


@operator("reverse")
def _reverse(X: Tensor, *, axis: Sequence[int] = ()) -> Tensor:
    return _reversed("reverse", X, axis)


@operator("flip")
def _flip(X: Tensor, *, dims: Sequence[int] = ()) -> Tensor:
    return rows_of(X, _reversed("flip", X, dims))


@operator("roll")
def _roll(X: Tensor, *, shifts: Sequence[Long] = (), dims: Sequence[Long] = ()) -> Tensor:
    require_count("roll", "shifts", shifts, len(dims), "one shift for each of dims")
    x = X
    for shift, listed in zip(shifts, dims, strict=True):
        axis = as_axis("roll", listed, x.ndim)
        x = taken_along(x, (iota(x.shape[axis]) - shift) % x.shape[axis], axis)
    return rows_of(X, x)


def padded(x: Tensor, axis: int, before: Dim, after: Dim, value: float) -> Tensor:
    """`x`, without its LoD, with `value` before and after the entries of `axis`."""
    if identical(before, 0) and identical(after, 0):
        return bare(x)
    size = x.shape[axis]
    result = pad(bare(x), before, before + size + after, axis=axis)
    if value == 0:
        return result
    places = reshaped(iota(result.shape[axis]), (result.shape[axis], *(1,) * (x.ndim - axis - 1)))
    fill = value if x.dtype.kind == "f" else int(value)
    return ops.where((places >= before) & (places < before + size), result, fill)


@operator("pad")
def _pad(X: Tensor, *, paddings: Sequence[int] = (), pad_value: float = 0.0) -> Tensor:
    require_count("pad", "paddings", paddings, 2 * X.ndim, f"two for each axis of {X.shape}")
    widths, x = [whole_number("pad", "a padding", each) for each in paddings], X
    for axis in range(X.ndim):
        x = padded(x, axis, widths[2 * axis], widths[2 * axis + 1], pad_value)
    return x if any(widths[:2]) else rows_of(X, x)


@operator("pad_constant_like")
def _pad_constant_like(X: Tensor, Y: Tensor, *, pad_value: float = 0.0) -> Tensor:
    def error() -> ShapeError:
        return ShapeError(
            f"pad_constant_like: {subject(Y, 'y')}, of shape {Y.shape}, cannot be padded to "
            f"{X.shape}.",
            fix="give x as many axes as y, and none shorter.",
        )

    require(X.ndim == Y.ndim, error)
    y = Y
    for axis, (want, have) in enumerate(zip(X.shape, Y.shape, strict=True)):
        require(want >= have, error)
        y = padded(y, axis, 0, 0 if identical(want, have) else want - have, pad_value)
    return lod_if_rows_stay(X, reshaped(y, X.shape))
