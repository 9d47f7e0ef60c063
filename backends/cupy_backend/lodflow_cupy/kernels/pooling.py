"""Pooling over windows of images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_cupy.kernels.table import fused
from lodflow_cupy.launcher import FLOATS, INT64, CudaKernel
from lodflow_cupy.memory import Array, empty

_POOL, _POOL_BACKWARD = (CudaKernel("pooling", name, FLOATS) for name in ("pool", "pool_backward"))
_WINDOWS_OVER = CudaKernel("pooling", "windows_over", [INT64])


def _windows_over(places: Array, length: int) -> Array:
    return _WINDOWS_OVER.over(INT64, empty((length, 2), INT64), length, places, *places.shape)


def _pool_gradient(
    winners: Array | None,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    mode: str,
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
