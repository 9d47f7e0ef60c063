"""Softmax, its cross-entropy, and layer norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_core.backend import LoD
from lodflow_cupy.kernels import walks
from lodflow_cupy.kernels.reductions import sum_rows
from lodflow_cupy.kernels.table import fused
from lodflow_cupy.launching import FLOATS, CudaKernel
from lodflow_cupy.memory import Array, empty

_SOFTMAX, _SOFTMAX_BACKWARD, _LOSS, _LOSS_BACKWARD = (
    CudaKernel("normalising", name, FLOATS)
    for name in ("softmax", "softmax_backward", "cross_entropy", "cross_entropy_backward")
)
_NORM, _NORM_BACKWARD, _NORM_SUMS = (
    CudaKernel("normalising", name, FLOATS)
    for name in ("layer_norm", "layer_norm_backward", "layer_norm_sums")
)


def _softmax(x: Array, walk: walks.Walk, logarithm: bool = False) -> Array:
    out = empty(x.shape, x.dtype)
    walk.launch(_SOFTMAX, x.dtype, out, x, int(logarithm))
    return out


fused("softmax")(lambda x: _softmax(x, walks.along_rows(x)))
fused("log_softmax")(lambda x: _softmax(x, walks.along_rows(x), logarithm=True))


def _segment_softmax_gradient(
    walk: walks.Walk, inputs: Any, outputs: Sequence[Array], cotangents: Any, needs: Any
) -> list[Array]:
    (y,) = outputs
    out = empty(y.shape, y.dtype)
    walk.launch(_SOFTMAX_BACKWARD, y.dtype, out, cotangents[0], y)
    return [out]


@fused("segment_softmax", gradient=_segment_softmax_gradient)
def segment_softmax(x: Array, lod: LoD, *, save: bool) -> tuple[Array, walks.Walk]:
    walk = walks.in_sequences(x, lod)
    return _softmax(x, walk), walk


def _cross_entropy_gradient(
    kept: Array, inputs: Any, outputs: Any, cotangents: Any, needs: Any, *, smoothing: float
) -> list[Array]:
    x, labels = inputs
    arguments = (cotangents[0], kept, x, labels, x.shape[1], float(smoothing))
    return [_LOSS_BACKWARD.fill(x.dtype, x.shape, *arguments)]


@fused("softmax_cross_entropy", gradient=_cross_entropy_gradient)
def cross_entropy(x: Array, labels: Array, *, smoothing: float, save: bool) -> tuple[Array, Array]:
    losses, kept = empty(x.shape[:1], x.dtype), empty((len(x), 2), x.dtype)
    walks.along_rows(x).launch(_LOSS, x.dtype, losses, kept, x, labels, float(smoothing))
    return losses, kept


def _layer_norm_gradient(
    kept: Array, inputs: Any, outputs: Any, cotangents: Any, needs: Any, *, epsilon: float
) -> list[Array | None]:
    (x, scale, _), (g,) = inputs, cotangents
    found: list[Array | None] = [None] * 3
    if needs[0]:
        found[0] = empty(x.shape, x.dtype)
        walks.along_rows(x).launch(_NORM_BACKWARD, x.dtype, found[0], g, kept, x, scale)
    if needs[1] or needs[2]:
        walk = walks.in_pieces(1, *x.shape)
        sums = [empty((walk.pieces, x.shape[1]), x.dtype) for _ in range(2)]
        walk.launch(_NORM_SUMS, x.dtype, *sums, g, kept, x)
        found[1:] = map(sum_rows, sums)
    return found


@fused("layer_norm", gradient=_layer_norm_gradient)
def layer_norm(
    x: Array, scale: Array | None, shift: Array | None, *, epsilon: float, save: bool
) -> tuple[Array, Array]:
    out, kept = empty(x.shape, x.dtype), empty((len(x), 2), x.dtype)
    walks.along_rows(x).launch(_NORM, x.dtype, out, kept, x, scale, shift, float(epsilon))
    return out, kept
