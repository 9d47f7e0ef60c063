"""Attention, and decoding with a key/value cache, against a loop over single queries."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import lodflow as lf
from lodflow import nn, ops
from lodflow_conformance import generator
from lodflow_conformance.batches import MIXED, Draw
from lodflow_conformance.cases.fused import _with_nan
from lodflow_conformance.cases.reductions import softmax
from lodflow_conformance.comparison import as_tensor, expect_close, in_precision
from lodflow_conformance.expectations import expect_equal
from lodflow_conformance.packed import Array, Packed
from lodflow_conformance.records import Case, Check


def attend(
    query: Packed,
    key: Packed,
    value: Packed,
    bias: Array | None = None,
    *,
    heads: int = 1,
    kv_heads: int | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    scale: float | None = None,
    dropout: float = 0.0,
    level: int = -1,
) -> Packed:
    """What `ops.attention` means."""
    queries, keys, values = (x.sequences(level) for x in (query, key, value))
    longest = [max(map(len, each), default=0) for each in (queries, keys)]
    kept = np.ones((len(queries), heads, *longest))
    kept = generator.dropout(0, kept, dropout) if dropout else kept
    group = heads // (kv_heads or heads)
    left, right = (np.inf if side is None else side for side in window)
    results = [np.zeros((len(rows), value.rows.shape[1] * group)) for rows in queries]
    for number, head in np.ndindex(len(queries), heads):
        q, result = (np.split(x[number], heads, 1)[head] for x in (queries, results))
        k, v = (np.split(x[number], heads // group, 1)[head // group] for x in (keys, values))
        for at, row in enumerate(q):
            distances = np.arange(len(k)) - (len(k) - len(q) + at)
            seen = (distances >= -left) & (distances <= (0 if causal else right))
            shifts = np.zeros(len(k))
            if bias is not None:
                reach = len(bias) // 2
                shifts = bias[reach + np.clip(distances, -reach, reach), head]
                seen &= shifts != -np.inf
            if not seen.any():
                continue
            scores = k[seen] @ row * (scale or len(row) ** -0.5) + shifts[seen]
            result[at] = (softmax(scores) * kept[number, head, at, : len(k)][seen]) @ v[seen]
    return query.with_sequences(results, value.rows.shape[1] * group)


def _attention_case(
    name: str, width: int, value_width: int, other: bool, reach: int | None = None, **options: Any
) -> Case:
    """The widths are the key's and the value's. With a `reach` there is a bias."""
    heads = options.get("heads", 1)
    group = heads // options.get("kv_heads", heads)

    def inputs(d: Draw) -> list[Any]:
        forms = ((width * group, False), (width, other), (value_width, other))
        packed = [d.sequences(size, depth=2, other=is_other) for size, is_other in forms]
        return packed if reach is None else [*packed, d.floats(2 * reach + 1, heads)]

    return Case(
        name,
        inputs,
        lambda q, k, v, bias=None: ops.attention(q, k, v, bias=bias, **options),
        lambda *xs: attend(*xs, **options),
    )


def _rows(d: Draw, width: int, lengths: list[int]) -> Packed:
    return Packed(d.floats(sum(lengths), width), [lengths])


def _joined(first: Packed, second: Packed) -> Packed:
    pairs = list(zip(first.sequences(), second.sequences(), strict=True))
    rows = np.concatenate([first.rows[:0], *(x for pair in pairs for x in pair)])
    return Packed(rows, [[len(a) + len(b) for a, b in pairs]])


def _picked(x: Packed, indices: list[int]) -> Packed:
    chosen = [x.sequences()[at] for at in indices]
    return Packed(np.concatenate([x.rows[:0], *chosen]), [list(map(len, chosen))])


# Each step: the sequences to select first, if any, and then the new rows of each.
_STEPS: list[tuple[list[int] | None, list[int]]] = [
    (None, [3, 0, 9]),
    (None, [1, 1, 1]),
    ([2, 2, 0, 1], [1, 2, 0, 1]),
    ([1, 3], [130, 1]),  # the storage grows
]
_DECODER: dict[str, Any] = {"heads": 4, "kv_heads": 2, "causal": True}
_IS_EARLIER = np.array([[True], [False], [False]])  # of the rows of a bias


def _decoding(wrap: Callable[..., Any], dtype: str) -> None:
    """Two layers with a cache, the second with a window and a bias."""
    d, cache = Draw(MIXED, "decoding"), nn.KeyValueCache(2, 6, dtype=dtype)
    bias = d.floats(5, 4)
    bias[2:, 0] = -np.inf  # so that a sequence's first row sees nothing through this head

    @wrap
    def step(q: lf.Tensor, k: lf.Tensor, v: lf.Tensor, bias: lf.Tensor, past: Any) -> Any:
        first = ops.attention(q, k, v, past=past[0], **_DECODER)
        second = ops.attention(q, v, k, past=past[1], window=(4, 0), bias=bias, **_DECODER)
        return first, second, past.positions

    history = [_rows(d, 6, [0, 0, 0])] * 2
    for indices, lengths in _STEPS:
        if indices is not None:
            cache.select(indices)
            history = [_picked(x, indices) for x in history]
        q, *new = (_rows(d, width, lengths) for width in (12, 6, 6))
        before = history[0].lengths[0]
        keys, values = history = list(map(_joined, history, new))
        given = (as_tensor(in_precision(x, dtype)) for x in (q, *new, bias))
        *found, positions = step(*given, cache.extend(lengths))
        wanted = (
            attend(q, keys, values, **_DECODER),
            attend(q, values, keys, bias, window=(4, 0), **_DECODER),
        )
        for layer, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
            expect_close(f"layer {layer}", ours, in_precision(theirs, dtype), slack=1)
        ranges = map(range, before, keys.lengths[0])
        expect_equal(positions.tolist(), list(map(list, ranges)))
        expect_equal(cache.lengths.tolist(), keys.lengths[0])
    expect_equal(getattr(step, "trace_count", 1), 1)


def _cross_attention(wrap: Callable[..., Any], dtype: str) -> None:
    d, cache = Draw(MIXED, "cross attention"), nn.KeyValueCache(1, 6, dtype=dtype)
    keys, values, query = (_rows(d, 6, x) for x in ([4, 0, 2], [4, 0, 2], [1, 3, 2, 0]))
    given = [as_tensor(in_precision(x, dtype)) for x in (keys, values, query)]
    wrap(lambda k, v, past: past[0].store(k, v))(*given[:2], cache.extend([4, 0, 2]))
    cache.select(beams := [0, 0, 1, 2])
    read = wrap(lambda q, past: ops.attention(q, None, None, heads=2, past=past[0]))
    wanted = attend(query, _picked(keys, beams), _picked(values, beams), heads=2)
    found = read(given[2], cache.extend([0] * 4))
    expect_close("the result", found, in_precision(wanted, dtype), slack=1)


CASES = [
    _attention_case("attention", 38, 6, True, heads=2),
    _attention_case("attention/causal", 6, 6, False, heads=3, causal=True),
    _attention_case("attention/causal_with_other_lengths", 6, 19, True, causal=True, scale=0.7),
    _attention_case("attention/dropout", 6, 6, True, heads=2, dropout=0.25, causal=True),
    _attention_case("attention/outer_level", 6, 6, True, heads=2, level=0),
    Case(
        "attention/one_tensor_as_key_and_value",
        lambda d: (d.sequences(6, other=True), d.sequences(6, scale=4)),
        lambda query, memory: ops.attention(query, memory, memory),
        lambda query, memory: attend(query, memory, memory),
    ),
    Case(
        "attention/nan_stays_in_its_sequence",
        lambda d: _with_nan(d.sequences(6)),
        lambda x: ops.attention(x, x, x, heads=2),
        lambda x: attend(x, x, x, heads=2),
        gradient=False,
    ),
    _attention_case("attention/kv_heads", 6, 10, True, heads=6, kv_heads=2, causal=True),
    _attention_case("attention/window", 6, 6, False, heads=2, window=(2, 1)),
    _attention_case("attention/window_with_one_side", 6, 6, True, heads=2, window=(None, 3)),
    _attention_case("attention/window_that_misses_all_keys", 6, 6, True, window=(0, 0)),
    _attention_case("attention/bias", 6, 6, True, reach=3, heads=3, scale=1.0),
    Case(
        "attention/bias_that_hides_every_key",
        lambda d: (d.sequences(6), d.sequences(6), d.floats(3, 2)),
        lambda q, k, bias: ops.attention(
            q, k, k, heads=2, bias=ops.where(_IS_EARLIER, bias, -np.inf)
        ),
        lambda q, k, bias: attend(q, k, k, np.where(_IS_EARLIER, bias, -np.inf), heads=2),
    ),
    _attention_case("attention/bias_of_one_row", 6, 6, True, reach=0, heads=2),
    _attention_case(
        "attention/every_option", 6, 4, True, 2, heads=4, kv_heads=2, window=(5, 2), dropout=0.25
    ),
    *(
        Check(
            f"cache/{check.__name__[1:]}-{mode}-{dtype}",
            functools.partial(check, wrap, dtype),
            (check, mode, dtype) == (_decoding, "compiled", "float32"),
        )
        for check in (_decoding, _cross_attention)
        for mode, wrap in (("eager", lambda function: function), ("compiled", lf.compile))
        for dtype in ("float32", "float64")
    ),
]
