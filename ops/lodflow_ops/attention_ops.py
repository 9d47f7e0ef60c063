"""The ops behind `attention` and its cache, and their decompositions."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

from lodflow_core.autodiff import fused_compound
from lodflow_core.errors import GradientError
from lodflow_core.host import index_maps
from lodflow_core.ir import AnyLoD, Dim, compound
from lodflow_core.primitives import (
    any,
    column,
    concat,
    index_tensor,
    iota,
    lengths_of,
    maximum,
    minimum,
    multiply_matrices,
    narrow,
    reshaped,
    scatter_add,
    take,
    take_rows,
    transpose,
    where,
    wide_decomposition,
)
from lodflow_core.tensor import Tensor
from lodflow_ops.activations import softmax_rows
from lodflow_ops.dropout import masked_by_key

Window: TypeAlias = tuple[int | None, int | None] | None

UNLIMITED = 1 << 40  # further than any two positions are apart


def visible_span(causal: bool, window: Window) -> tuple[int, int]:
    """How many keys a query sees before and after its own position, or `UNLIMITED`."""
    if window is None:
        return UNLIMITED, 0 if causal else UNLIMITED
    left, right = (UNLIMITED if side is None else min(side, UNLIMITED) for side in window)
    return left, 0 if causal else right


@fused_compound("attention", defaults={"kv_heads": None, "window": None})
def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lod: AnyLoD,
    key_lod: AnyLoD,
    random_key: Tensor | None,
    bias: Tensor | None = None,
    *,
    heads: int,
    kv_heads: int | None,
    causal: bool,
    window: Window,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """Both LoDs have one level. If `scale` is None, it is 1 / sqrt(head width).

    Dropout indexes its random numbers as if the weights were padded to [sequences, heads, longest
    query, longest key].
    """
    width = value.shape[1] * (heads // (kv_heads or heads))
    return Tensor.spec(query.dtype, (query.shape[0], width), query.lod)


def _padded_heads(x: Tensor, lod: AnyLoD, heads: int) -> Tensor:
    """[rows, heads * width] as [sequences, heads, longest, width]."""
    count, longest = lod.count(), lod.longest()
    padded = take(x, index_tensor(index_maps.padded_rows(lod, longest), count, longest))
    return transpose(reshaped(padded, (count, longest, heads, x.shape[1] // heads)), (0, 2, 1, 3))


def _grouped_product(a: Tensor, b: Tensor, flip_b: bool = False) -> Tensor:
    """[sequences, heads, n, k] by [sequences, kv_heads, k, m], without repeating the second."""
    (count, heads, rows, depth), kv_heads = a.shape, b.shape[1]
    if heads == kv_heads:
        return multiply_matrices(a, b, flip_b=flip_b)
    stacked = reshaped(a, (count, kv_heads, rows * (heads // kv_heads), depth))
    product = multiply_matrices(stacked, b, flip_b=flip_b)
    return reshaped(product, (count, heads, rows, product.shape[3]))


@wide_decomposition(packed_attention)
def _attend_padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lod: AnyLoD,
    key_lod: AnyLoD,
    random_key: Tensor | None,
    bias: Tensor | None = None,
    *,
    heads: int,
    kv_heads: int | None,
    causal: bool,
    window: Window,
    scale: float | None,
    dropout: float,
) -> Tensor:
    queries = _padded_heads(query, query_lod, heads)
    keys, values = (_padded_heads(x, key_lod, kv_heads or heads) for x in (key, value))
    (count, _, longest, width), key_longest = queries.shape, keys.shape[2]
    scores = _grouped_product(queries, keys, True) * (width**-0.5 if scale is None else scale)
    key_places, key_counts = iota(key_longest), column(lengths_of(key_lod), 4)
    query_places, query_counts = column(iota(longest), 2), column(lengths_of(query_lod), 4)
    positions = key_counts + (query_places - query_counts)
    if bias is not None:
        reach = bias.shape[0] // 2
        rows = minimum(maximum(key_places - positions + reach, 0), 2 * reach)
        picked = take(bias, reshaped(rows, (count, longest, key_longest)))
        scores = scores + transpose(picked, (0, 3, 1, 2))
    left, right = visible_span(causal, window)
    first = maximum(positions - left, 0)
    end = where(query_places < query_counts, minimum(positions + (right + 1), key_counts), 0)
    visible = (key_places >= first) & (key_places < end)
    if bias is not None:
        visible = visible & (scores != -math.inf)
    # A query that sees no key gives zeros. Its scores stay finite so that softmax makes no NaN.
    sees_any = end > first if bias is None else any(visible, 3, keepdims=True)
    hidden = where(sees_any, -math.inf, 0.0).astype(scores.dtype)
    weights = where(visible, softmax_rows(where(visible, scores, hidden)), 0)
    if dropout:
        weights = masked_by_key(weights, random_key, rate=dropout)
    mixed = transpose(_grouped_product(weights, values), (0, 2, 1, 3))
    flat = reshaped(mixed, (count * longest, heads * values.shape[3]))
    return take_rows(flat, index_maps.padded_places(query_lod, longest), None, query.shape[0])


@compound("cached_attention")
def cached_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    query_lod: AnyLoD,
    key_lod: AnyLoD | None,
    storage: Tensor,
    slots: Tensor,
    cached: AnyLoD,
    key_start: Dim,
    value_start: Dim,
    bias: Tensor | None = None,
    *,
    heads: int,
    kv_heads: int | None,
    causal: bool,
    window: Window,
    scale: float | None,
) -> Tensor:
    """`attention` to each sequence's cached rows, followed by its rows of `key` and `value`.

    `cached` divides the first of the `slots` among the sequences. A cached row's key is
    `storage[slot + key_start]`, and its value `storage[slot + value_start]`.
    """
    return Tensor.spec(query.dtype, query.shape, query.lod)


@cached_attention.decomposition
def _attend_gathered(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    query_lod: AnyLoD,
    key_lod: AnyLoD | None,
    storage: Tensor,
    slots: Tensor,
    cached: AnyLoD,
    key_start: Dim,
    value_start: Dim,
    *bias: Tensor,
    **settings: Any,
) -> Tensor:
    slots = narrow(slots, 0, cached.rows, axis=0)
    keys, values = (take(storage, slots + start) for start in (key_start, value_start))
    lod = cached
    if key is not None and value is not None:
        order, lod = index_maps.interleaved_rows(0, cached, key_lod)
        keys, values = (take_rows(concat(x), order, lod) for x in ([keys, key], [values, value]))
    return packed_attention(
        query, keys, values, query_lod, lod, None, *bias, dropout=0.0, **settings
    )


@cached_attention.gradient
def _refuse_gradient(*inputs: Any, **settings: Any) -> None:
    raise GradientError(
        "attention: no gradient can flow through a call with past=, as a cache keeps no history.",
        fix="train on whole sequences, with causal=True and without a cache.",
    )


@compound("put_rows", updates=1)
def put_rows(table: Tensor, ids: Tensor, *parts: Tensor) -> Tensor:
    """`table` with the rows of part i [n, width] at `ids[:, i]`. No id occurs twice."""
    return Tensor.spec(table.dtype, table.shape)


@put_rows.decomposition
def _put_rows(table: Tensor, ids: Tensor, *parts: Tensor) -> Tensor:
    count = ids.shape[0] * len(parts)
    places = reshaped(transpose(ids, (1, 0)), (count,))
    sources = scatter_add(iota(count) + 1, places, table.shape[0]) - 1
    return where(column(sources >= 0, 2), take(concat(parts), sources), table)
