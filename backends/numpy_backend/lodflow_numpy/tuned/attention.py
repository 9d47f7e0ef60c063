"""Attention on packed sequences, with or without a cache.

The backward pass computes the weights again, so memory grows with the rows and not their square.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_numpy.tuned import arrays, attention_loops, gemm, threads
from lodflow_numpy.tuned.arrays import INT64, Array, Shape
from lodflow_numpy.tuned.jit.target import PANEL_BYTES
from lodflow_numpy.tuned.randomness import dropout_settings
from lodflow_numpy.tuned.table import KERNELS, is_float
from lodflow_ops.attention_ops import Window, visible_span

# The least queries in a block. The backward pass sums over them, so it gains from more.
FORWARD_BLOCK, _BACKWARD_BLOCK = 16, 32
FEWEST_FOR_BLOCKS = 4  # a sequence with a cache and fewer queries is decoded row by row
NO_CACHE, NO_DROPOUT = (None, None, 0, 0, None, 0, 0), (0, 0.0, 1.0)

# The span of each thread, the size of its scratch memory, and the arguments that follow that.
Launch = tuple[list[tuple[int, int]], int, tuple[Any, ...]]


def scratch(
    dtype: np.dtype, least: int, queries: int, keys: int, widths: int, copies: int
) -> tuple[int, int, int]:
    """The queries in a block, the room for keys, and the size of one thread's scratch memory."""
    panel = PANEL_BYTES // dtype.itemsize
    block, room = -(-least // panel) * panel, -(-keys // panel) * panel
    size = block * (widths + 1) + copies * (room * (block + widths + 1) + queries + block)
    return block, room, size


class _Plan:
    """All that follows from a call's sizes and settings, which the layers of a model share."""

    def __init__(
        self,
        dtype: np.dtype,
        query_shape: Shape,
        value_shape: Shape,
        query_lod: LoD,
        key_lod: LoD | None,
        cached: LoD | None,
        heads: int,
        kv_heads: int | None,
        causal: bool,
        window: Window,
        scale: float | None,
        thread_count: int,  # only so that another count gets another plan
    ) -> None:
        (rows, full_width), (key_rows, full_value_width) = query_shape, value_shape
        kv_heads, key_lod = kv_heads or heads, key_lod or LoD(0 * query_lod.offsets[0])
        width, value_width = full_width // heads, full_value_width // kv_heads
        offsets = arrays.offsets_over(query_lod, rows), arrays.offsets_over(key_lod, key_rows)
        counts = {len(lod.offsets[0]) for lod in (query_lod, key_lod, cached or key_lod)}
        if len(counts) > 1 or heads % kv_heads:
            raise ValueError("A kernel was given queries and keys that do not pair up.")
        self.dtype, self.heads, self.kv_heads = dtype, heads, kv_heads
        self.query_shape, self.out_shape = (rows, heads * width), (rows, heads * value_width)
        self.key_shape = key_rows, kv_heads * width
        self.value_shape = key_rows, kv_heads * value_width
        self._widths, self._span = width + value_width, visible_span(causal, window)
        self._queries, self._keys = query_lod.lengths(), key_lod.lengths()
        if cached is not None:
            self._keys = self._keys + cached.lengths()
        self.longest = query_lod.longest(), int(self._keys.max(initial=0))
        self._fewest = 0 if cached is None else FEWEST_FOR_BLOCKS
        scale = width**-0.5 if scale is None else scale
        self._sizes = (heads, heads // kv_heads, width, value_width, *self._span, scale, *offsets)

    def _spans(self, queries: Array, units: int, cost: int) -> list[tuple[int, int]]:
        """Cut the sequences, of `units` parts each, into a span of equal work for each thread.

        `cost` is the work for one score of one head, in multiply-adds.
        """
        count = len(queries) * units
        # A short sequence costs about as much as if it filled a vector.
        costs = (queries + 1) * (np.minimum(self._keys, sum(self._span) + 1) + 16)
        parts = threads.count_for(int(costs.sum()) * self.heads * cost, count, compiled=True)
        if parts == 1:
            return [(0, count)]
        each = np.repeat(costs, units)
        middles = each.cumsum() - each / 2
        inner = middles.searchsorted(each.sum() / parts * np.arange(1, parts))
        return list(pairwise([0, *inner.tolist(), count]))

    def _blocked(self, least: int, units: int, copies: int) -> Launch:
        dtype, widths = self.dtype, self._widths
        block, room, size = scratch(dtype, least, *self.longest, widths, copies)
        cost = (widths + threads.TRANSCENDENTAL) * copies
        arguments = (block, room, gemm.product[dtype], gemm.pack[dtype], *self._sizes)
        return self._spans(self._queries, units, cost), size, arguments

    @functools.cached_property
    def forward(self) -> Launch | None:
        is_needed = self.longest[0] >= self._fewest
        return self._blocked(FORWARD_BLOCK, self.heads, 1) if is_needed else None

    @functools.cached_property
    def backward(self) -> Launch:
        return self._blocked(_BACKWARD_BLOCK, self.kv_heads, 2)

    @functools.cached_property
    def decode(self) -> Launch | None:
        if not (is_decoded := self._queries < self._fewest).any():
            return None
        spans = self._spans(self._queries * is_decoded, self.kv_heads, 2 * self._widths)
        return spans, self.heads * (self.longest[1] + 3), self._sizes

    def inputs(self, query: Array, key: Array, value: Array, bias: Array | None) -> tuple[Any, ...]:
        """The arguments that follow a launch's."""
        dtype, reach = self.dtype, 0
        if bias is not None:
            bias = arrays.dense(bias, dtype, (2 * (reach := len(bias) // 2) + 1, self.heads))
        return (
            *arrays.spaced_rows(query, dtype, self.query_shape),
            *arrays.spaced_rows(key, dtype, self.key_shape),
            *arrays.spaced_rows(value, dtype, self.value_shape),
            *(bias, reach),
        )


_plan = functools.lru_cache(maxsize=8)(_Plan)


def _run(loop: Any, dtype: np.dtype, launch: Launch, rest: tuple[Any, ...]) -> None:
    spans, size, arguments = launch
    if len(spans) == 1:
        loop[dtype](*spans[0], arrays.empty((size,), dtype), *arguments, *rest)
    else:
        calls = [(*span, arrays.empty((size,), dtype), *arguments, *rest) for span in spans]
        threads.run_calls(loop[dtype], calls)


def _gradient(
    plan: _Plan,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    dropout: float,
    **settings: Any,
) -> tuple[Array | None, ...]:
    query, key, value, _, _, random_key, *biases = inputs
    bias = biases[0] if biases else None
    (spans, size, arguments), dtype, kv_heads = plan.backward, plan.dtype, plan.kv_heads
    gradients = [arrays.empty(each.shape, dtype) for each in (query, key, value)]
    d_bias = np.zeros(bias.shape, dtype) if bias is not None and needs[6] else None
    arguments += (
        *plan.inputs(query, key, value, bias),
        *(dropout_settings(random_key, dropout) if dropout else NO_DROPOUT),
        *plan.longest,
        *arrays.cotangent_rows(cotangents[0], dtype, plan.out_shape),
        *(*gradients, d_bias),
    )
    shares = [(*span, 0, kv_heads) for span in spans]
    if d_bias is not None:  # one thread sums each column, so that their count changes no bit
        parts = min(len(spans), kv_heads)
        edges = pairwise(kv_heads * part // parts for part in range(parts + 1))
        shares = [(0, spans[-1][1], *heads) for heads in edges]
    calls = [(*share, arrays.empty((size,), dtype), *arguments) for share in shares]
    threads.run_calls(attention_loops.backward[dtype], calls)
    return *gradients, None, None, None, d_bias


@KERNELS.add("attention", accepts=is_float, gradient=_gradient)
def attention(
    query: Array,
    key: Array,
    value: Array,
    query_lod: LoD,
    key_lod: LoD,
    random_key: Array | None,
    bias: Array | None = None,
    *,
    heads: int,
    kv_heads: int | None,
    causal: bool,
    window: Window,
    scale: float | None,
    dropout: float,
    save: bool,
) -> tuple[Array, _Plan]:
    dtype, settings = query.dtype, (heads, kv_heads, causal, window, scale, threads.pool.size)
    plan = _plan(dtype, query.shape, value.shape, query_lod, key_lod, None, *settings)
    out = arrays.empty(plan.out_shape, dtype)
    randomness = dropout_settings(random_key, dropout) if dropout else NO_DROPOUT
    rest = (*plan.inputs(query, key, value, bias), *NO_CACHE, out, 0, *randomness, *plan.longest)
    assert plan.forward is not None
    _run(attention_loops.forward, dtype, plan.forward, rest)
    return out, plan


@KERNELS.add("cached_attention", accepts=is_float)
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
    *,
    heads: int,
    kv_heads: int | None,
    causal: bool,
    window: Window,
    scale: float | None,
) -> Array:
    if key is None or value is None:
        key = value = storage[:0]
    dtype, settings = query.dtype, (heads, kv_heads, causal, window, scale, threads.pool.size)
    plan = _plan(dtype, query.shape, value.shape, query_lod, key_lod, cached, *settings)
    height, count = len(storage), cached.rows
    if plan.key_shape != plan.value_shape or (count and not height):
        raise ValueError("A kernel was given a cache that does not fit its other inputs.")
    storage, storage_row = arrays.spaced_rows(storage, dtype, (height, plan.key_shape[1]))
    out = arrays.empty(plan.out_shape, dtype)
    rest = (
        *plan.inputs(query, key, value, bias),
        *(cached.offsets[0], arrays.dense(slots[:count], INT64, (count,)), key_start, value_start),
        *(storage, height, storage_row, out, FEWEST_FOR_BLOCKS),
    )
    if plan.forward is not None:
        _run(attention_loops.forward, dtype, plan.forward, (*rest, *NO_DROPOUT, 0, 0))
    if plan.decode is not None:
        _run(attention_loops.decode, dtype, plan.decode, rest)
    return out
