"""Attention on packed sequences: the public function, and its checks."""

from __future__ import annotations

from typing import Any

from lodflow_core.base import flag, real_number, whole_number
from lodflow_core.dispatch import replayed
from lodflow_core.errors import ArgumentError, LoDError, ShapeError
from lodflow_core.host import index_maps, require
from lodflow_core.ir import AnyLoD
from lodflow_core.primitives import (
    random_state,
    require_float,
    require_rank,
    require_same_dtype,
    sequence_input,
)
from lodflow_core.tensor import Tensor
from lodflow_ops.attention_ops import Window, cached_attention, packed_attention
from lodflow_ops.dropout import dropout_rate
from lodflow_ops.past import LayerPast, keys_and_values, require_layer_past

_NAME = "attention"


def checked_window(op_name: str, window: Any) -> Window:
    """`window` as (left, right), or None if it limits neither side."""
    if window is None:
        return None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ArgumentError(
            f"{op_name}: window is not a pair.",
            fix="give (left, right): how many keys a query sees before and after its own position.",
        )
    left, right = (
        None if side is None else whole_number(op_name, "a side of the window", side)
        for side in window
    )
    return None if left is None and right is None else (left, right)


def checked_kv_heads(op_name: str, heads: int, kv_heads: Any) -> int | None:
    """The number of key and value heads, or None if each query head has its own."""
    if kv_heads is None or (kv_heads := whole_number(op_name, "kv_heads", kv_heads, 1)) == heads:
        return None
    if heads % kv_heads:
        raise ArgumentError(
            f"{op_name}: {heads} heads cannot share {kv_heads} key and value heads evenly.",
            fix="make heads a multiple of kv_heads.",
        )
    return int(kv_heads)


def _checked_bias(bias: Any, query: Tensor, heads: int) -> Tensor:
    bias = require_float(_NAME, bias, "the bias")
    require_rank(_NAME, "the bias", bias, "2 * reach + 1", "heads")
    require_same_dtype(_NAME, query, bias)
    require(
        (bias.shape[0] % 2 == 1) & (bias.shape[1] == heads),
        lambda: ShapeError(
            f"{_NAME}: the bias has the shape {bias.shape}, not [2 * reach + 1, {heads}].",
            fix="give a row for each distance from -reach to reach, and a column for each head.",
        ),
    )
    return bias


def _require_widths(query: Tensor, key: Tensor, value: Tensor, heads: int, kv_heads: int) -> None:
    group = heads // kv_heads
    require(
        query.shape[1] == key.shape[1] * group,
        lambda: ShapeError(
            f"{_NAME}: the query {query.shape}, key {key.shape} and value {value.shape} do not "
            "fit.",
            fix="give the query and the key one width."
            if group == 1
            else f"make the query {group} times as wide as the key, so that the heads match.",
        ),
    )
    require(
        (query.shape[1] % heads == 0) & (value.shape[1] % kv_heads == 0) & (query.shape[1] > 0),
        lambda: ShapeError(
            f"{_NAME}: the widths {query.shape[1]} and {value.shape[1]} cannot be cut into "
            f"{heads}{'' if group == 1 else f' and {kv_heads}'} heads.",
            fix="make each width a positive multiple of the number of heads.",
        ),
    )


def _require_counts(query_lod: AnyLoD, key_lod: AnyLoD, holder: str, fix: str) -> None:
    query_count, key_count = query_lod.count(), key_lod.count()
    require(
        query_count == key_count,
        lambda: LoDError(
            f"{_NAME}: the query has {query_count} sequences, but {holder} has {key_count}.",
            fix=fix,
        ),
    )


@replayed
def attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    heads: int = 1,
    kv_heads: int | None = None,
    causal: bool = False,
    window: Window = None,
    bias: Any = None,
    scale: float | None = None,
    dropout: float = 0.0,
    level: int = -1,
    past: LayerPast | None = None,
) -> Tensor:
    """Scaled dot-product attention: each query row attends to the key rows of its own sequence.

    `query` is [query rows, heads * width], `key` [key rows, kv_heads * width] and `value`
    [key rows, kv_heads * value width]. The result is [query rows, heads * value width], with the
    LoD of `query`. `kv_heads` is `heads` by default; query head h uses the key and value head
    h // (heads / kv_heads). `scale` is 1 / sqrt(width) by default.

    Query and key may differ in their lengths, but not in their number of sequences at `level`. A
    sequence's last query has the position of its last key. With `causal`, a query sees no key at a
    later position. With `window=(left, right)`, the query at p sees the keys from p - left to
    p + right; None is no limit. A query that sees no key gives zeros.

    `bias` [2 * reach + 1, heads] is added to the scaled scores: its row
    reach + clip(key position - query position, -reach, reach).

    With `past`, one layer's part of an `nn.KeyValueCache`, the cached rows come before `key` and
    `value`, which are then stored. If those two are None, the cache is only read. No gradient
    flows through such a call.
    """
    query, query_level = sequence_input(_NAME, require_float(_NAME, query), level, "the query")
    require_rank(_NAME, "the query", query, "rows", "width")
    heads, dropout = whole_number(_NAME, "heads", heads, 1), dropout_rate(_NAME, dropout)
    kv_heads = checked_kv_heads(_NAME, heads, kv_heads)
    settings = {
        "heads": heads,
        "kv_heads": kv_heads,
        "causal": flag(_NAME, "causal", causal),
        "window": checked_window(_NAME, window),
        "scale": None if scale is None else real_number(_NAME, "scale", scale),
    }
    biases = () if bias is None else (_checked_bias(bias, query, heads),)
    query_lod = index_maps.segments(query.lod, query_level)
    if past is None:
        key, value, key_lod = keys_and_values(_NAME, key, value, level)
        require_same_dtype(_NAME, query, key)
        _require_widths(query, key, value, heads, kv_heads or heads)
        fix = "give each query sequence one key sequence; ops.sequence_repeat makes copies."
        _require_counts(query_lod, key_lod, "the key", fix)
        random_key = random_state.next_key() if dropout else None
        inputs = (query, key, value, query_lod, key_lod, random_key, *biases)
        return packed_attention(*inputs, dropout=dropout, **settings)

    storage, slots, cached, *starts = require_layer_past(_NAME, past).cached_rows()
    if dropout:
        raise ArgumentError(
            f"{_NAME}: dropout is {dropout}, but a cache is only for inference.",
            fix="call model.eval() first, or leave dropout out.",
        )
    require_same_dtype(_NAME, query, storage)
    fix = "give the query one sequence for each of the cache's; cache.select changes those."
    _require_counts(query_lod, cached, "the cache", fix)
    if key is None and value is None:
        past.require_no_new_rows(_NAME)
        key_lod = None
        _require_widths(query, storage, storage, heads, kv_heads or heads)
    else:
        key, value, key_lod = past.new_rows(_NAME, key, value, level)
        _require_widths(query, key, value, heads, kv_heads or heads)
    inputs = (query, key, value, query_lod, key_lod, storage, slots, cached, *starts, *biases)
    result = cached_attention(*inputs, **settings)
    if key is not None:
        past.keep(key, value)
    return result
