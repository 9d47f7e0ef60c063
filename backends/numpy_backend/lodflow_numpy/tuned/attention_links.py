"""Attention as steps of a tape. With so few rows, the threads get equal numbers of heads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_core.backend import LoD
from lodflow_numpy.tuned import arrays, attention, attention_loops, gemm, threads
from lodflow_numpy.tuned.arrays import INT64, Array
from lodflow_numpy.tuned.table import FLOAT32
from lodflow_numpy.tuned.tape import Given, Matrix, Tape, Unfit, link
from lodflow_ops.attention_ops import Window, visible_span


def _sizes(
    rows: int,
    query_lod: LoD,
    key_lod: LoD,
    cached: LoD | None,
    heads: int,
    kv_heads: int,
    widths: int,
) -> tuple[Any, ...]:
    """The offsets; the count, work and scratch of `forward` and of `decode`; its block and room."""
    offsets = arrays.offsets_over(query_lod, rows), arrays.offsets_over(key_lod, rows)
    count = len(offsets[0]) - 1
    if len(offsets[1]) - 1 != count or (cached and len(cached.offsets[0]) - 1 != count):
        raise Unfit
    # Bounds are good enough, and take no pass over the lengths.
    old = cached.longest() if cached else 0
    block, room, size = attention.scratch(
        FLOAT32, attention.FORWARD_BLOCK, rows, old + rows, widths, 1
    )
    scores = (rows + count) * (old + rows // count + 16) * heads
    has_blocks = cached is None or rows >= attention.FEWEST_FOR_BLOCKS
    return (
        *(*offsets, count * heads * has_blocks, scores * (widths + threads.TRANSCENDENTAL), size),
        *(count * kv_heads, scores * 2 * widths, heads * (old + rows + 3), block, room),
    )


def _cache(rows: int, storage: Array, slots: Array, cached: LoD, width: int) -> tuple[Any, ...]:
    height, count = len(storage), cached.rows
    if count and not height:
        raise Unfit
    storage, storage_row = arrays.spaced_rows(storage, FLOAT32, (height, width))
    return (
        cached.offsets[0],
        arrays.dense(slots[:count], INT64, (count,)),
        storage,
        height,
        storage_row,
    )


def _write(
    tape: Tape,
    matrices: Sequence[Matrix],
    lods: Sequence[Given | None],
    cache: tuple[Any, ...],
    bias: Array | None,
    *,
    heads: int,
    kv_heads: int | None,
    causal: bool,
    window: Window,
    scale: float | None,
) -> Matrix:
    (query, key, value), kv_heads, is_cached = matrices, kv_heads or heads, lods[2] is not None
    width, value_width = query.width // heads, value.width // kv_heads
    if heads % kv_heads or key.width != kv_heads * width or (is_cached and width != value_width):
        raise Unfit
    sizes = tape.each_run("aaiiiiiiii", _sizes, *lods, heads, kv_heads, width + value_width)
    out, reach = tape.new(heads * value_width), 0 if bias is None else len(bias) // 2
    shared = (
        *(heads, heads // kv_heads, width, value_width, *visible_span(causal, window)),
        *(width**-0.5 if scale is None else scale, *sizes[:2]),
        *(*query.spaced, *key.spaced, *value.spaced, tape.weight(bias, (2 * reach + 1, heads))),
        *(reach, *cache, out, attention.FEWEST_FOR_BLOCKS * is_cached),
    )
    tape.split(
        *(attention_loops.forward[FLOAT32], *sizes[2:4], tape.scratch(sizes[4]), *sizes[8:]),
        *(gemm.product[FLOAT32], gemm.pack[FLOAT32], *shared, *attention.NO_DROPOUT, 0, 0),
    )
    if is_cached:
        tape.split(attention_loops.decode[FLOAT32], *sizes[5:7], tape.scratch(sizes[7]), *shared)
    return out


@link("attention", "mmmgggw", lambda *inputs, dropout, **settings: not dropout)
def _write_plain(tape: Tape, *inputs: Any, dropout: float, **settings: Any) -> Matrix:
    lods, bias = (*inputs[3:5], None), inputs[6] if inputs[6:] else None
    return _write(tape, inputs[:3], lods, attention.NO_CACHE, bias, **settings)


@link("cached_attention", "mmmgggggggw")
def _write_cached(tape: Tape, *inputs: Any, **settings: Any) -> Matrix:
    _, key, _, query_lod, key_lod, storage, slots, cached, *starts = inputs[:10]
    words = tape.each_run("aaaii", _cache, storage, slots, cached, key.width)
    cache = *words[:2], *map(tape.number, starts), *words[2:]
    bias = inputs[10] if inputs[10:] else None
    return _write(tape, inputs[:3], (query_lod, key_lod, cached), cache, bias, **settings)
