"""Layer and RMS normalisation. A norm's inputs are `x`, a scale and, unless it is RMS, a shift."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_core.backend import accumulator
from lodflow_cupy.kernels import tiles
from lodflow_cupy.kernels.elementwise import as_type
from lodflow_cupy.kernels.products import product_in
from lodflow_cupy.kernels.reductions import sum_each
from lodflow_cupy.kernels.table import for_floats
from lodflow_cupy.launcher import ALL_FLOATS, CudaKernel
from lodflow_cupy.memory import Array, empty

_NORM, _NORM_BACKWARD = (
    CudaKernel("layer_norm", name, ALL_FLOATS) for name in ("layer_norm", "layer_norm_backward")
)


def norm_gradient(
    saved: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    epsilon: float,
) -> list[Array | None]:
    """The output's gradient is the sum of the `cotangents`, which are one or two."""
    (x, scale, *shift), (g, other_g, *_) = inputs, (*cotangents, None)
    rows, columns = tiles.along_rows(x), tiles.in_pieces(1, *x.shape)
    out, row_blocks = (empty(x.shape, x.dtype), rows.blocks()) if needs[0] else (None, 0)
    sums: list[Any] = [None, None]
    blocks = row_blocks
    if any(needs[1:]):
        sums = [empty((columns.pieces, x.shape[1]), saved.dtype) for _ in sums]
        blocks += columns.blocks()
    arrays = out, *sums, g, other_g, saved, x, scale
    _NORM_BACKWARD(
        x.dtype, blocks, *arrays, len(shift), row_blocks, columns.pieces, columns.team, *rows
    )
    if not any(needs[1:]):
        return [out]
    totals = sum_each(sums) if columns.pieces > 1 else [each[0] for each in sums]
    return [out, *(as_type(each, x.dtype) for each in totals[: len(inputs) - 1])]


def _normalise(
    x: Array, affine: Sequence[Array | None], epsilon: float, parts: Sequence[Array | None]
) -> tuple[Array, Array]:
    out, saved = empty(x.shape, x.dtype), empty((len(x), 2), accumulator(x.dtype))
    arguments = *(*affine, None)[:2], float(epsilon), len(affine) - 1, *parts
    tiles.along_rows(x).launch(_NORM, x.dtype, out, saved, x, *arguments)
    return out, saved


@for_floats("layer_norm", gradient=norm_gradient)
@for_floats("rms_norm", gradient=norm_gradient)
def norm(x: Array, *affine: Array | None, epsilon: float, save: bool) -> tuple[Array, Array]:
    return _normalise(x, affine, epsilon, (None, None, None))


def residual_norm(
    residual: Array, x: Array, weight: Array, bias: Array | None, *affine: Array, epsilon: float
) -> tuple[Array, ...]:
    """`residual + linear(x, weight, bias)`, which have one shape, and then its `norm`."""
    total = empty(residual.shape, residual.dtype)
    products = product_in(x, weight, accumulator(x.dtype))
    return total, *_normalise(total, affine, epsilon, (products, bias, residual))
