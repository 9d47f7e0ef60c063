"""Matrix products of float16 and bfloat16, summed in float32.

With few rows, reading the right operand is most of the work, so it is widened in registers. With
many, it is widened a part at a time for the float32 product.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow_core.backend import is_bfloat16
from lodflow_numpy import plain
from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.casts import narrowed, widened
from lodflow_numpy.tuned.jit.compiler import Loop, inlined
from lodflow_numpy.tuned.jit.extension import Floats, Halves, is_given, lanes
from lodflow_numpy.tuned.jit.narrow import load_narrow, load_whole, store_narrow
from lodflow_numpy.tuned.jit.vectors import lane_sum, load, splat, store
from lodflow_numpy.tuned.table import FLOAT32

_FEW_ROWS = 32
_SUMS = 1 << 14  # how many are in progress at once; they stay in the cache
_PART = 1 << 20  # elements of the right operand that are widened at once
_MIN_PART_COLUMNS = 384
_MIN_OWN_CALL = 1 << 15  # elements that a matrix of a stack needs to be worth a call
_READING = 2  # reading the right operand takes as long as multiplying it by this many rows
_GAP = 32  # between rows of scratch memory, which would otherwise share their sets in the cache


# fmt: off
@inlined
def _widen_rows(
    rows: int, count: int, x: Halves, x_row: int, out: Floats, out_row: int, brain: int
) -> None:
    """Each row of `out` is filled up to a whole vector with zeros, as all of it is without `x`."""
    for row in range(rows):
        for at in range(0, count, lanes(out)):
            part = load_narrow(x + (row * x_row + at), count - at if is_given(x) else 0, brain)
            store(out + (row * out_row + at), lanes(out), part)


@inlined
def _add_four_rows(
    rows: int, width: int, a: Floats, a_row: int, b: Halves, b_row: int,
    sums: Floats, sums_row: int, brain: int,
) -> None:
    """sums += a[:, :4] @ b[:4], for a `width` of whole pairs of vectors."""
    n = lanes(a)
    for at in range(0, width, 2 * n):
        p0, p1, p2, p3 = b + at, b + (at + b_row), b + (at + 2 * b_row), b + (at + 3 * b_row)
        u0, v0 = load_whole(p0, brain), load_whole(p0 + n, brain)
        u1, v1 = load_whole(p1, brain), load_whole(p1 + n, brain)
        u2, v2 = load_whole(p2, brain), load_whole(p2 + n, brain)
        u3, v3 = load_whole(p3, brain), load_whole(p3 + n, brain)
        left, target = a, sums + at
        for _ in range(rows):
            a0, a1, a2, a3 = left[0], left[1], left[2], left[3]
            u = load(target, n) + a0 * u0 + a1 * u1 + a2 * u2 + a3 * u3
            v = load(target + n, n) + a0 * v0 + a1 * v1 + a2 * v2 + a3 * v3
            store(target, n, u)
            store(target + n, n, v)
            left, target = left + a_row, target + sums_row


@Loop
def _by_rows(
    begin: int, end: int, left: Floats, span: int, rows: int, depth: int, a: Halves, a_row: int,
    b: Halves, b_row: int, bias: Halves, out: Halves, out_row: int, brain: int,
) -> None:
    """For a `b` whose rows are contiguous. `left` has room for `a`, and then for the sums."""
    n, left_row, sums_row = lanes(left), depth + _GAP, span + _GAP
    sums = left + rows * left_row
    _widen_rows(rows, depth, a, a_row, left, left_row, brain)
    for first in range(begin, end, span):
        width = min(span, end - first)
        paired, fours = width - width % (2 * n), depth - depth % 4
        _widen_rows(rows, width, bias + (first if is_given(bias) else 0), 0, sums, sums_row, brain)
        for step in range(0, fours, 4):
            right = b + (step * b_row + first)
            if brain:  # each call is compiled for its own format
                _add_four_rows(rows, paired, left + step, left_row, right, b_row, sums, sums_row, 1)
            else:
                _add_four_rows(rows, paired, left + step, left_row, right, b_row, sums, sums_row, 0)
        for step in range(0 if paired < width else fours, depth):  # the rows and columns left over
            for at in range(paired if step < fours else 0, width, n):
                part = load_narrow(b + (step * b_row + first + at), width - at, brain)
                for row in range(rows):
                    target = sums + (row * sums_row + at)
                    store(target, n, load(target, n) + left[row * left_row + step] * part)
        for row in range(rows):
            for at in range(0, width, n):
                total = load(sums + (row * sums_row + at), n)
                store_narrow(out + (row * out_row + first + at), width - at, total, brain)


@inlined
def _dot_tile(
    depth: int, upper: Floats, lower: Floats, b0: Halves, b1: Halves, b2: Halves, b3: Halves,
    above: Floats, below: Floats, brain: int,
) -> None:
    """Add the products of two rows and four columns to `above` and `below`."""
    n = lanes(upper)
    u0 = u1 = u2 = u3 = v0 = v1 = v2 = v3 = splat(upper, 0.0)
    for at in range(0, depth, n):
        if at + n <= depth:
            c0, c1 = load_whole(b0 + at, brain), load_whole(b1 + at, brain)
            c2, c3 = load_whole(b2 + at, brain), load_whole(b3 + at, brain)
        else:
            rest = depth - at
            c0, c1 = load_narrow(b0 + at, rest, brain), load_narrow(b1 + at, rest, brain)
            c2, c3 = load_narrow(b2 + at, rest, brain), load_narrow(b3 + at, rest, brain)
        u, v = load(upper + at, n), load(lower + at, n)
        u0, u1, u2, u3 = u0 + u * c0, u1 + u * c1, u2 + u * c2, u3 + u * c3
        v0, v1, v2, v3 = v0 + v * c0, v1 + v * c1, v2 + v * c2, v3 + v * c3
    for at, total in enumerate((u0, u1, u2, u3)):
        above[at] += lane_sum(total)
    for at, total in enumerate((v0, v1, v2, v3)):
        below[at] += lane_sum(total)


@Loop
def _by_columns(
    begin: int, end: int, left: Floats, span: int, rows: int, depth: int, a: Halves, a_row: int,
    b: Halves, b_step: int, bias: Halves, out: Halves, out_row: int, brain: int,
) -> None:
    """`_by_rows` for a `b` whose columns are contiguous. The sums have a spare row."""
    left_row, sums_row = depth + _GAP, span + _GAP
    sums = left + rows * left_row
    _widen_rows(rows, depth, a, a_row, left, left_row, brain)
    for first in range(begin, end, span):
        width = min(span, end - first)
        start = bias + (first if is_given(bias) else 0)
        _widen_rows(rows + 1, width, start, 0, sums, sums_row, brain)
        for at in range(0, width, 4):
            b0, last = b + (first + at) * b_step, width - 1 - at
            b1, b2 = b0 + min(1, last) * b_step, b0 + min(2, last) * b_step
            b3 = b0 + min(3, last) * b_step
            for row in range(0, rows, 2):
                upper, lower = left + row * left_row, left + min(row + 1, rows - 1) * left_row
                above = sums + (row * sums_row + at)
                if brain:
                    _dot_tile(depth, upper, lower, b0, b1, b2, b3, above, above + sums_row, 1)
                else:
                    _dot_tile(depth, upper, lower, b0, b1, b2, b3, above, above + sums_row, 0)
        for row in range(rows):
            for at in range(0, width, lanes(left)):
                total = load(sums + (row * sums_row + at), lanes(left))
                store_narrow(out + (row * out_row + first + at), width - at, total, brain)
# fmt: on


def _operand(b: Array) -> tuple[Any, Array]:
    """The loop that suits `b` [..., depth, columns], and `b` with its contiguous axis last."""
    is_flipped = b.strides[-2] == b.itemsize and (b.strides[-1] != b.itemsize or b.shape[-1] == 1)
    return (_by_columns[FLOAT32], b.mT) if is_flipped else (_by_rows[FLOAT32], b)


def _call(a: Array, b: Array, bias: Array | None, out: Array) -> tuple[Any, ...]:
    """The loops' arguments after `begin` and `end`, with scratch memory of their own."""
    (rows, depth), columns = a.shape, out.shape[1]
    span = min(columns, _SUMS // rows // 32 * 32)
    return (
        *(arrays.empty(((rows + 1) * (depth + span + 2 * _GAP),), FLOAT32), span, rows, depth),
        *(*arrays.spaced_rows(a, a.dtype, a.shape), *arrays.spaced_rows(b, a.dtype, b.shape)),
        *(bias, out, columns, is_bfloat16(a.dtype)),
    )


def _has_few_rows(a: Array, b: Array) -> bool:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"A kernel was asked for the product of {a.shape} and {b.shape}.")
    return 0 < a.shape[-2] <= _FEW_ROWS and b.size > 0 and a.shape[-1] <= plain.MAX_DEPTH


def _multiply_few(a: Array, b: Array, bias: Array | None) -> Array:
    (loop, right), out = _operand(b), arrays.empty((len(a), b.shape[1]), a.dtype)
    bias = arrays.optional(bias, a.dtype, b.shape[1:])
    parts = threads.spans(b.shape[1], (len(a) + _READING) * b.size, 32)
    threads.run_calls(loop, [part + _call(a, right, bias, out) for part in parts])
    return out


def multiply_stacks(a: Array, b: Array, wide: Callable[[Array, Array], Array]) -> Array:
    """a @ b for stacks of matrices. `wide` is the same function for float32."""
    if not _has_few_rows(a, b) or b.shape[-2] * b.shape[-1] < _MIN_OWN_CALL:
        return narrowed(wide(widened(a), widened(b)), a.dtype)
    lead, columns = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), b.shape[-1]
    (loop, b), out = _operand(b), arrays.empty((*lead, a.shape[-2], columns), a.dtype)
    a, b = (np.broadcast_to(x, (*lead, *x.shape[-2:])) for x in (a, b))
    calls = [(0, columns, *_call(a[at], b[at], None, out[at])) for at in np.ndindex(lead)]
    work = (a.shape[-2] + _READING) * b.size
    threads.run_calls(loop, calls, threads.count_for(work, len(calls), compiled=True))
    return out


def multiply(a: Array, b: Array, bias: Array | None, wide: Callable[..., Array]) -> Array:
    """a @ b + bias for matrices. `wide` is the same function for float32."""
    (rows, depth), columns = a.shape, b.shape[1]
    if _has_few_rows(a, b):
        return _multiply_few(a, b, bias)
    if columns == 1 and _has_few_rows(b.T, a.T):
        return _multiply_few(b.T, a.T, None if bias is None else bias.repeat(rows)).T
    left, step = widened(a), max(_PART // max(depth, 1) // 32 * 32, _MIN_PART_COLUMNS)
    parts = []
    for first in range(0, max(columns, 1), step):
        addend = None if bias is None else widened(bias[first : first + step])
        parts.append(narrowed(wide(left, widened(b[:, first : first + step]), addend), a.dtype))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
