"""Attention on packed sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_core.backend import LoD
from lodflow_cupy import sources
from lodflow_cupy.kernels.table import FUSED, is_float
from lodflow_cupy.kernels.transfers import offsets_of
from lodflow_cupy.launcher import FLOATS, CudaKernel
from lodflow_cupy.memory import Array, empty

_ATTEND, _BACKWARD = (
    CudaKernel("attention", name, FLOATS) for name in ("attend", "attend_backward")
)
_WARPS = sources.constant("attention", "WARPS")
_TILE = _WARPS * sources.constant("attention", "SHARE")


def _launch(kernel: CudaKernel, own: Array, lod: LoD, heads: int, *arguments: Any) -> None:
    """A block for each head of each tile of `own`, which is also the kernel's first argument."""
    tiles = lod.rows and lod.rows // _TILE + len(lod.offsets[0]) - 1
    kernel(own.dtype, tiles * heads, own, *arguments, threads=32 * _WARPS)


def _gradient(
    saved: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    heads: int,
    **attrs: Any,
) -> Sequence[Array | None]:
    (stats, shape), (query, key, value, query_lod, key_lod, _) = saved, inputs
    overlaps = empty((len(query), heads), query.dtype)
    given = (overlaps, cotangents[0], outputs[0], stats, query, key, value, *shape)
    d_query = empty(query.shape, query.dtype)
    _launch(_BACKWARD, d_query, query_lod, heads, None, 0, *given)
    if not (needs[1] or needs[2]):
        return [d_query]
    d_key, d_value = empty(key.shape, key.dtype), empty(value.shape, value.dtype)
    _launch(_BACKWARD, d_key, key_lod, heads, d_value, 1, *given)
    return d_query, d_key, d_value


def _is_basic(*inputs: Any, kv_heads: int | None, window: Any, **attrs: Any) -> bool:
    """A bias, a window and shared heads take the decomposition."""
    return is_float(*inputs) and len(inputs) == 6 and kv_heads is None and window is None


@FUSED.add("attention", accepts=_is_basic, gradient=_gradient)
def attention(
    query: Array,
    key: Array,
    value: Array,
    query_lod: LoD,
    key_lod: LoD,
    random_key: Array | None,
    *,
    heads: int,
    kv_heads: None,
    causal: bool,
    window: None,
    scale: float | None,
    dropout: float,
    save: bool,
) -> tuple[Array, Any]:
    rows, width = len(query), query.shape[1] // heads
    shape = (
        *(offsets_of(query_lod), offsets_of(key_lod), len(query_lod.offsets[0]) - 1),
        *(heads, width, value.shape[1] // heads, int(causal)),
        float(width**-0.5 if scale is None else scale),
        *(random_key, float(dropout)),
        *((query_lod.longest(), key_lod.longest()) if dropout else (0, 0)),
    )
    out, saved = empty((rows, value.shape[1]), query.dtype), empty((rows, heads, 2), query.dtype)
    _launch(_ATTEND, out, query_lod, heads, saved, query, key, value, *shape)
    return out, (saved, shape)
