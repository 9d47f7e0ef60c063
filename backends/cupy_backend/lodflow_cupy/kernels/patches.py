"""Windows on images: pooling, and the patches that make a convolution a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_cupy.kernels.table import fused
from lodflow_cupy.launching import FLOATS, INT64, CudaKernel
from lodflow_cupy.memory import Array, empty

_UNFOLD, _FOLD, _POOL, _POOL_BACKWARD = (
    CudaKernel("patches", name, FLOATS) for name in ("unfold", "fold", "pool", "pool_backward")
)
_WINDOWS_OVER = CudaKernel("patches", "windows_over", [INT64])

Pair = tuple[int, int]


def _geometry(
    images: Sequence[int], patches: Sequence[int], stride: Pair, dilation: Pair, before: Pair
) -> list[int]:
    axes = zip(images[2:], patches[1:3], patches[4:], stride, dilation, before, strict=True)
    return [*images[:2], *(number for axis in axes for number in axis)]


@fused("unfold")
def unfold(x: Array, *sizes: int, **steps: Pair) -> Array:
    shape = (x.shape[1], *sizes[:2], x.shape[0], *sizes[2:])
    return _UNFOLD.fill(x.dtype, shape, x, *_geometry(x.shape, shape, **steps))


@fused("fold")
def fold(patches: Array, *extents: int, **steps: Pair) -> Array:
    shape = (patches.shape[3], patches.shape[0], *extents)
    return _FOLD.fill(patches.dtype, shape, patches, *_geometry(shape, patches.shape, **steps))


def _windows_over(places: Array, extent: int) -> Array:
    return _WINDOWS_OVER.over(INT64, empty((extent, 2), INT64), extent, places, *places.shape)


def _pool_gradient(
    winners: Array | None, inputs: Any, outputs: Any, cotangents: Any, needs: Any, *, mode: str
) -> list[Array]:
    x, down, across = inputs
    height, width = x.shape[2:]
    axes = _windows_over(down, height), len(down), _windows_over(across, width), len(across)
    return [_POOL_BACKWARD.fill(x.dtype, x.shape, cotangents[0], winners, height, width, *axes)]


@fused("pool2d", gradient=_pool_gradient)
def pool2d(x: Array, down: Array, across: Array, *, mode: str, save: bool) -> tuple[Array, Any]:
    shape = (*x.shape[:2], len(down), len(across))
    winners = empty(shape, INT64) if mode == "max" else None
    axes = (down, *down.shape, across, *across.shape)
    return _POOL.fill(x.dtype, shape, winners, x, *x.shape[2:], *axes), winners
