"""Reshaping, transposing, slicing and joining. Every result is C-contiguous."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lodflow_cupy.kernels.table import primitive
from lodflow_cupy.launcher import ALL_TYPES, CudaKernel, Table, tablefuls
from lodflow_cupy.memory import Array, address, duplicate, empty

_RESTRIDE, _JOIN, _WIDEN = (
    CudaKernel("layout", name, ALL_TYPES) for name in ("restride", "join", "widen")
)
_MAX_AXES = 6

primitive("copy")(duplicate)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _merged(shape: Sequence[int], strides: Sequence[int]) -> list[list[int]]:
    """[size, stride] for the fewest axes that visit the same elements, innermost first."""
    axes: list[list[int]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1][0] *= size
        elif size != 1:
            axes.append([size, stride])
    return axes


def _restride_into(out: Array, x: Array, start: int, axes: list[list[int]]) -> None:
    if len(axes) > _MAX_AXES:
        count, stride = axes[-1]
        for at in range(count):
            _restride_into(out.reshape(count, -1)[at], x, start + at * stride, axes[:-1])
        return
    *inner, (_, last_stride) = axes + [[1, 0]] * (_MAX_AXES - len(axes))
    numbers = [number for axis in inner for number in axis]
    _RESTRIDE.over(x.dtype, out, out.size, x, start, *numbers, last_stride)


def _strided(x: Array, shape: tuple[int, ...], strides: Sequence[int], start: int = 0) -> Array:
    """The elements of `x` at those strides; a view if they lie side by side."""
    count = math.prod(shape)
    if count == 0:
        return empty(shape, x.dtype)
    axes = _merged(shape, strides)
    if axes in ([], [[count, 1]]):
        return (x if count == x.size else x.reshape(-1)[start : start + count]).reshape(shape)
    out = empty(shape, x.dtype)
    _restride_into(out, x, start, axes)
    return out


@primitive("reshape")
def reshape(x: Array, *shape: int) -> Array:
    return x.reshape(shape)


@primitive("transpose")
def transpose(x: Array, *, axes: Sequence[int]) -> Array:
    shape, strides = x.shape, _strides(x.shape)
    return _strided(x, tuple(shape[axis] for axis in axes), [strides[axis] for axis in axes])


@primitive("broadcast_to")
def broadcast_to(x: Array, *shape: int) -> Array:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    strides = [0 if size == 1 else stride for size, stride in zip(own, _strides(own), strict=True)]
    return _strided(x, shape, strides)


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


@primitive("narrow")
def narrow(x: Array, start: int, size: int, *, axis: int) -> Array:
    if axis == 0:
        return x[start : start + size]
    strides = _strides(x.shape)
    return _strided(x, _resized(x.shape, axis, size), strides, start * strides[axis])


@primitive("widen")
def pad(x: Array, start: int, size: int, *, axis: int) -> Array:
    shape, inner = x.shape, math.prod(x.shape[axis + 1 :])
    wide = _resized(shape, axis, size)
    return _WIDEN.fill(x.dtype, wide, size * inner, x, start * inner, shape[axis] * inner)


@primitive("concat")
def concat(*parts: Array, axis: int) -> Array:
    if len(runs := tablefuls(parts, 3)) > 1:
        return concat(*(concat(*run, axis=axis) for run in runs), axis=axis)
    shape, dtype = parts[0].shape, parts[0].dtype
    inner, size = math.prod(shape[axis + 1 :]), 0
    words: list[int] = []
    for part in parts:
        words += size * inner, part.shape[axis] * inner, address(part)
        size += part.shape[axis]
    return _JOIN.fill(dtype, _resized(shape, axis, size), size * inner, Table.of(words), len(parts))
