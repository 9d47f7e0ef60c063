"""Layer normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_cupy.kernels import tiles
from lodflow_cupy.kernels.reductions import sum_rows
from lodflow_cupy.kernels.table import fused
from lodflow_cupy.launcher import FLOATS, CudaKernel
from lodflow_cupy.memory import Array, empty

_NORM, _NORM_BACKWARD, _NORM_SUMS = (
    CudaKernel("layer_norm", name, FLOATS)
    for name in ("layer_norm", "layer_norm_backward", "layer_norm_sums")
)


def _layer_norm_gradient(
    saved: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    epsilon: float,
) -> list[Array | None]:
    (x, scale, _), (g,) = inputs, cotangents
    found: list[Array | None] = [None] * 3
    if needs[0]:
        found[0] = empty(x.shape, x.dtype)
        tiles.along_rows(x).launch(_NORM_BACKWARD, x.dtype, found[0], g, saved, x, scale)
    if needs[1] or needs[2]:
        tiling = tiles.in_pieces(1, *x.shape)
        sums = [empty((tiling.pieces, x.shape[1]), x.dtype) for _ in range(2)]
        tiling.launch(_NORM_SUMS, x.dtype, *sums, g, saved, x)
        found[1:] = map(sum_rows, sums)
    return found


@fused("layer_norm", gradient=_layer_norm_gradient)
def layer_norm(
    x: Array, scale: Array | None, shift: Array | None, *, epsilon: float, save: bool
) -> tuple[Array, Array]:
    out, saved = empty(x.shape, x.dtype), empty((len(x), 2), x.dtype)
    tiles.along_rows(x).launch(_NORM, x.dtype, out, saved, x, scale, shift, float(epsilon))
    return out, saved
