"""The ops on matrices of 8-bit integers.

A row is rounded to integers, most of which fit a byte. The tiles multiply those. The few larger
ones, the outliers, are multiplied one by one afterwards, so the sums are exact.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_core.compiler import Tensor
from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import INT64, Array
from lodflow_numpy.tuned.jit.byte_tiles import (
    CHUNK,
    CHUNK_WORDS,
    LINE,
    OUTLIER_COLUMNS,
    TILE,
    add_outliers,
    load_bytes,
    load_sums,
    load_weights,
    multiply_bytes,
    store_chunk,
)
from lodflow_numpy.tuned.jit.compiler import Loop, inlined
from lodflow_numpy.tuned.jit.extension import Floats, Ints, Words, is_given, lanes
from lodflow_numpy.tuned.jit.vectors import (
    lane_max,
    lane_sum,
    larger,
    load,
    on_stack,
    prefetch,
    splat,
    store,
)
from lodflow_numpy.tuned.table import FLOAT32, KERNELS
from lodflow_numpy.tuned.tape import ROWS, Matrix, Tape, link, per_row
from lodflow_ops.quantized import GROUP, LEAST_PEAK, LEVELS_IN_MEAN, PANEL, ZERO, values_shape

UINT8, INT32 = np.dtype(np.uint8), np.dtype(np.int32)
_TILE_ROWS, _TILE_COLUMNS = TILE.rows, TILE.panels * PANEL
_LEAVES_ZERO_POINT = TILE.instruction == "vpdpbusd"  # its tile ignores the chunks' fifth words
_BLOCK_ROWS, _BLOCK_COLUMNS = 96, 128  # of sums, which are finished while they are in the cache
_ROUNDED_ROWS = 3 * _BLOCK_ROWS  # for each thread at once, which bounds their memory
_MAX_DEPTH = 2**31 // (ZERO * 2 * LEVELS_IN_MEAN)  # deeper sums could overflow
_LEAST_AHEAD = 1024  # words
# A rounded row is a record of words: what to add to its sums, its count of outliers, the chunks,
# the outliers' places, and their values.
_HEADER = 2


# fmt: off
@Loop
def _round_rows(
    begin: int, end: int, x: Floats, x_row: int,
    depth: int, records: Words, record_words: int, steps: Floats,
) -> None:
    single, chunks = np.float32, (depth + CHUNK - 1) // CHUNK
    for row in range(begin, end):
        source, record, width = x + row * x_row, records + row * record_words, lanes(x)
        high = sizes = other_high = other_sizes = splat(x, 0.0)
        for at in range(0, depth, 2 * width):
            one = abs(load(source + at, depth - at))
            other = abs(load(source + at + width, depth - at - width))
            high, other_high = larger(high, one), larger(other_high, other)
            sizes, other_sizes = sizes + one, other_sizes + other
        peak = max(lane_max(larger(high, other_high)), single(LEAST_PEAK))
        total, count, addend = lane_sum(sizes + other_sizes), 0, 0
        record[0], record[1], steps[row] = 0, 0, math.nan
        if math.isnan(total) or math.isinf(peak):
            continue
        ratio = max(peak / max(total, peak) * single(depth), single(1))
        levels = single(4) * np.floor(ratio * single(LEVELS_IN_MEAN / 4) + single(0.5))
        doubling, places = single(2) * levels / peak, record + (_HEADER + chunks * CHUNK_WORDS)
        for first in range(0, depth, CHUNK):
            chunk = record + (_HEADER + (first >> 4) * CHUNK_WORDS)
            left, free = depth - first, places + count
            count += store_chunk(source + first, left, doubling, chunk, free, first)
            if _LEAVES_ZERO_POINT:
                addend -= ZERO * (np.int16(chunk[4]) + (chunk[4] >> 16))
        for n in range(count):
            places[count + n] = value = (math.floor(source[places[n]] * doubling) + 1) >> 1
            addend -= ZERO * value
        record[0], record[1], steps[row] = addend, count, peak / levels


@inlined
def _multiply_block(
    rows: int, columns: int, chunks: int, a: Words, a_row: int, b: Words, sums: Words
) -> None:
    """While the tiles of one strip of columns run, each prefetches its share of the next."""
    groups, tiles = chunks * (CHUNK // GROUP), (rows + _TILE_ROWS - 1) // _TILE_ROWS
    step = (_TILE_COLUMNS * (CHUNK // GROUP) + tiles - 1) // tiles
    for column in range(0, columns, _TILE_COLUMNS):
        weights, panels = b + column * groups, (columns - column + PANEL - 1) // PANEL
        ahead = weights + max(groups * _TILE_COLUMNS, _LEAST_AHEAD)
        for row in range(0, rows, _TILE_ROWS):
            multiply_bytes(
                min(_TILE_ROWS, rows - row), panels, chunks, a + row * a_row, a_row, weights,
                sums + (row * _BLOCK_COLUMNS + column), _BLOCK_COLUMNS, ahead, step,
            )
            ahead += step * chunks


@Loop
def _multiply(
    begin: int, end: int, by_rows: int, rows: int, columns: int, depth: int,
    records: Words, record_words: int, steps: Floats,
    weights: Words, scale: Floats, bias: Floats, out: Floats,
) -> None:
    """The rows or the columns from `begin` to `end`."""
    top, bottom, first, last = (begin, end, 0, columns) if by_rows else (0, rows, begin, end)
    block, chunks = on_stack(records, _BLOCK_ROWS * _BLOCK_COLUMNS), (depth + CHUNK - 1) // CHUNK
    groups = chunks * (CHUNK // GROUP)
    while top < bottom:
        blocks = (bottom - top + _BLOCK_ROWS - 1) // _BLOCK_ROWS
        height = min(bottom - top, -((top - bottom) // (blocks * _TILE_ROWS)) * _TILE_ROWS)
        for column in range(first, last, _BLOCK_COLUMNS):
            width, panels = min(_BLOCK_COLUMNS, last - column), weights + column * groups
            left = records + (top * record_words + _HEADER)
            _multiply_block(height, width, chunks, left, record_words, panels, block)
            for row in range(top, top + height):
                record, sums = records + row * record_words, block + (row - top) * _BLOCK_COLUMNS
                for at in range(0, width if record[1] else 0, OUTLIER_COLUMNS):
                    add_outliers(
                        sums + at, record[1], record + (_HEADER + chunks * CHUNK_WORDS),
                        panels + at * groups, groups * LINE, (width - at + PANEL - 1) // PANEL,
                    )
                target, addend, step = out + (row * columns + column), record[0], steps[row]
                prefetch(target + 4 * columns, _BLOCK_COLUMNS // LINE, LINE)
                for at in range(0, width, lanes(out)):
                    result = load_sums(sums + at, addend) * load(scale + (column + at), width - at)
                    result *= step
                    if is_given(bias):
                        result += load(bias + (column + at), width - at)
                    store(target + at, width - at, result)
        top += height
# fmt: on


def _checked(values: Array, depth: int, columns: int) -> Array:
    return arrays.dense(values, UINT8, values_shape(depth, columns))


def _record_words(depth: int) -> int:
    # An outlier is 32 steps or more, and a row's mean under 19. So fewer than 5 in 8 are outliers.
    return _HEADER + -(-depth // CHUNK) * CHUNK_WORDS + 2 * (5 * depth // 8 + 1)


def _accepts_product(x: Tensor, values: Tensor, *rest: Any) -> bool:
    groups = values.shape[1]
    return x.dtype == FLOAT32 and isinstance(groups, int) and groups * GROUP <= _MAX_DEPTH


def _multiply_rows(x: Array, right: tuple[Any, ...], out: Array) -> None:
    (rows, depth), columns, words = x.shape, out.shape[1], _record_words(x.shape[1])
    left = depth, arrays.empty((rows, words), INT32), words, np.empty(rows, FLOAT32)
    source = arrays.spaced_rows(x, FLOAT32, x.shape)
    threads.run_range(_round_rows[FLOAT32], rows, x.size * threads.TRANSCENDENTAL, *source, *left)
    # With few rows, each thread reads only its own share of the weights.
    by_rows = rows > _BLOCK_ROWS or columns <= _TILE_COLUMNS
    threads.run_range(
        *(_multiply[FLOAT32], rows if by_rows else columns, (rows + 4) * columns * depth // 2),
        *(by_rows, rows, columns, *left, *right, out),
        unit=_TILE_ROWS if by_rows else _TILE_COLUMNS,
    )


@KERNELS.add("quantized_linear", accepts=_accepts_product)
def quantized_linear(x: Array, values: Array, scale: Array, bias: Array | None) -> Array:
    (rows, depth), columns = x.shape, len(scale)
    out, weights = arrays.empty((rows, columns), FLOAT32), _checked(values, depth, columns)
    right = weights, *(arrays.optional(each, FLOAT32, (columns,)) for each in (scale, bias))
    parts = -(-rows // (_ROUNDED_ROWS * threads.pool.size))
    for part in range(parts):
        own = slice(rows * part // parts, rows * (part + 1) // parts)
        _multiply_rows(x[own], right, out[own])
    return out


@link("quantized_linear", "mw")
def _write_product(
    tape: Tape, x: Matrix, values: Array, scale: Array, bias: Array | None
) -> Matrix:
    depth, columns = x.width, len(scale)
    records, out = tape.new(_record_words(depth), dtype=INT32), tape.new(columns)
    left, work = (depth, *records.spaced, tape.new()), per_row(depth * threads.TRANSCENDENTAL)
    tape.split(_round_rows[FLOAT32], ROWS, work, *x.spaced, *left)
    tape.split(
        *(_multiply[FLOAT32], columns, per_row(columns * depth // 2, 2 * columns * depth)),
        *(False, ROWS, columns, *left, tape.weight(values, values_shape(depth, columns), UINT8)),
        *(tape.weight(scale, (columns,)), tape.weight(bias, (columns,)), out),
        unit=_TILE_COLUMNS,
    )
    return out


def _has_single_scale(values: Tensor, scale: Tensor, *rest: Any) -> bool:
    return scale.dtype == FLOAT32


@Loop
def _expand(
    begin: int, end: int, columns: int, groups: int, weights: Words, scale: Floats, out: Floats
) -> None:
    for row in range(begin, end):
        for at in range(0, columns, lanes(out)):
            line = weights + ((at >> 4) * groups + (row >> 2)) * LINE
            result = load_weights(line + (at & 15), row & 3) * load(scale + at, columns - at)
            store(out + (row * columns + at), columns - at, result)


@KERNELS.add("dequantize", accepts=_has_single_scale)
def dequantize(values: Array, scale: Array, depth: int) -> Array:
    columns = len(scale)
    weights, out = _checked(values, depth, columns), arrays.empty((depth, columns), FLOAT32)
    threads.run_range(
        *(_expand[FLOAT32], depth, out.size * threads.STREAMED, columns, weights.shape[1]),
        *(weights, arrays.dense(scale, FLOAT32, (columns,)), out),
    )
    return out


# fmt: off
@Loop
def _look_up(
    begin: int, end: int, ids: Ints, columns: int, depth: int,
    weights: Words, scale: Floats, out: Floats,
) -> None:
    groups = (depth + CHUNK - 1) // CHUNK * (CHUNK // GROUP)
    for row in range(begin, end):
        column, following = ids[row], ids[min(row + 1, end - 1)]
        prefetch(weights + (following >> 4) * groups * LINE, groups, LINE)
        for at in range(0, depth, lanes(out)):
            result = splat(out, 0.0)
            if 0 <= column < columns:
                line = weights + ((column >> 4) * groups + (at >> 2)) * LINE
                result = load_bytes(line + (column & 15), groups - (at >> 2)) * scale[column]
            store(out + (row * depth + at), depth - at, result)
# fmt: on


@KERNELS.add("dequantize_columns", accepts=_has_single_scale)
def dequantize_columns(values: Array, scale: Array, ids: Array, depth: int) -> Array:
    columns, out = len(scale), arrays.empty((*ids.shape, depth), FLOAT32)
    threads.run_range(
        *(_look_up[FLOAT32], ids.size, out.size * threads.TRANSCENDENTAL, arrays.dense(ids, INT64)),
        *(columns, depth, _checked(values, depth, columns)),
        *(arrays.dense(scale, FLOAT32, (columns,)), out),
    )
    return out
