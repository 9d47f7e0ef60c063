"""Attention in tiles, with a running softmax.

A tile is a run of one sequence's queries. A loop takes the tiles in batches, and an inner one the
keys that they see. Both count at run time, so the work follows the real lengths and the window, and
only the numbers of rows and of sequences are compiled in.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lodflow_core.backend import Kernels, LoD, accumulator
from lodflow_core.compiler import Tensor
from lodflow_jax.calls import Call
from lodflow_jax.kernels.primitives import DROPPED, uniform_at
from lodflow_jax.padding import Array, resize, resize_axis, rows_at
from lodflow_jax.tables import Table, with_tables
from lodflow_ops.attention_ops import Window, visible_span
from lodflow_ops.dropout import keep_scale

KERNELS = Kernels()
_SIDES = (16, 128)  # the least and greatest side of a tile
_BATCH_ON_CPU, _BATCH_ELSEWHERE = 1 << 19, 1 << 24  # about this many floats in one step


class _Sequences(NamedTuple):
    """The columns of the table, which has a row for each sequence."""

    number: Array
    first_query: Array
    queries: Array
    first_new: Array  # among the rows of the key and value
    first_slot: Array
    cached: Array
    keys: Array  # the cached and the new


def _table(query_lod: LoD, key_lod: LoD | None, cached: LoD | None) -> list[np.ndarray]:
    """Those with the most keys come first, so that the tiles of a batch are alike."""
    nothing = 0 * query_lod.offsets[0]
    asked, new, old = (nothing if x is None else x.offsets[0] for x in (query_lod, key_lod, cached))
    keys = np.diff(new + old)
    columns = np.arange(len(keys)), asked[:-1], np.diff(asked), new[:-1], old[:-1], np.diff(old)
    return [np.stack([*columns, keys], 1)[np.argsort(-keys, kind="stable")]]


_FORM = Table("the sequences of an attention", 2, 0, np.int64)


def _side(rows: int, count: int) -> int:
    """A tile's side: about the mean length."""
    return int(np.clip(1 << (max(rows // count, 1) - 1).bit_length(), *_SIDES))


class _Batch(NamedTuple):
    """Some tiles. Each field is [tiles, 1], or [tiles, queries]."""

    sequences: _Sequences
    places: Array  # of the queries in their sequence
    rows: Array  # of the packed queries; -1 for none, or one that sees no key
    positions: Array
    low: Array  # the keys that any query of the tile sees
    high: Array


class _Tiling:
    """One call. A batch's arrays are [tiles, kv_heads, heads that share one, queries, columns]."""

    def __init__(
        self,
        call: Call,
        query: Array,
        key_rows: int,
        bias: Sequence[Array],
        *,
        heads: int,
        kv_heads: int | None,
        causal: bool,
        window: Window,
        scale: float | None,
    ) -> None:
        self.table = call.tables[0][:, : len(_Sequences._fields)]
        self.sequences, count = _Sequences(*self.table.T), len(self.table)
        self.query, self.dtype = query, accumulator(query.dtype)
        self.heads, self.kv_heads = heads, kv_heads or heads
        self.scale = (query.shape[1] // heads) ** -0.5 if scale is None else scale
        self.left, self.right = visible_span(causal, window)
        self.product = partial(jnp.einsum, precision=call.frame.precision)
        self.bias = bias[0].astype(self.dtype) if bias else None
        self.height = 1 if len(query) <= count else _side(len(query), count)
        self.width = _side(key_rows, count)
        most = len(query) if self.height == 1 else len(query) // self.height + count
        floats = self.width * (heads * self.height + 2 * query.shape[1] * self.kv_heads // heads)
        budget = _BATCH_ON_CPU if jax.default_backend() == "cpu" else _BATCH_ELSEWHERE
        self.batch_size = max(1, min(most, budget // floats))
        tiles = -(-self.sequences.queries // self.height)
        ends = jnp.cumsum(tiles)
        self.first_tiles, self.tile_count = ends - tiles, ends[-1]
        marks = jnp.zeros(most + self.batch_size, np.int32).at[ends].add(1, mode="drop")
        self.owners = jnp.minimum(jnp.cumsum(marks), count - 1)

    def batch(self, number: Array) -> _Batch:
        tiles = number * self.batch_size + jnp.arange(self.batch_size)
        owners = self.owners[tiles]
        own = _Sequences(*self.table[owners].T[..., None])
        places = (tiles - self.first_tiles[owners])[:, None] * self.height + jnp.arange(self.height)
        positions = own.keys - own.queries + places
        is_real = (places < own.queries) & (positions + self.right >= 0) & (own.keys > 0)
        low = jnp.maximum(positions[:, :1] - self.left, 0)
        high = jnp.minimum(positions[:, -1:] + (self.right + 1), own.keys)
        high = jnp.where(places[:, :1] < own.queries, high, low)
        rows = jnp.where(is_real, own.first_query + places, -1)
        return _Batch(own, places, rows, positions, low, high)

    def each_batch(self, step: Callable[[_Batch, Any], Any], state: Any) -> Any:
        count = -(-self.tile_count // self.batch_size)
        return lax.fori_loop(0, count, lambda number, x: step(self.batch(number), x), state)

    def each_run(self, batch: _Batch, step: Callable[[Array, Any], Any], state: Any) -> Any:
        """Call `step` with each run of keys' places [tiles, keys], which are -1 past the end."""

        def run(number: Array, state: Any) -> Any:
            keys = batch.low + number * self.width + jnp.arange(self.width)
            return step(jnp.where(keys < batch.high, keys, -1), state)

        return lax.fori_loop(0, -(-(batch.high - batch.low).max() // self.width), run, state)

    def of_queries(self, x: Array, batch: _Batch) -> Array:
        x = rows_at(x, batch.rows).astype(self.dtype)
        sizes = self.kv_heads, self.heads // self.kv_heads, x.shape[2] // self.heads
        return x.reshape(*x.shape[:2], *sizes).transpose(0, 2, 3, 1, 4)

    def put_queries(self, out: Array, batch: _Batch, x: Array) -> Array:
        rows = x.transpose(0, 3, 1, 2, 4).reshape(*batch.rows.shape, out.shape[1])
        return out.at[_targets(batch.rows)].set(rows.astype(out.dtype), mode="drop")

    def by_head(self, rows: Array) -> Array:
        """[tiles, keys, kv_heads * width] as [tiles, keys, kv_heads, width]."""
        sizes = self.kv_heads, rows.shape[2] // self.kv_heads
        return rows.astype(self.dtype).reshape(*rows.shape[:2], *sizes)

    def bias_rows(self, batch: _Batch, keys: Array, reach: Any) -> Array:
        return reach + jnp.clip(keys[:, None] - batch.positions[..., None], -reach, reach)

    def scores(
        self, batch: _Batch, keys: Array, queries: Array, rows: Array, reach: Any
    ) -> tuple[Array, Array]:
        """The scores of scaled `queries` with the `rows` of `keys`, and which are visible."""
        scores = self.product("thgqw,tkhw->thgqk", queries, rows)
        if self.bias is not None:
            picked = self.bias.at[self.bias_rows(batch, keys, reach)].get(mode="clip")
            scores += picked.transpose(0, 3, 1, 2).reshape(scores.shape)
        distances = keys[:, None] - batch.positions[..., None]
        is_visible = (distances >= -self.left) & (distances <= self.right) & (keys >= 0)[:, None]
        is_visible = (is_visible & (batch.rows >= 0)[..., None])[:, None, None]
        return jnp.where(is_visible, scores, -np.inf), is_visible

    def dropper(
        self, batch: _Batch, keys: Array, random_key: Array | None, rate: float
    ) -> Callable[[Array], Array]:
        """A function that applies dropout to the weights of a run of keys."""
        if random_key is None or not rate:
            return lambda x: x
        heads = batch.sequences.number * self.heads + jnp.arange(self.heads)
        rows = heads[..., None] * self.sequences.queries.max() + batch.places[:, None]
        places = rows[..., None] * self.sequences.keys.max() + keys[:, None, None]
        is_kept = uniform_at(random_key, places) >= np.float32(rate)
        return lambda x: jnp.where(is_kept.reshape(x.shape), x * keep_scale(rate), 0)


def _targets(rows: Array) -> Array:
    return jnp.where(rows < 0, DROPPED, rows)


def _new_rows(batch: _Batch, keys: Array) -> Array:
    own = batch.sequences
    return jnp.where(keys < own.cached, -1, own.first_new + keys - own.cached)


def _reach(call: Call, position: int) -> Any:
    inputs = call.op.inputs
    return call.size(inputs[position].shape[0]) // 2 if len(inputs) > position else 0


def _attend(
    tiling: _Tiling,
    read: Callable[[_Batch, Array], Sequence[Array]],
    out_width: int,
    reach: Any,
    random_key: Array | None = None,
    rate: float = 0.0,
) -> tuple[Array, Array]:
    """The result, and each head's greatest score and sum of weights: [rows, heads * 2]."""

    def attend_batch(batch: _Batch, results: tuple[Array, Array]) -> tuple[Array, Array]:
        queries = tiling.of_queries(tiling.query, batch) * tiling.scale

        def add_run(keys: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            (mixed, peak, total), (key_rows, values) = state, map(tiling.by_head, read(batch, keys))
            scores, _ = tiling.scores(batch, keys, queries, key_rows, reach)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            origin = jnp.where(new_peak == -np.inf, 0, new_peak)
            weights, decay = jnp.exp(scores - origin), jnp.exp(peak - origin)
            kept = tiling.dropper(batch, keys, random_key, rate)(weights)
            mixed = mixed * decay + tiling.product("thgqk,tkhw->thgqw", kept, values)
            return mixed, new_peak, total * decay + weights.sum(-1, keepdims=True)

        start = tuple(
            jnp.full((*queries.shape[:4], width), fill, tiling.dtype)
            for width, fill in ((out_width // tiling.heads, 0), (1, -np.inf), (1, 0))
        )
        mixed, peak, total = tiling.each_run(batch, add_run, start)
        peak, total = jnp.where(total == 0, 0, peak), jnp.where(total == 0, 1, total)
        return (
            tiling.put_queries(results[0], batch, mixed / total),
            tiling.put_queries(results[1], batch, jnp.concatenate([peak, total], -1)),
        )

    widths = out_width, 2 * tiling.heads
    start = tuple(jnp.zeros((len(tiling.query), width), tiling.dtype) for width in widths)
    return tiling.each_batch(attend_batch, start)


def _gradient(
    call: Call,
    saved: tuple[Array, Array],
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    dropout: float,
    **settings: Any,
) -> Sequence[Array | None]:
    query, key, value, _, _, random_key, *bias = inputs
    tiling, (d_out,) = _Tiling(call, query, len(key), bias, **settings), cotangents
    out, statistics = (resize_axis(x, 0, len(query)) for x in saved)
    reach = _reach(call, 7) if bias else 0  # the residuals come before the inputs

    def batch_back(batch: _Batch, state: tuple[Array, ...]) -> tuple[Array, ...]:
        queries, d_mixed = (
            tiling.of_queries(query, batch) * tiling.scale,
            tiling.of_queries(d_out, batch),
        )
        peak, total = jnp.split(tiling.of_queries(statistics, batch), 2, -1)
        expected = (d_mixed * tiling.of_queries(out, batch)).sum(-1, keepdims=True)

        def run_back(keys: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            (d_queries, d_key, d_value, *d_bias), rows = state, _new_rows(batch, keys)
            key_rows, values = (tiling.by_head(rows_at(x, rows)) for x in (key, value))
            scores, is_visible = tiling.scores(batch, keys, queries, key_rows, reach)
            weights = jnp.where(is_visible, jnp.exp(scores - peak) / total, 0)
            drop = tiling.dropper(batch, keys, random_key, dropout)
            d_weights = drop(tiling.product("thgqw,tkhw->thgqk", d_mixed, values))
            d_scores = jnp.where(is_visible, weights * (d_weights - expected), 0)

            def added(sums: Array, factors: Array, x: Array) -> Array:
                terms = tiling.product("thgqk,thgqw->tkhw", factors, x)
                terms = terms.reshape(*rows.shape, sums.shape[1])
                return sums.at[_targets(rows)].add(terms, mode="drop")

            if d_bias:
                terms = d_scores.reshape(len(rows), tiling.heads, *d_scores.shape[3:])
                places = tiling.bias_rows(batch, keys, reach)
                d_bias = [d_bias[0].at[places].add(terms.transpose(0, 2, 3, 1).astype(np.float64))]
            return (
                d_queries + tiling.product("thgqk,tkhw->thgqw", d_scores, key_rows),
                added(d_key, d_scores, queries),
                added(d_value, drop(weights), d_mixed),
                *d_bias,
            )

        d_queries, *rest = tiling.each_run(batch, run_back, (jnp.zeros_like(queries), *state[1:]))
        return tiling.put_queries(state[0], batch, d_queries * tiling.scale), *rest

    start = [jnp.zeros(x.shape, tiling.dtype) for x in (query, key, value)]
    start += [jnp.zeros(x.shape, np.float64) for x in bias if needs[6]]
    found = tiling.each_batch(batch_back, tuple(start))
    return *found[:3], None, None, None, *found[3:]


def _has_fixed_widths(*inputs: Any, **settings: Any) -> bool:
    """A padded width could not be cut into heads."""
    matrices = (x for x in inputs if isinstance(x, Tensor) and x.ndim == 2)
    return all(isinstance(x.shape[1], int) for x in matrices)


@KERNELS.add("attention", accepts=_has_fixed_widths, gradient=_gradient)
@with_tables(lambda *inputs, **settings: _table(inputs[3], inputs[4], None), _FORM)
def attention(
    call: Call,
    query: Array,
    key: Array,
    value: Array,
    query_lod: None,
    key_lod: None,
    random_key: Array | None,
    *bias: Array,
    dropout: float,
    save: bool,
    **settings: Any,
) -> tuple[Array, Any]:
    def read(batch: _Batch, keys: Array) -> list[Array]:
        return [rows_at(x, _new_rows(batch, keys)) for x in (key, value)]

    tiling = _Tiling(call, query, len(key), bias, **settings)
    out, statistics = _attend(
        tiling, read, call.padded_shape(call.shape)[1], _reach(call, 6), random_key, dropout
    )
    return out, (out, statistics)


@KERNELS.add("cached_attention", accepts=_has_fixed_widths)
@with_tables(lambda *inputs, **settings: _table(inputs[3], inputs[4], inputs[7]), _FORM)
def cached_attention(
    call: Call,
    query: Array,
    key: Array | None,
    value: Array | None,
    query_lod: None,
    key_lod: None,
    storage: Array,
    slots: Array,
    cached: None,
    key_start: Any,
    value_start: Any,
    *bias: Array,
    **settings: Any,
) -> Array:
    def read(batch: _Batch, keys: Array) -> list[Array]:
        is_cached, found = (keys >= 0) & (keys < batch.sequences.cached), []
        own_slots = rows_at(slots, batch.sequences.first_slot + keys)
        for new, start in ((key, key_start), (value, value_start)):
            rows = rows_at(storage, jnp.where(is_cached, own_slots + start, -1))
            found.append(rows if new is None else rows + rows_at(new, _new_rows(batch, keys)))
        return found

    tiling = _Tiling(call, query, len(slots) + (0 if key is None else len(key)), bias, **settings)
    return _attend(tiling, read, query.shape[1], _reach(call, 10))[0]


@KERNELS.add("put_rows")
def put_rows(call: Call, table: Array, ids: Array, *parts: Array) -> Array:
    targets = _targets(call.masked(ids, call.op.inputs[1].shape, [0], -1)[:, : len(parts)])
    rows = jnp.stack([resize(x, (len(ids), table.shape[1])) for x in parts], 1)
    return table.at[targets].set(rows, mode="drop")
