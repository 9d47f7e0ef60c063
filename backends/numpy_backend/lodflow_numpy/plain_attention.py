"""Attention in plain NumPy, for one block of a sequence's queries at a time.

The decomposition would pad each sequence to the longest, and copy a cache at every step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lodflow_core.backend import LoD, accumulator
from lodflow_numpy.random_numbers import uniform_at
from lodflow_ops.attention_ops import Window, visible_span
from lodflow_ops.dropout import keep_scale

Array = np.ndarray
Reader = Callable[[slice], Array]  # gives a range of one sequence's keys or values

_QUERIES, _KEYS = 64, 128  # in one product


class _Block(NamedTuple):
    sequence: int
    rows: slice  # of the packed queries
    first: int  # the first query's place in its sequence
    position: int  # and its position among the keys
    keys: range  # those of the sequence that any of the queries sees

    def chunks(self) -> Iterator[tuple[slice, slice]]:
        """Runs of the keys: where each is in the sequence, and among the block's scores."""
        for at in range(0, len(self.keys), _KEYS):
            run = self.keys[at : at + _KEYS]
            yield slice(run.start, run.stop), slice(at, at + _KEYS)


@dataclass
class _Attention:
    """The settings of one call. Its arrays are [kv_heads, heads that share one, rows, columns]."""

    query: Array
    bias: Array | None
    heads: int
    kv_heads: int | None
    causal: bool
    window: Window
    scale: float | None

    def __post_init__(self) -> None:
        self.dtype, self.groups = accumulator(self.query.dtype), self.kv_heads or self.heads
        width = self.query.shape[1] // self.heads
        self.factor = width**-0.5 if self.scale is None else self.scale
        self.left, self.right = visible_span(self.causal, self.window)

    def split(self, x: Array, is_shared: bool = False) -> Array:
        heads = self.groups if is_shared else self.heads
        x = x.reshape(len(x), self.groups, heads // self.groups, x.shape[1] // heads)
        return x.astype(self.dtype, copy=False).transpose(1, 2, 0, 3)

    def blocks(self, query_lod: LoD, key_counts: Array) -> Iterator[_Block]:
        """They leave out the queries that see no key."""
        sizes = np.stack([query_lod.offsets[0][:-1], query_lod.lengths(), key_counts], 1)
        for sequence, (row, queries, keys) in enumerate(sizes.tolist()):
            blind = max(0, queries - keys - self.right) if keys else queries
            for top in range(blind, queries, _QUERIES):
                count, position = min(_QUERIES, queries - top), keys - queries + top
                seen = range(max(0, position - self.left), min(keys, position + count + self.right))
                yield _Block(sequence, slice(row + top, row + top + count), top, position, seen)

    def distances(self, block: _Block) -> Array:
        positions = block.position + np.arange(block.rows.stop - block.rows.start)
        return np.arange(block.keys.start, block.keys.stop) - positions[:, None]

    def bias_rows(self, block: _Block, reach: int) -> Array:
        return reach + self.distances(block).clip(-reach, reach)

    def against(self, block: _Block, x: Array, read: Reader) -> Array:
        """The product of each of the block's rows of `x` with each key or value."""
        x = self.split(x[block.rows])
        products = np.empty((*x.shape[:3], len(block.keys)), self.dtype)
        for keys, columns in block.chunks():
            np.matmul(x, self.split(read(keys), True).mT, out=products[..., columns])
        return products

    def weights(self, block: _Block, read_keys: Reader) -> Array:
        scores = self.against(block, self.query, read_keys)
        scores *= self.factor
        if self.bias is not None:
            rows = self.bias_rows(block, len(self.bias) // 2)
            scores += self.bias.T[:, rows].reshape(scores.shape).astype(self.dtype, copy=False)
        if self.causal or self.window:
            distances = self.distances(block)
            np.copyto(scores, -np.inf, where=(distances < -self.left) | (distances > self.right))
        peak = scores.max(-1, keepdims=True)
        is_blind = peak == -np.inf  # the bias hides every key
        scores -= np.where(is_blind, 0, peak)
        np.exp(scores, out=scores)
        scores /= scores.sum(-1, keepdims=True) + is_blind
        return scores

    def mixed(self, block: _Block, weights: Array, read: Reader) -> Array:
        """The weighted sums of keys or values, as packed rows."""
        parts = (weights[..., at] @ self.split(read(keys), True) for keys, at in block.chunks())
        return _packed(sum(parts, next(parts)))


def _packed(x: Array) -> Array:
    return x.transpose(2, 0, 1, 3).reshape(x.shape[2], -1)


def _rows_of(x: Array, lod: LoD, block: _Block) -> Array:
    return x[slice(*lod.offsets[0][block.sequence : block.sequence + 2])]


def _dropout(
    block: _Block, shape: Any, key: Array, rate: float, query_lod: LoD, key_lod: LoD
) -> Callable[[Array], Array]:
    """A function that applies the block's dropout mask."""
    if not rate:
        return lambda x: x
    heads = block.sequence * shape[0] * shape[1] + np.arange(shape[0] * shape[1])
    rows = heads[:, None] * query_lod.longest() + block.first + np.arange(shape[2])
    places = rows[..., None] * key_lod.longest() + np.arange(block.keys.start, block.keys.stop)
    is_kept = uniform_at(key, places).reshape(shape) >= rate
    return lambda x: np.where(is_kept, x * keep_scale(rate), 0)


def attention(
    query: Array,
    key: Array,
    value: Array,
    query_lod: LoD,
    key_lod: LoD,
    random_key: Array,
    bias: Array | None = None,
    *,
    dropout: float,
    save: bool,
    **settings: Any,
) -> tuple[Array, None]:
    call = _Attention(query, bias, **settings)
    out = np.zeros((len(query), value.shape[1] * call.heads // call.groups), query.dtype)
    for block in call.blocks(query_lod, key_lod.lengths()):
        weights = call.weights(block, _rows_of(key, key_lod, block).__getitem__)
        drop = _dropout(block, weights.shape, random_key, dropout, query_lod, key_lod)
        values = _rows_of(value, key_lod, block)
        out[block.rows] = call.mixed(block, drop(weights), values.__getitem__)
    return out, None


def attention_gradient(
    saved: None,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    dropout: float,
    **settings: Any,
) -> tuple[Array | None, ...]:
    query, key, value, query_lod, key_lod, random_key, *biases = inputs
    bias = biases[0] if biases else None
    call, (d_out,) = _Attention(query, bias, **settings), cotangents
    d_query, d_key, d_value = (np.zeros(x.shape, x.dtype) for x in (query, key, value))
    d_bias = np.zeros(bias.shape) if bias is not None and needs[6] else None
    for block in call.blocks(query_lod, key_lod.lengths()):
        keys, values, d_keys, d_values = (
            _rows_of(x, key_lod, block) for x in (key, value, d_key, d_value)
        )
        weights = call.weights(block, keys.__getitem__)
        drop = _dropout(block, weights.shape, random_key, dropout, query_lod, key_lod)
        d_scores = drop(call.against(block, d_out, values.__getitem__))
        d_scores -= (weights * d_scores).sum(-1, keepdims=True)
        d_scores *= weights
        if d_bias is not None:
            rows = call.bias_rows(block, len(d_bias) // 2).ravel()
            for head, terms in enumerate(d_scores.reshape(call.heads, -1)):
                d_bias[:, head] += np.bincount(rows, terms, len(d_bias))
        d_scores *= call.factor
        d_query[block.rows] = call.mixed(block, d_scores, keys.__getitem__)
        for total, factors, x in ((d_keys, d_scores, query), (d_values, drop(weights), d_out)):
            terms = (factors.mT @ call.split(x[block.rows])).sum(1, keepdims=True)
            total[block.keys.start : block.keys.stop] += _packed(terms)
    d_bias = None if d_bias is None else d_bias.astype(query.dtype)
    return d_query, d_key, d_value, None, None, None, d_bias


def _cached_rows(storage: Array, slots: Array, start: int, new: Array, run: slice) -> Array:
    old, count = storage[slots[run] + start], len(slots)
    fresh = new[max(0, run.start - count) : max(0, run.stop - count)]
    return np.concatenate([old, fresh]) if len(fresh) else old


def cached_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    query_lod: LoD,
    key_lod: LoD | None,
    storage: Array,
    slots: Array,
    cached: LoD,
    key_start: int,
    value_start: int,
    bias: Array | None = None,
    **settings: Any,
) -> Array:
    call, out = _Attention(query, bias, **settings), np.zeros(query.shape, query.dtype)
    if key is None or value is None or key_lod is None:
        key, value, key_lod = storage[:0], storage[:0], LoD(0 * cached.offsets[0])
    for block in call.blocks(query_lod, cached.lengths() + key_lod.lengths()):
        read = partial(_cached_rows, storage, _rows_of(slots, cached, block))
        weights = call.weights(block, partial(read, key_start, _rows_of(key, key_lod, block)))
        read_values = partial(read, value_start, _rows_of(value, key_lod, block))
        out[block.rows] = call.mixed(block, weights, read_values)
    return out
