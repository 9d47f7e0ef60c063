"""The compiled loops of attention.

`forward` and `backward` take one head and one block of queries at a time. A block's scores have a
row for each key and a lane for each query, so that softmax never sums across a vector, and the keys
outside a window are simply left out. `decode` is for a few queries, which would not fill the lanes.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from llvmlite import ir

from lodflow_numpy.tuned.gemm import PACKED
from lodflow_numpy.tuned.jit.compiler import Loop, inlined
from lodflow_numpy.tuned.jit.extension import (
    Floats,
    Floatx,
    Ints,
    gives_vector,
    instruction,
    invoke,
    is_given,
    lanes,
    null_like,
)
from lodflow_numpy.tuned.jit.ir_values import INT32, Lanes, constants
from lodflow_numpy.tuned.jit.random_bits import uniform_at
from lodflow_numpy.tuned.jit.rows import RUN, clear, exponentiate, length_of
from lodflow_numpy.tuned.jit.target import MASKS_ARE_FREE, TILE_VECTORS
from lodflow_numpy.tuned.jit.vectors import (
    lane_sum,
    larger,
    load,
    padded,
    prefetch,
    splat,
    store,
    where,
)

# Where a sequence's keys or values are: see `_row`.
Rows: TypeAlias = tuple[int, Ints, int, Floats, int, int, Floats, int]

_AHEAD = 8  # how many rows ahead of their use are prefetched
# Adding this leaves the nearest integer, plus the exponent's bias, in a float32's low bits.
_ROUNDER = 1.5 * 2**23 + 127
# A minimax fit of 2 ** x for x from -0.5 to 0.5, highest power first. Relative error: 1e-7.
_POWER_OF_TWO = (1.32647274e-3, 9.67151297e-3, 5.55073375e-2, 0.240222421, 0.693146978, 1.0)


@instruction(gives_vector)
def _exp_up_to_one(builder: ir.IRBuilder, x: Lanes) -> Lanes:
    """exp(x) for x <= 0, in two thirds of the steps that any x takes. Below -88 it is 0."""
    if not x.is_single:
        return x.each("exp")
    power = x.at_least(-88) * math.log2(math.e)
    rounded = power + _ROUNDER
    rest, result = power - (rounded - _ROUNDER), x.like(_POWER_OF_TWO[0])
    for coefficient in _POWER_OF_TWO[1:]:
        result = result * rest + coefficient
    places = constants(INT32, [23] * x.count)
    whole = builder.shl(builder.bitcast(rounded.value, places.type), places)
    return result * x.like(builder.bitcast(whole, x.value.type))


@inlined
def _copy(x: Floats, count: int, factor: float, out: Floats) -> None:
    for at in range(0, count, lanes(x)):
        store(out + at, count - at, load(x + at, count - at) * factor)


@inlined
def _prefetch_row(x: Floats, count: int) -> None:
    prefetch(x, -(-count // 16), 16)


@inlined
def _copy_head(x: Floats, width: int, out: Floats) -> None:
    """Copy one head of a row, and prefetch the next."""
    _prefetch_row(x + width, width)
    _copy(x, width, 1.0, out)


@inlined
def _blind_queries(queries: int, keys: int, right: int) -> int:
    """How many of a sequence's first queries see no key."""
    return max(0, queries - keys - right) if keys else queries


@inlined
def _columns(like: Floats, rows: int) -> int:
    """The lanes to compute for `rows` queries. Spare lanes cost less than a masked product."""
    unit = lanes(like) * (1 if MASKS_ARE_FREE else TILE_VECTORS)
    return (rows + unit - 1) // unit * unit


@inlined
def _scale_panels(x: Floats, depth: int, columns: int, scale: float) -> None:
    """Scale a packed matrix, and zero its spare lanes, which would else decay into denormals."""
    whole = lanes(x)
    panel = TILE_VECTORS * whole
    for lane in range(0, _columns(x, columns), whole):
        first = x + (lane // panel * panel * depth + lane % panel)
        for at in range(0, depth * panel, panel):
            store(first + at, whole, padded(columns - lane, load(first + at, whole) * scale, 0.0))


@inlined
def _bias_row(distance: int, reach: int) -> int:
    return reach + min(reach, max(-reach, distance))


# fmt: off
@inlined
def _spread_bias(
    bias: Floats, heads: int, reach: int, queries: int, keys: int, diagonals: Floats
) -> None:
    """A head's bias for query i and key j is `diagonals[keys - 1 - j + i]`."""
    for at in range(queries + keys):
        diagonals[at] = bias[_bias_row(queries - 1 - at, reach) * heads]


@inlined
def _row(at: int, rows: Rows) -> Floats:
    """Key or value `at` of a sequence: one of its cached rows, or else a new one."""
    cached, slots, start, storage, height, storage_row, new, new_row = rows
    if at < cached:
        return storage + min(max(slots[at] + start, 0), height - 1) * storage_row
    return new + (at - cached) * new_row


@inlined
def _four_rows(first: int, last: int, rows: Rows) -> tuple[Floats, ...]:
    """The rows from `first` on. Those past `last` repeat it."""
    a, b = _row(first, rows), _row(min(first + 1, last), rows)
    return a, b, _row(min(first + 2, last), rows), _row(min(first + 3, last), rows)


@inlined
def _peak(
    scores: Floats, pitch: int, count: int, diagonal: Floats, shift: int, left: int, right: int
) -> Floatx:
    """Add the bias to a vector of queries' scores, hide what they do not see, and find the maxima.

    `shift` is the first key's position less the first query's; `diagonal` is the bias of that pair.
    """
    whole, hidden = lanes(scores), splat(scores, -math.inf)
    if is_given(diagonal):
        for at in range(count):
            row = scores + at * pitch
            store(row, whole, load(row, whole) + load(diagonal + -at, whole))
    for at in range(min(count, whole - 1 - left - shift)):
        row = scores + at * pitch
        store(row, whole, padded(shift + at + left + 1, load(row, whole), hidden))
    for at in range(max(0, right + 1 - shift), count):
        row = scores + at * pitch
        store(row, whole, padded(shift + at - right, hidden, load(row, whole)))
    peak = hidden
    for at in range(count):
        peak = larger(peak, load(scores + at * pitch, whole))
    return where(peak == hidden, 0.0, peak)


@inlined
def _exponentiate(scores: Floats, pitch: int, count: int, peak: Floatx) -> Floatx:
    """Replace a vector of queries' scores by exp(score - peak). Returns the sums, with 1 for 0."""
    whole, total = lanes(scores), splat(scores, 0.0)
    for first in range(0, count, RUN):
        part = splat(scores, 0.0)
        for at in range(first, min(count, first + RUN)):
            weight = _exp_up_to_one(load(scores + at * pitch, whole) - peak)
            store(scores + at * pitch, whole, weight)
            part += weight
        total += part
    return where(total == 0.0, 1.0, total)


@inlined
def _mix(
    product: int, rows: int, width: int, count: int, weights: Floats, pitch: int, x: Floats,
    out: Floats, out_row: int,
) -> None:
    """out [rows, width] = weights [count, rows], transposed, times x [count, width]."""
    for done in range(0, count, RUN):
        invoke(
            product, rows, width, min(RUN, count - done), weights + done * pitch, 1, pitch,
            x + done * width, width, out, out_row, out if done else null_like(out), out_row, 0,
        )


@Loop
def forward(
    begin: int, end: int, scratch: Floats, block: int, room: int, product: int, pack: int,
    heads: int, group: int, width: int, value_width: int, left: int, right: int, scale: float,
    query_offsets: Ints, key_offsets: Ints,
    query: Floats, query_row: int, key: Floats, key_row: int, value: Floats, value_row: int,
    bias: Floats, reach: int,
    slot_offsets: Ints, slots: Ints, key_start: int, value_start: int,
    storage: Floats, height: int, storage_row: int, out: Floats, fewest: int,
    stream: int, rate: float, keep_scale: float, max_queries: int, max_keys: int,
) -> None:
    """The (sequence, head) pairs from `begin` to `end` that have `fewest` queries or more."""
    none, whole, out_row = null_like(out), lanes(out), heads * value_width
    queries_t = scratch
    shares = queries_t + block * width
    scores = shares + block
    keys_of_head = scores + room * block
    values_of_head = keys_of_head + room * width
    diagonals = values_of_head + room * value_width
    for pair in range(begin, end):
        sequence, head = pair // heads, pair % heads
        first_query, queries = query_offsets[sequence], length_of(query_offsets, sequence)
        if queries < fewest:
            continue
        cached, own_slots = 0, slots
        if is_given(slot_offsets):
            cached, own_slots = length_of(slot_offsets, sequence), slots + slot_offsets[sequence]
        first_key, keys = key_offsets[sequence], cached + length_of(key_offsets, sequence)
        if pair == begin or head % group == 0:
            key_rows = (
                cached, own_slots, key_start, storage, height, storage_row,
                key + first_key * key_row, key_row,
            )
            value_rows = (
                cached, own_slots, value_start, storage, height, storage_row,
                value + first_key * value_row, value_row,
            )
            for at in range(max(0, keys - queries - left), keys):
                row = _row(at, key_rows) + head // group * width
                _copy_head(row, width, keys_of_head + at * width)
                row = _row(at, value_rows) + head // group * value_width
                _copy_head(row, value_width, values_of_head + at * value_width)
        if is_given(bias):
            _spread_bias(bias + head, heads, reach, queries, keys, diagonals)
        own_queries = query + (first_query * query_row + head * width)
        mixed = out + (first_query * out_row + head * value_width)
        blind = _blind_queries(queries, keys, right)
        for at in range(blind):
            clear(mixed + at * out_row, value_width)
        for top in range(blind, queries, block):
            rows, position = min(block, queries - top), keys - queries + top
            low = max(0, position - left)
            count, columns = min(keys, position + rows + right) - low, _columns(out, rows)
            for at in range(top, top + rows):
                _prefetch_row(own_queries + (at * query_row + width), width)
                _prefetch_row(mixed + at * out_row, value_width)
            invoke(pack, width, rows, own_queries + top * query_row, 1, query_row, queries_t)
            _scale_panels(queries_t, width, rows, scale)
            invoke(
                product, count, columns, width, keys_of_head + low * width, width, 1,
                queries_t, PACKED, scores, block, none, 0, 0,
            )
            for lane in range(0, rows, whole):
                weights = scores + lane
                diagonal = diagonals + (keys - 1 - low + top + lane) if is_given(bias) else none
                peak = _peak(weights, block, count, diagonal, low - position - lane, left, right)
                store(shares + lane, whole, keep_scale / _exponentiate(weights, block, count, peak))
                number = (pair * max_queries + top + lane) * max_keys + low
                for at in range(count if rate > 0 else 0):
                    is_kept = uniform_at(out, stream, number + at, max_keys) >= rate
                    row = weights + at * block
                    store(row, whole, where(is_kept, load(row, whole), 0.0))
            results = mixed + top * out_row
            _mix(
                product, rows, value_width, count, scores, block,
                values_of_head + low * value_width, results, out_row,
            )
            for at in range(rows):
                _copy(results + at * out_row, value_width, shares[at], results + at * out_row)


@Loop
def backward(
    begin: int, end: int, first_head: int, last_head: int,
    scratch: Floats, block: int, room: int, product: int, pack: int,
    heads: int, group: int, width: int, value_width: int, left: int, right: int, scale: float,
    query_offsets: Ints, key_offsets: Ints,
    query: Floats, query_row: int, key: Floats, key_row: int, value: Floats, value_row: int,
    bias: Floats, reach: int,
    stream: int, rate: float, keep_scale: float, max_queries: int, max_keys: int,
    d_out: Floats, d_out_row: int, d_query: Floats, d_key: Floats, d_value: Floats, d_bias: Floats,
) -> None:
    """The (sequence, key head) pairs from `begin` to `end` whose head is in the given range."""
    none, whole, kv_heads = null_like(query), lanes(query), heads // group
    queries_t = scratch
    d_mixed_t = queries_t + block * width
    scores = d_mixed_t + block * value_width
    d_scores = scores + room * block
    keys_of_head = d_scores + room * block
    values_of_head = keys_of_head + room * width
    d_keys = values_of_head + room * value_width
    d_values = d_keys + room * width
    diagonals = d_values + room * value_width
    d_diagonals = diagonals + (room + max_queries + block)
    for pair in range(begin, end):
        sequence, kv_head = pair // kv_heads, pair % kv_heads
        if not first_head <= kv_head < last_head:
            continue
        first_query, queries = query_offsets[sequence], length_of(query_offsets, sequence)
        first_key, keys = key_offsets[sequence], length_of(key_offsets, sequence)
        for at in range(keys):
            row = key + ((first_key + at) * key_row + kv_head * width)
            _copy_head(row, width, keys_of_head + at * width)
            row = value + ((first_key + at) * value_row + kv_head * value_width)
            _copy_head(row, value_width, values_of_head + at * value_width)
            _prefetch_row(d_key + ((first_key + at) * kv_heads + kv_head) * width, width)
            row = d_value + ((first_key + at) * kv_heads + kv_head) * value_width
            _prefetch_row(row, value_width)
        clear(d_keys, keys * width)
        clear(d_values, keys * value_width)
        blind = _blind_queries(queries, keys, right)
        for head in range(kv_head * group, (kv_head + 1) * group):
            if is_given(bias):
                _spread_bias(bias + head, heads, reach, queries, keys, diagonals)
                clear(d_diagonals, queries + keys + whole)
            d_queries = d_query + (first_query * heads + head) * width
            for at in range(blind):
                clear(d_queries + at * heads * width, width)
            for top in range(blind, queries, block):
                rows, position = min(block, queries - top), keys - queries + top
                low = max(0, position - left)
                count, columns = min(keys, position + rows + right) - low, _columns(query, rows)
                own_queries = query + ((first_query + top) * query_row + head * width)
                d_mixed = d_out + ((first_query + top) * d_out_row + head * value_width)
                for at in range(rows):
                    _prefetch_row(own_queries + (at * query_row + width), width)
                    _prefetch_row(d_mixed + (at * d_out_row + value_width), value_width)
                    _prefetch_row(d_queries + (top + at) * heads * width, width)
                invoke(pack, width, rows, own_queries, 1, query_row, queries_t)
                _scale_panels(queries_t, width, rows, scale)
                invoke(pack, value_width, rows, d_mixed, 1, d_out_row, d_mixed_t)
                _scale_panels(d_mixed_t, value_width, rows, keep_scale)
                invoke(
                    product, count, columns, width, keys_of_head + low * width, width, 1,
                    queries_t, PACKED, scores, block, none, 0, 0,
                )
                invoke(
                    product, count, columns, value_width, values_of_head + low * value_width,
                    value_width, 1, d_mixed_t, PACKED, d_scores, block, none, 0, 0,
                )
                for lane in range(0, rows, whole):
                    weights, d_weights = scores + lane, d_scores + lane
                    corner, shift = keys - 1 - low + top + lane, low - position - lane
                    diagonal = diagonals + corner if is_given(bias) else none
                    peak = _peak(weights, block, count, diagonal, shift, left, right)
                    share = 1.0 / _exponentiate(weights, block, count, peak)
                    number = ((sequence * heads + head) * max_queries + top + lane) * max_keys + low
                    expected = splat(query, 0.0)
                    for first in range(0, count, RUN):
                        part = splat(query, 0.0)
                        for at in range(first, min(count, first + RUN)):
                            weight = load(weights + at * block, whole) * share
                            d_weight = load(d_weights + at * block, whole)
                            if rate > 0:  # a weight's sign notes whether it was dropped
                                is_kept = uniform_at(query, stream, number + at, max_keys) >= rate
                                d_weight = where(is_kept, d_weight, 0.0)
                                store(d_weights + at * block, whole, d_weight)
                                weight = where(is_kept, weight, -weight)
                            store(weights + at * block, whole, weight)
                            part += weight * d_weight
                        expected += part
                    for at in range(count):
                        weight = load(weights + at * block, whole)
                        d_score = abs(weight) * (load(d_weights + at * block, whole) - expected)
                        store(d_weights + at * block, whole, d_score * scale)
                        store(weights + at * block, whole, larger(weight, 0.0) * keep_scale)
                        if is_given(d_bias):
                            row = d_diagonals + (corner - at)
                            store(row, whole, load(row, whole) + padded(rows - lane, d_score, 0.0))
                _mix(
                    product, rows, width, count, d_scores, block, keys_of_head + low * width,
                    d_queries + top * heads * width, heads * width,
                )
                sums = d_keys + low * width
                invoke(
                    product, count, width, rows, d_scores, block, 1, own_queries, query_row,
                    sums, width, sums, width, 0,
                )
                sums = d_values + low * value_width
                invoke(
                    product, count, value_width, rows, scores, block, 1, d_mixed, d_out_row,
                    sums, value_width, sums, value_width, 0,
                )
            for at in range(queries + keys if is_given(d_bias) else 0):
                d_bias[_bias_row(queries - 1 - at, reach) * heads + head] += d_diagonals[at]
        for at in range(keys):
            place = (first_key + at) * kv_heads + kv_head
            _copy(d_keys + at * width, width, 1.0, d_key + place * width)
            _copy(d_values + at * value_width, value_width, 1.0, d_value + place * value_width)


@Loop
def decode(
    begin: int, end: int, scores: Floats,
    heads: int, group: int, width: int, value_width: int, left: int, right: int, scale: float,
    query_offsets: Ints, key_offsets: Ints,
    query: Floats, query_row: int, key: Floats, key_row: int, value: Floats, value_row: int,
    bias: Floats, reach: int,
    slot_offsets: Ints, slots: Ints, key_start: int, value_start: int,
    storage: Floats, height: int, storage_row: int, out: Floats, fewest: int,
) -> None:
    """The (sequence, key head) pairs from `begin` to `end` with less than `fewest` queries.

    Rows are read where they lie, four at a time and once for all heads.
    """
    whole, kv_heads = lanes(out), heads // group
    for sequence in range(begin // kv_heads, (end + kv_heads - 1) // kv_heads):
        first_head = max(0, begin - sequence * kv_heads)
        last_head = min(kv_heads, end - sequence * kv_heads)
        own_heads = range(first_head * group, last_head * group)
        first_column, columns = first_head * width, (last_head - first_head) * width
        queries = length_of(query_offsets, sequence)
        cached, own_slots = length_of(slot_offsets, sequence), slots + slot_offsets[sequence]
        first_key, keys = key_offsets[sequence], cached + length_of(key_offsets, sequence)
        key_rows = (
            cached, own_slots, key_start, storage, height, storage_row,
            key + first_key * key_row, key_row,
        )
        value_rows = (
            cached, own_slots, value_start, storage, height, storage_row,
            value + first_key * value_row, value_row,
        )
        for line in range(queries if queries < fewest else 0):
            position, row = keys - queries + line, query_offsets[sequence] + line
            low, high = max(0, position - left), min(keys, position + right + 1)
            own_query, mixed = query + row * query_row, out + row * heads * value_width
            clear(mixed + first_column * group, columns * group)
            if high <= low:
                continue
            count, last = high - low, high - 1
            pitch = (count + 3) // 4 * 4
            for first in range(low, high, 4):
                a, b, c, d = _four_rows(first, last, key_rows)
                for ahead in range(first + _AHEAD, first + _AHEAD + 4):
                    _prefetch_row(_row(min(ahead, last), key_rows) + first_column, columns)
                for head in own_heads:
                    x, start = own_query + head * width, head // group * width
                    sum_a = sum_b = sum_c = sum_d = splat(out, 0.0)
                    for at in range(0, width, whole):
                        part, there, rest = load(x + at, width - at), start + at, width - at
                        sum_a += part * load(a + there, rest)
                        sum_b += part * load(b + there, rest)
                        sum_c += part * load(c + there, rest)
                        sum_d += part * load(d + there, rest)
                    found = scores + (head * pitch + first - low)
                    found[0], found[1] = lane_sum(sum_a), lane_sum(sum_b)
                    found[2], found[3] = lane_sum(sum_c), lane_sum(sum_d)
            for head in own_heads:
                weights = scores + head * pitch
                _copy(weights, count, scale, weights)
                for at in range(count if is_given(bias) else 0):
                    weights[at] += bias[_bias_row(low + at - position, reach) * heads + head]
                total = exponentiate(weights, count, 1.0, weights)[1]
                _copy(weights, count, 1.0 / total if total else 0.0, weights)
                for at in range(count, pitch):
                    weights[at] = 0
            for first in range(low, high, 4):
                a, b, c, d = _four_rows(first, last, value_rows)
                for ahead in range(first + _AHEAD, first + _AHEAD + 4):
                    _prefetch_row(_row(min(ahead, last), value_rows) + first_column, columns)
                for head in own_heads:
                    weights, x = scores + (head * pitch + first - low), mixed + head * value_width
                    of_a, of_b, of_c, of_d = weights[0], weights[1], weights[2], weights[3]
                    start = head // group * value_width
                    for at in range(0, value_width, whole):
                        there, rest = start + at, value_width - at
                        part = load(a + there, rest) * of_a + load(b + there, rest) * of_b
                        part += load(c + there, rest) * of_c
                        part += load(d + there, rest) * of_d
                        store(x + at, rest, load(x + at, rest) + part)
# fmt: on
