"""Image patches, which turn a convolution into a matrix product."""

from __future__ import annotations

from collections.abc import Sequence

from lodflow_cupy.kernels.table import fused
from lodflow_cupy.launcher import FLOATS, CudaKernel
from lodflow_cupy.memory import Array

_UNFOLD, _FOLD = (CudaKernel("patches", name, FLOATS) for name in ("unfold", "fold"))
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
def fold(patches: Array, *image_size: int, **steps: Pair) -> Array:
    shape = (patches.shape[3], patches.shape[0], *image_size)
    return _FOLD.fill(patches.dtype, shape, patches, *_geometry(shape, patches.shape, **steps))
