"""Attention on packed sequences."""

from __future__ import annotations

import math
from typing import Any

from lodflow_core.autodiff import fused_compound
from lodflow_core.base import flag, real_number, whole_number
from lodflow_core.errors import LoDError, ShapeError, api
from lodflow_core.host import index_maps, merge_lods, require
from lodflow_core.ir import AnyLoD
from lodflow_core.primitives import (
    column,
    index_tensor,
    iota,
    lengths_of,
    multiply_matrices,
    random_state,
    require_float,
    require_rank,
    require_same_dtype,
    reshaped,
    sequence_input,
    take,
    take_rows,
    transpose,
    where,
    wide_decomposition,
)
from lodflow_core.tensor import Tensor
from lodflow_ops.activations import softmax_rows
from lodflow_ops.dropout import dropout_rate, masked_by_key


@fused_compound("attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lod: AnyLoD,
    key_lod: AnyLoD,
    random_key: Tensor | None,
    *,
    heads: int,
    causal: bool,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """Both LoDs have one level. If `scale` is None, it is 1 / sqrt(head width).

    Dropout indexes its random numbers as if the weights were padded to [sequences, heads, longest
    query, longest key].
    """
    return Tensor.spec(query.dtype, (query.shape[0], value.shape[1]), query.lod)


def _padded_heads(x: Tensor, lod: AnyLoD, heads: int) -> Tensor:
    """[rows, heads * width] as [sequences, heads, longest, width]."""
    count, longest = lod.count(), lod.longest()
    padded = take(x, index_tensor(index_maps.padded_rows(lod, longest), count, longest))
    return transpose(reshaped(padded, (count, longest, heads, x.shape[1] // heads)), (0, 2, 1, 3))


@wide_decomposition(_attention)
def _attend_padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lod: AnyLoD,
    key_lod: AnyLoD,
    random_key: Tensor | None,
    *,
    heads: int,
    causal: bool,
    scale: float | None,
    dropout: float,
) -> Tensor:
    queries = _padded_heads(query, query_lod, heads)
    count, _, longest, width = queries.shape
    scores = multiply_matrices(queries, _padded_heads(key, key_lod, heads), flip_b=True)
    scores = scores * (width**-0.5 if scale is None else scale)
    key_places, key_counts = iota(key_lod.longest()), column(lengths_of(key_lod), 4)
    query_places, query_counts = column(iota(longest), 2), column(lengths_of(query_lod), 4)
    seen = key_counts + (query_places + 1 - query_counts) if causal else key_counts
    seen = where(query_places < query_counts, seen, 0)
    visible = key_places < seen
    # A query that sees no key gives zeros. Its scores stay finite so that softmax makes no NaN.
    hidden = where(seen > 0, -math.inf, 0.0).astype(scores.dtype)
    weights = where(visible, softmax_rows(where(visible, scores, hidden)), 0)
    if dropout:
        weights = masked_by_key(weights, random_key, rate=dropout)
    mixed = transpose(
        multiply_matrices(weights, _padded_heads(value, key_lod, heads)), (0, 2, 1, 3)
    )
    flat = reshaped(mixed, (count * longest, value.shape[1]))
    return take_rows(flat, index_maps.padded_places(query_lod, longest), None, query.shape[0])


@api
def attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    heads: int = 1,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    level: int = -1,
) -> Tensor:
    """Scaled dot-product attention: each query row attends to the key rows of its own sequence.

    `query` is [query rows, width], `key` [key rows, width] and `value` [key rows, value width];
    `heads` cuts each width into equal parts. The result is [query rows, value width], with the
    LoD of `query`. Query and key may differ in their lengths, but not in their number of
    sequences at `level`. With `causal`, the last query sees every key and each earlier query one
    key fewer. A query that sees no key gives zeros. `scale` is 1 / sqrt(width / heads) by default.
    """
    op_name = "attention"
    query, query_level = sequence_input(op_name, require_float(op_name, query), level, "the query")
    key, key_level = sequence_input(op_name, require_float(op_name, key), level, "the key")
    value = require_float(op_name, value, "the value")
    heads, dropout = whole_number(op_name, "heads", heads, 1), dropout_rate(op_name, dropout)
    causal = flag(op_name, "causal", causal)
    scale = None if scale is None else real_number(op_name, "scale", scale)
    for role, x in (("the query", query), ("the key", key), ("the value", value)):
        require_rank(op_name, role, x, "rows", "width")
    require_same_dtype(op_name, query, key, value)
    merge_lods("attention (key and value)", key.lod, value.lod)
    require(
        (query.shape[1] == key.shape[1]) & (key.shape[0] == value.shape[0]),
        lambda: ShapeError(
            f"{op_name}: the query {query.shape}, key {key.shape} and value {value.shape} do not "
            "fit.",
            fix="give the query and the key one width, and the key and the value the same rows.",
        ),
    )
    require(
        (query.shape[1] % heads == 0) & (value.shape[1] % heads == 0) & (query.shape[1] > 0),
        lambda: ShapeError(
            f"{op_name}: the widths {query.shape[1]} and {value.shape[1]} cannot be cut into "
            f"{heads} heads.",
            fix="make each width a positive multiple of the number of heads.",
        ),
    )
    query_lod, key_lod = (
        index_maps.segments(query.lod, query_level),
        index_maps.segments(key.lod, key_level),
    )
    query_count, key_count = query_lod.count(), key_lod.count()
    require(
        query_count == key_count,
        lambda: LoDError(
            f"{op_name}: the query has {query_count} sequences, but the key has {key_count}.",
            fix="give each query sequence one key sequence; ops.sequence_repeat makes copies.",
        ),
    )
    return _attention(
        *(query, key, value, query_lod, key_lod, random_state.next_key() if dropout else None),
        heads=heads,
        causal=causal,
        scale=scale,
        dropout=dropout,
    )
