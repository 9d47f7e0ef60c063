"""Attention on packed sequences, one head and one block of queries at a time.

The backward pass computes the weights again, so memory grows with the rows and not their square.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_numpy.tuned import arrays, gemm, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.gemm import PACKED
from lodflow_numpy.tuned.jit.compiler import Loop, inlined
from lodflow_numpy.tuned.jit.extension import Floats, Ints, invoke, lanes, null_like
from lodflow_numpy.tuned.jit.random_bits import uniform_at
from lodflow_numpy.tuned.jit.rows import exponentiate
from lodflow_numpy.tuned.jit.vectors import lane_sum, load, padded, prefetch, splat, store, where
from lodflow_numpy.tuned.randomness import dropout_settings
from lodflow_numpy.tuned.table import KERNELS, is_float

_BLOCK = 48  # queries
_MAX_PREFETCHED = 16  # rows


@inlined
def _prefetch_next(x: Floats, rows: int, x_row: int, width: int) -> None:
    """Prefetch the same head of the next rows. Otherwise short sequences mostly wait for memory."""
    for at in range(0, width, lanes(x)):
        prefetch(x + (rows * x_row + at), min(rows, _MAX_PREFETCHED), x_row)


# Both loops take a span of the (sequence, head) pairs. A block's scores are rows of `pitch` floats,
# which is a whole number of vectors.
# fmt: off
@Loop
def _forward(
    begin: int, end: int, keys_t: Floats, scores: Floats,
    heads: int, width: int, value_width: int, causal: int, scale: float,
    query_offsets: Ints, key_offsets: Ints, max_queries: int, max_keys: int,
    query: Floats, query_row: int, key: Floats, key_row: int, value: Floats, value_row: int,
    stream: int, rate: float, keep_scale: float, product: int, pack: int, out: Floats,
) -> None:
    none, whole, out_row = null_like(out), lanes(out), heads * value_width
    for pair in range(begin, end):
        sequence, head = pair // heads, pair % heads
        first_query, first_key = query_offsets[sequence], key_offsets[sequence]
        queries = query_offsets[sequence + 1] - first_query
        keys = key_offsets[sequence + 1] - first_key
        pitch = (keys + whole - 1) // whole * whole
        own_keys = key + (first_key * key_row + head * width)
        own_values = value + (first_key * value_row + head * value_width)
        _prefetch_next(own_keys, keys, key_row, width)
        _prefetch_next(own_values, keys, value_row, value_width)
        invoke(pack, width, keys, own_keys, 1, key_row, keys_t)
        for top in range(0, queries, _BLOCK):
            rows, row = min(_BLOCK, queries - top), first_query + top
            reach = max(0, keys - queries + top + rows) if causal else keys
            own_queries = query + (row * query_row + head * width)
            mixed = out + (row * out_row + head * value_width)
            _prefetch_next(own_queries, rows, query_row, width)
            _prefetch_next(mixed, rows, out_row, value_width)
            invoke(
                product, rows, reach, width, own_queries, query_row, 1,
                keys_t, PACKED, scores, pitch, none, 0, 0,
            )
            for line in range(rows):
                seen = reach - (rows - 1 - line) if causal else reach
                weights = scores + line * pitch
                share = 1.0 / exponentiate(weights, seen, scale, weights)[1]
                number = (pair * max_queries + top + line) * max_keys
                for at in range(0, reach, whole):
                    weight = padded(seen - at, load(weights + at, seen - at) * share, 0.0)
                    if rate > 0:
                        is_kept = uniform_at(out, stream, number + at) >= rate
                        weight = where(is_kept, weight * keep_scale, 0.0)
                    store(weights + at, whole, weight)
            invoke(
                product, rows, value_width, reach, scores, pitch, 1, own_values, value_row,
                mixed, out_row, none, 0, 0,
            )


@Loop
def _backward(
    begin: int, end: int, keys_t: Floats, scores: Floats,
    values_t: Floats, d_scores: Floats,
    heads: int, width: int, value_width: int, causal: int, scale: float,
    query_offsets: Ints, key_offsets: Ints, max_queries: int, max_keys: int,
    query: Floats, query_row: int, key: Floats, key_row: int, value: Floats, value_row: int,
    stream: int, rate: float, keep_scale: float, product: int, pack: int,
    d_out: Floats, d_out_row: int, d_query: Floats, d_key: Floats, d_value: Floats,
) -> None:
    none, whole = null_like(query), lanes(query)
    full_width, full_value_width = heads * width, heads * value_width
    for pair in range(begin, end):
        sequence, head = pair // heads, pair % heads
        first_query, first_key = query_offsets[sequence], key_offsets[sequence]
        queries = query_offsets[sequence + 1] - first_query
        keys = key_offsets[sequence + 1] - first_key
        pitch = (keys + whole - 1) // whole * whole
        own_keys = key + (first_key * key_row + head * width)
        own_values = value + (first_key * value_row + head * value_width)
        d_keys = d_key + (first_key * full_width + head * width)
        d_values = d_value + (first_key * full_value_width + head * value_width)
        _prefetch_next(own_keys, keys, key_row, width)
        _prefetch_next(own_values, keys, value_row, value_width)
        _prefetch_next(d_keys, keys, full_width, width)
        _prefetch_next(d_values, keys, full_value_width, value_width)
        invoke(pack, width, keys, own_keys, 1, key_row, keys_t)
        invoke(pack, value_width, keys, own_values, 1, value_row, values_t)
        # The last block goes first: it reaches every key, so it can write what the others add to.
        # It runs even with no queries, and then writes zeros.
        for bottom in range(queries, min(0, queries - 1), -_BLOCK):
            top = max(0, bottom - _BLOCK)
            rows, row = bottom - top, first_query + top
            reach = max(0, keys - queries + bottom) if causal else keys
            own_queries = query + (row * query_row + head * width)
            d_mixed = d_out + (row * d_out_row + head * value_width)
            d_queries = d_query + (row * full_width + head * width)
            _prefetch_next(own_queries, rows, query_row, width)
            _prefetch_next(d_mixed, rows, d_out_row, value_width)
            _prefetch_next(d_queries, rows, full_width, width)
            invoke(
                product, rows, reach, width, own_queries, query_row, 1,
                keys_t, PACKED, scores, pitch, none, 0, 0,
            )
            invoke(
                product, rows, reach, value_width, d_mixed, d_out_row, 1,
                values_t, PACKED, d_scores, pitch, none, 0, 0,
            )
            for line in range(rows):
                seen = reach - (rows - 1 - line) if causal else reach
                weights, d_weights = scores + line * pitch, d_scores + line * pitch
                share = 1.0 / exponentiate(weights, seen, scale, weights)[1]
                number = (pair * max_queries + top + line) * max_keys
                total = splat(query, 0.0)
                for at in range(0, seen, whole):
                    d_weight = load(d_weights + at, seen - at)
                    if rate > 0:
                        is_kept = uniform_at(query, stream, number + at) >= rate
                        d_weight = where(is_kept, d_weight * keep_scale, 0.0)
                        store(d_weights + at, whole, d_weight)
                    total += d_weight * load(weights + at, seen - at)
                expected = lane_sum(total) * share
                for at in range(0, reach, whole):
                    weight = padded(seen - at, load(weights + at, seen - at) * share, 0.0)
                    d_score = weight * (load(d_weights + at, seen - at) - expected) * scale
                    store(d_weights + at, whole, padded(seen - at, d_score, 0.0))
                    if rate > 0:
                        is_kept = uniform_at(query, stream, number + at) >= rate
                        weight = where(is_kept, weight * keep_scale, 0.0)
                    store(weights + at, whole, weight)
            invoke(
                product, rows, width, reach, d_scores, pitch, 1, own_keys, key_row,
                d_queries, full_width, none, 0, 0,
            )
            invoke(
                product, reach, width, rows, d_scores, 1, pitch, own_queries, query_row,
                d_keys, full_width, none if bottom == queries else d_keys, full_width, 0,
            )
            invoke(
                product, reach, value_width, rows, scores, 1, pitch, d_mixed, d_out_row,
                d_values, full_value_width, none if bottom == queries else d_values,
                full_value_width, 0,
            )
# fmt: on


def _run(
    loop: Callable[..., None],
    inputs: Sequence[Any],
    arguments: tuple[Any, ...],
    is_backward: bool,
    *,
    heads: int,
    kv_heads: None,
    causal: bool,
    window: None,
    scale: float | None,
    dropout: float,
) -> None:
    """Call one of the loops with its scratch memory, what both take, and its own `arguments`."""
    query, key, value, query_lod, key_lod, random_key = inputs
    dtype, width, value_width = query.dtype, query.shape[1] // heads, value.shape[1] // heads
    query_offsets = arrays.offsets_over(query_lod, len(query))
    key_offsets = arrays.offsets_over(key_lod, len(key))
    if len(query_offsets) != len(key_offsets):
        raise ValueError("A kernel was given queries and keys of unlike numbers of sequences.")
    pairs, max_keys = (len(key_offsets) - 1) * heads, key_lod.longest()
    shared = (
        *(heads, width, value_width, causal, width**-0.5 if scale is None else scale),
        *(query_offsets, key_offsets, query_lod.longest(), max_keys),
        *arrays.spaced_rows(query, dtype, (len(query), heads * width)),
        *arrays.spaced_rows(key, dtype, (len(key), heads * width)),
        *arrays.spaced_rows(value, dtype, (len(key), heads * value_width)),
        *(dropout_settings(random_key, dropout) if dropout else (0, 0.0, 1.0)),
        *(gemm.product[dtype], gemm.pack[dtype]),
    )
    depths = (width, _BLOCK, value_width, _BLOCK) if is_backward else (width, _BLOCK)
    # A short sequence costs about as much as if it filled a vector.
    costs = (query_lod.lengths() + 1) * (key_lod.lengths() + 16)
    work = int(costs.sum()) * heads * (width + value_width + threads.TRANSCENDENTAL)
    parts, edges = threads.count_for(work * len(depths) // 2, pairs), [0, pairs]
    if parts > 1:
        totals = np.repeat(costs, heads).cumsum()
        edges[1:1] = totals.searchsorted(totals[-1] / parts * np.arange(1, parts), "right").tolist()

    def run(part: int) -> None:
        scratch = [arrays.empty((gemm.packed_size(x, max_keys, dtype),), dtype) for x in depths]
        loop(edges[part], edges[part + 1], *scratch, *shared, *arguments)

    threads.run_parts(run, parts, parts)


def _gradient(
    saved: None,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    **settings: Any,
) -> tuple[Array | None, ...]:
    dtype, shape = inputs[0].dtype, (len(inputs[0]), inputs[2].shape[1])
    gradients = [arrays.empty(each.shape, dtype) for each in inputs[:3]]
    arguments = (*arrays.cotangent_rows(cotangents[0], dtype, shape), *gradients)
    _run(_backward[dtype], inputs, arguments, True, **settings)
    return *gradients, None, None, None


def _is_basic(*inputs: Any, kv_heads: int | None, window: Any, **attrs: Any) -> bool:
    return is_float(*inputs) and len(inputs) == 6 and kv_heads is None and window is None


@KERNELS.add("attention", accepts=_is_basic, gradient=_gradient)
def attention(
    query: Array,
    key: Array,
    value: Array,
    query_lod: LoD,
    key_lod: LoD,
    random_key: Array | None,
    *,
    save: bool,
    **settings: Any,
) -> tuple[Array, None]:
    out = arrays.empty((len(query), value.shape[1]), query.dtype)
    inputs = (query, key, value, query_lod, key_lod, random_key)
    _run(_forward[query.dtype], inputs, (out,), False, **settings)
    return out, None
