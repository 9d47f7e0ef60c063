"""Softmax and its cross-entropy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_core.backend import LoD
from lodflow_cupy.kernels import tiles
from lodflow_cupy.kernels.table import fused
from lodflow_cupy.launcher import FLOATS, CudaKernel
from lodflow_cupy.memory import Array, empty

_SOFTMAX, _SOFTMAX_BACKWARD, _LOSS, _LOSS_BACKWARD = (
    CudaKernel("softmax", name, FLOATS)
    for name in ("softmax", "softmax_backward", "cross_entropy", "cross_entropy_backward")
)


def _softmax(x: Array, tiling: tiles.Tiling, logarithm: bool = False) -> Array:
    out = empty(x.shape, x.dtype)
    tiling.launch(_SOFTMAX, x.dtype, out, x, int(logarithm))
    return out


fused("softmax")(lambda x: _softmax(x, tiles.along_rows(x)))
fused("log_softmax")(lambda x: _softmax(x, tiles.along_rows(x), logarithm=True))


def _segment_softmax_gradient(
    tiling: tiles.Tiling,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
) -> list[Array]:
    (y,) = outputs
    out = empty(y.shape, y.dtype)
    tiling.launch(_SOFTMAX_BACKWARD, y.dtype, out, cotangents[0], y)
    return [out]


@fused("segment_softmax", gradient=_segment_softmax_gradient)
def segment_softmax(x: Array, lod: LoD, *, save: bool) -> tuple[Array, tiles.Tiling]:
    tiling = tiles.in_sequences(x, lod)
    return _softmax(x, tiling), tiling


def _cross_entropy_gradient(
    saved: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    smoothing: float,
) -> list[Array]:
    x, labels = inputs
    arguments = (cotangents[0], saved, x, labels, x.shape[1], float(smoothing))
    return [_LOSS_BACKWARD.fill(x.dtype, x.shape, *arguments)]


@fused("softmax_cross_entropy", gradient=_cross_entropy_gradient)
def cross_entropy(x: Array, labels: Array, *, smoothing: float, save: bool) -> tuple[Array, Array]:
    losses, saved = empty(x.shape[:1], x.dtype), empty((len(x), 2), x.dtype)
    tiles.along_rows(x).launch(_LOSS, x.dtype, losses, saved, x, labels, float(smoothing))
    return losses, saved
