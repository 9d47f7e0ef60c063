"""Attention on packed sequences, and its key/value cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from lodflow_core.backend import LoD, accumulator
from lodflow_cupy import sources
from lodflow_cupy.kernels.elementwise import as_type
from lodflow_cupy.kernels.layout import pad
from lodflow_cupy.kernels.reductions import sum_rows
from lodflow_cupy.kernels.table import for_floats
from lodflow_cupy.kernels.transfers import offsets_of
from lodflow_cupy.launcher import ALL_FLOATS, CudaKernel
from lodflow_cupy.memory import Array, empty, stacked, zeros
from lodflow_ops.attention_ops import Window, visible_span

_ATTEND, _QUERIES_BACKWARD, _KEYS_BACKWARD = (
    CudaKernel("attention", name, ALL_FLOATS)
    for name in ("attend", "attend_queries_backward", "attend_keys_backward")
)
_WARPS = sources.constant("attention", "WARPS")
_TILE = _WARPS * sources.constant("attention", "SHARE")
_FARTHEST = 2**31 - 1


class _Shape(NamedTuple):
    """`SHAPE_PARAMETERS` of the CUDA source."""

    query_offsets: Array
    key_offsets: Array | None
    cache_offsets: Array | None
    sequences: int
    heads: int
    kv_heads: int
    width: int
    value_width: int
    left: int
    right: int
    scale: float
    bias: Array | None
    reach: int
    random_key: Array | None = None
    rate: float = 0.0
    longest_query: int = 0
    longest_key: int = 0


def _shape(
    query: Array,
    value: Array,
    lods: tuple[LoD, LoD | None, LoD | None],
    bias: Array | None,
    *,
    heads: int,
    kv_heads: int | None,
    causal: bool,
    window: Window,
    scale: float | None,
) -> _Shape:
    """`lods` are those of the queries, the keys and the cached keys."""
    kv_heads, width, reach = kv_heads or heads, query.shape[1] // heads, 0
    if bias is not None:  # only the distances that can occur, to keep the gradient's sums few
        middle = len(bias) // 2
        reach = min(middle, sum(lod.longest() for lod in lods if lod is not None))
        bias = bias[middle - reach : middle + reach + 1]
    left, right = visible_span(causal, window)
    keys, cached = (None if lod is None else offsets_of(lod) for lod in lods[1:])
    return _Shape(
        query_offsets=offsets_of(lods[0]),
        key_offsets=keys,
        cache_offsets=cached,
        sequences=lods[0].count(),
        heads=heads,
        kv_heads=kv_heads,
        width=width,
        value_width=value.shape[1] // kv_heads,
        left=min(left, _FARTHEST),
        right=min(right, _FARTHEST),
        scale=float(width**-0.5 if scale is None else scale),
        bias=bias,
        reach=reach,
    )


def _tiles(x: Array, shape: _Shape) -> int:
    return len(x) and len(x) // _TILE + shape.sequences


def _launch(kernel: CudaKernel, shape: _Shape, heads: int, own: Array, *arguments: Any) -> None:
    """A block for each head of each tile of `own`, which is the kernel's first argument."""
    kernel(own.dtype, _tiles(own, shape) * heads, own, *arguments, *shape, threads=32 * _WARPS)


def _gradient(
    saved: tuple[Array, _Shape],
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    **attrs: Any,
) -> Sequence[Array | None]:
    (stats, shape), (query, key, value, _, _, _, *bias) = saved, inputs
    dtype, heads, d_bias = query.dtype, shape.heads, None
    if query.shape == key.shape == value.shape:  # so that one product serves three projections
        d_query, d_key, d_value = stacked(3, query.shape, dtype)
    else:
        d_query, d_key, d_value = (empty(x.shape, dtype) for x in (query, key, value))
    if any(needs[6:]):
        d_bias = zeros((_tiles(query, shape), 2 * shape.reach + 1, heads), stats.dtype)
    overlaps, given = (
        empty((len(query), heads), stats.dtype),
        (cotangents[0], stats, query, key, value),
    )
    _launch(_QUERIES_BACKWARD, shape, heads, d_query, d_bias, overlaps, outputs[0], *given)
    if needs[1] or needs[2]:
        _launch(_KEYS_BACKWARD, shape, shape.kv_heads, d_key, d_value, overlaps, *given)
    if d_bias is not None:
        d_bias, height = as_type(sum_rows(d_bias), dtype), len(bias[0])
        if len(d_bias) < height:
            d_bias = pad(d_bias, height // 2 - shape.reach, height, axis=0)
    return d_query, d_key, d_value, None, None, None, d_bias


@for_floats("attention", gradient=_gradient)
def attention(
    query: Array,
    key: Array,
    value: Array,
    query_lod: LoD,
    key_lod: LoD,
    random_key: Array | None,
    bias: Array | None = None,
    *,
    dropout: float,
    save: bool,
    **settings: Any,
) -> tuple[Array, Any]:
    shape = _shape(query, value, (query_lod, key_lod, None), bias, **settings)
    if dropout:
        longest = {"longest_query": query_lod.longest(), "longest_key": key_lod.longest()}
        shape = shape._replace(random_key=random_key, rate=float(dropout), **longest)
    rows, heads = len(query), shape.heads
    out = empty((rows, heads * shape.value_width), query.dtype)
    stats = empty((rows, heads, 2), accumulator(query.dtype)) if save else None
    _launch(_ATTEND, shape, heads, out, stats, query, key, value, None, 0, None, 0, 0)
    return out, (stats, shape)


@for_floats("cached_attention")
def cached_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    query_lod: LoD,
    key_lod: LoD | None,
    storage: Array,
    slots: Array,
    slots_lod: LoD,
    key_start: int,
    value_start: int,
    bias: Array | None = None,
    **settings: Any,
) -> Array:
    lods = query_lod, key_lod, slots_lod if len(storage) else None
    shape, out = _shape(query, storage, lods, bias, **settings), empty(query.shape, query.dtype)
    cache = storage, len(storage), slots, key_start, value_start
    _launch(_ATTEND, shape, shape.heads, out, None, query, key, value, *cache)
    return out
