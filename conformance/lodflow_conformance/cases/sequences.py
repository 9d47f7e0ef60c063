"""Ops that pool, move and pad the rows of sequences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import lodflow as lf
from lodflow import ops
from lodflow_conformance.batches import Draw
from lodflow_conformance.cases.reductions import softmax
from lodflow_conformance.packed import Array, Packed, keeping_lod, stacked
from lodflow_conformance.records import Case

_POOLS: dict[str, Callable[[Array], Array]] = {
    "max": lambda rows: rows.max(0),
    "min": lambda rows: rows.min(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
    "sqrt": lambda rows: rows.sum(0) / np.sqrt(len(rows)),
}
_SPECIAL = Packed(
    np.array([1, np.nan, 2, -np.inf, -np.inf, np.inf, 1, -np.inf, 0, 1e4, 1e4 - 1]),
    [[3, 2, 0, 2, 2, 2]],
)


def pool(x: Packed, mode: str, level: int = -1, empty: float = 0, dtype: Any = None) -> Any:
    row_shape = x.rows.shape[1:]
    pooled = [
        _POOLS[mode](rows) if len(rows) else np.full(row_shape, empty)
        for rows in x.sequences(level)
    ]
    return x.outside(level, stacked(pooled, row_shape, dtype or x.rows.dtype))


def _pool_case(mode: str) -> Case:
    return Case(
        f"sequence_pool/{mode}",
        lambda d: d.sequences(19),
        lambda x: ops.sequence_pool(x, mode),
        lambda x: pool(x, mode),
    )


def _softmax(x: Packed, level: int = -1) -> Packed:
    return x.with_sequences([softmax(rows, 0) for rows in x.sequences(level)])


def _expand(x: Array, like: Packed, level: int = -1) -> Packed:
    rows = [row for row, group in zip(x, like.sequences(level), strict=True) for _ in group]
    return like.with_rows(stacked(rows, x.shape[1:]))


def _repeat(x: Packed, repeats: Any) -> Packed:
    counts = np.broadcast_to(repeats, len(x.lengths[0]))
    pairs = zip(x.items(0), counts, strict=True)
    return x.with_items([item for item, count in pairs for _ in range(count)], 0)


def _concat(parts: list[Packed], level: int = -1) -> Packed:
    groups = zip(*(part.items(level) for part in parts), strict=True)
    return parts[0].with_items([[x for items in group for x in items] for group in groups], level)


def _subscripted(x: Packed, key: slice, level: int = -1) -> Packed:
    return x.with_items([items[key] for items in x.items(level)], level)


def _slice_inputs(draw: Draw) -> tuple[Packed, Array, Array]:
    lengths = np.array(draw.lengths()[0], np.int64)
    return draw.sequences(5), lengths // 3, (lengths + 1) // 2


def _slice_each(x: Packed, starts: Array, lengths: Array) -> Packed:
    triples = zip(x.items(), starts, lengths, strict=True)
    return x.with_items([items[start : start + length] for items, start, length in triples])


def _filter(x: Packed, keep: Packed) -> Packed:
    pairs = zip(x.sequences(), keep.sequences(), strict=True)
    return x.with_items([list(rows[mask]) for rows, mask in pairs])


def _pad(x: Packed, value: Any = 0, length: int | None = None, level: int = -1) -> Any:
    sizes = [max(lengths, default=0) for lengths in x.lengths[level:]]
    sizes[0] = sizes[0] if length is None else length
    padded = np.full((len(x.lengths[level]), *sizes, *x.rows.shape[1:]), value, x.rows.dtype)

    def fill(place: tuple[int, ...], item: Any) -> None:
        if isinstance(item, list):
            for at, part in enumerate(item):
                fill((*place, at), part)
        else:
            padded[place] = item

    fill((), x.items(level))
    return x.outside(level, padded)


def _unpad(padded: Array, lengths: Array) -> Packed:
    rows = [row for block, length in zip(padded, lengths, strict=True) for row in block[:length]]
    return Packed(stacked(rows, padded.shape[2:]), [lengths.tolist()])


def _conv(
    x: Packed, weight: Array, before: int, dilation: int = 1, bias: Any = 0, level: int = -1
) -> Packed:
    def convolve(rows: Array) -> Array:
        result = np.zeros((len(rows), weight.shape[2])) + bias
        for position in range(len(rows)):
            for tap, matrix in enumerate(weight):
                if 0 <= (source := position - before + tap * dilation) < len(rows):
                    result[position] += rows[source] @ matrix
        return result

    return x.with_sequences([convolve(rows) for rows in x.sequences(level)], weight.shape[2])


def _strided_conv(x: Packed, weight: Array, zeros: tuple[int, int], stride: int) -> Packed:
    size, share, outputs = weight.shape
    groups = x.rows.shape[1] // share
    joined = np.arange(groups * share)[:, None] // share == np.arange(outputs) // (
        outputs // groups
    )
    whole = np.tile(weight, (1, groups, 1)) * joined

    def convolve(rows: Array) -> Array:
        padded = np.pad(rows, (zeros, (0, 0)))
        starts = range(0, len(padded) - size + 1 if len(rows) else 0, stride)
        return stacked([np.tensordot(padded[at : at + size], whole) for at in starts], (outputs,))

    return x.with_items([convolve(rows) for rows in x.sequences()])


def _deep(draw: Draw) -> Packed:
    return draw.sequences(5, depth=3)


CASES = [
    *map(_pool_case, _POOLS),
    Case(
        "sequence_pool/outer_levels",
        _deep,
        lambda x: [ops.sequence_pool(x, mode, level=at % 3) for at, mode in enumerate(_POOLS)],
        lambda x: [pool(x, mode, at % 3) for at, mode in enumerate(_POOLS)],
    ),
    Case(
        "sequence_pool/empty_value",
        lambda d: d.sequences(2, 5),
        lambda x: [ops.sequence_pool(x, mode, empty_value=-7) for mode in _POOLS],
        lambda x: [pool(x, mode, empty=-7) for mode in _POOLS],
    ),
    Case(
        "sequence_pool/integers",
        lambda d: (d.ids(-(2**57), 2**57), d.ids(100, 256, dtype="uint8"), d.truths()),
        lambda *xs: [ops.sequence_pool(x, mode) for x in xs for mode in ("max", "min", "sum")],
        lambda *xs: [(pool(x, "max"), pool(x, "min"), pool(x, "sum", dtype=np.int64)) for x in xs],
    ),
    Case(
        "sequence_pool/uint64",
        lambda d: d.ids(0, 2**64, dtype="uint64"),
        lambda x: (ops.sequence_pool(x, "max"), ops.sequence_pool(x, "min")),
        lambda x: (pool(x, "max"), pool(x, "min")),
    ),
    Case(
        "sequence_pool/special_values",
        lambda d: _SPECIAL,
        lambda x: [ops.sequence_pool(x, mode) for mode in _POOLS],
        lambda x: [pool(x, mode) for mode in _POOLS],
        gradient=False,
    ),
    Case("sequence_softmax", lambda d: d.sequences(19), ops.sequence_softmax, _softmax),
    Case(
        "sequence_softmax/outer_level",
        lambda d: d.sequences(depth=2, scale=3),
        lambda x: ops.sequence_softmax(x, level=0),
        lambda x: _softmax(x, 0),
    ),
    Case(
        "sequence_softmax/special_values",
        lambda d: Packed(np.array([1, np.nan, -np.inf, 0, 1e4, 1e4 - 1, -900]), [[2, 2, 0, 2, 1]]),
        ops.sequence_softmax,
        _softmax,
        gradient=False,
    ),
    Case(
        "sequence_lengths",
        lambda d: d.ids(0, 3, depth=3),
        lambda x: [ops.sequence_lengths(x, level=level) for level in (-1, 0, 1)],
        lambda x: [x.outside(at, np.array(x.lengths[at], np.int64)) for at in (-1, 0, 1)],
    ),
    Case(
        "sequence_positions",
        lambda d: d.ids(0, 3, depth=2),
        lambda x: [ops.sequence_positions(x, level=level) for level in (-1, 0)],
        lambda x: [
            x.with_sequences([np.arange(len(rows)) for rows in x.sequences(at)]) for at in (-1, 0)
        ],
    ),
    Case(
        "sequence_expand",
        lambda d: (d.floats(d.count(), 5), d.floats(d.count(-2)), d.ids(0, 3, depth=2)),
        lambda x, outer, like: (
            ops.sequence_expand(x, like),
            ops.sequence_expand(outer, like, level=0),
        ),
        lambda x, outer, like: (_expand(x, like), _expand(outer, like, 0)),
    ),
    Case(
        "sequence_repeat",
        lambda d: (d.sequences(5, depth=2), d.integers(0, 3, d.count(-2))),
        lambda x, counts: (ops.sequence_repeat(x, counts), ops.sequence_repeat(x, 2)),
        lambda x, counts: (_repeat(x, counts), _repeat(x, 2)),
    ),
    Case(
        "sequence_repeat/rows",
        lambda d: (d.floats(d.count(), 5), d.integers(0, 3, d.count())),
        lambda x, counts: (ops.sequence_repeat(x, counts), ops.sequence_repeat(x, 0)),
        lambda x, counts: (np.repeat(x, counts, 0), x[:0]),
    ),
    Case(
        "sequence_concat",
        lambda d: (_deep(d), d.sequences(5, depth=3, other=True)),
        lambda a, b: [ops.sequence_concat([a, b, a], level=level) for level in (-1, 0, 1)],
        lambda a, b: [_concat([a, b, a], level) for level in (-1, 0, 1)],
    ),
    Case(
        "sequence_reverse",
        _deep,
        lambda x: [ops.sequence_reverse(x, level=level) for level in (-1, 0, 1)],
        lambda x: [_subscripted(x, np.s_[::-1], level) for level in (-1, 0, 1)],
    ),
    Case("sequence_slice", _slice_inputs, ops.sequence_slice, _slice_each),
    Case(
        "sequence_slice/clip",
        _deep,
        lambda x: (
            ops.sequence_slice(x, 1, 2, clip=True),
            ops.sequence_slice(x, -2, clip=True),
            ops.sequence_slice(x, length=1, level=1, clip=True),
        ),
        lambda x: (
            _subscripted(x, np.s_[1:3]),
            _subscripted(x, np.s_[-2:]),
            _subscripted(x, np.s_[:1], 1),
        ),
    ),
    Case(
        "sequence_filter",
        lambda d: (d.sequences(5, depth=2), d.truths(depth=2)),
        ops.sequence_filter,
        _filter,
    ),
    Case("sequence_pad", lambda d: d.sequences(5), ops.sequence_pad, _pad),
    Case(
        "sequence_pad/value_and_length",
        lambda d: (d.sequences(5, depth=2), d.floats(5), d.ids(0, 9)),
        lambda x, row, ids: (ops.sequence_pad(x, row, length=20), ops.sequence_pad(ids, -1)),
        lambda x, row, ids: (_pad(x, row, 20), _pad(ids, -1)),
    ),
    Case(
        "sequence_pad/outer_levels",
        _deep,
        lambda x: (ops.sequence_pad(x, 0.5, level=1), ops.sequence_pad(x, level=0, length=4)),
        lambda x: (_pad(x, 0.5, level=1), _pad(x, length=4, level=0)),
    ),
    Case(
        "sequence_mask",
        lambda d: d.ids(1, 3, depth=2),
        lambda x: (ops.sequence_mask(x), ops.sequence_mask(x, length=4, level=0)),
        lambda x: [keeping_lod(lambda p: p > 0)(p) for p in (_pad(x), _pad(x, 0, 4, 0))],
    ),
    Case(
        "sequence_unpad",
        lambda d: (d.floats(d.count(), 20, 5), np.array(d.lengths()[0], np.int64)),
        lambda padded, lengths: (
            ops.sequence_unpad(padded, lengths),
            lf.from_padded(padded, lengths),
        ),
        lambda padded, lengths: [_unpad(padded, lengths)] * 2,
    ),
    Case(
        "sequence_unpad/undoes_padding",
        _deep,
        lambda x: (
            ops.sequence_unpad(ops.sequence_pad(x, np.nan), ops.sequence_lengths(x)),
            ops.sequence_unpad(ops.sequence_pad(x, np.nan, level=1), x.lod),
        ),
        lambda x: (x, x),
    ),
    Case(
        "sequence_conv",
        lambda d: (d.sequences(5), d.floats(3, 5, 7), d.floats(7)),
        ops.sequence_conv,
        lambda x, weight, bias: _conv(x, weight, 1, bias=bias),
    ),
    Case(
        "sequence_conv/paddings",
        lambda d: (d.sequences(5, depth=2), d.floats(2, 5, 7)),
        lambda x, weight: (
            ops.sequence_conv(x, weight),
            ops.sequence_conv(x, weight, padding="causal", dilation=2),
            ops.sequence_conv(x, weight, padding=3, level=0),
            ops.sequence_conv(x, weight, padding="valid", dilation=2),
        ),
        lambda x, weight: (
            _conv(x, weight, 0),
            _conv(x, weight, 2, dilation=2),
            _conv(x, weight, 3, level=0),
            _subscripted(_conv(x, weight, 0, dilation=2), np.s_[:-2]),
        ),
    ),
    Case(
        "sequence_conv/stride_and_groups",
        lambda d: (d.sequences(6, depth=2), d.floats(3, 3, 6)),
        lambda x, weight: (
            ops.sequence_conv(x, weight, stride=2, groups=2),
            ops.sequence_conv(x, weight[:, :1], padding=(3, 1), groups=6),
        ),
        lambda x, weight: (
            _strided_conv(x, weight, (1, 1), 2),
            _strided_conv(x, weight[:, :1], (3, 1), 1),
        ),
    ),
]
