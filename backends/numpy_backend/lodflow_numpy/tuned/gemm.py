"""The matrix product that all kernels share.

The left operand is read in place, at any strides. The right one is read as panels, each as wide as
a register tile: in place, or packed so that each panel is contiguous. Every element is summed in an
order that depends on the inner size alone, so the number of threads never changes a result.
"""

from __future__ import annotations

import numpy as np

from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.jit.compiling import Loop, Routine
from lodflow_numpy.tuned.jit.extension import Floats, invoke, is_given, lanes
from lodflow_numpy.tuned.jit.target import PANEL_BYTES, TILE_ROWS, TILE_VECTORS
from lodflow_numpy.tuned.jit.tiles import SQUARE, multiply_tile, transpose_square
from lodflow_numpy.tuned.jit.vectors import load, store

# A block of the right operand stays in the second-level cache while the left streams by.
_BLOCK_DEPTH = 256
_BLOCK_ROW_BYTES = 1536
_BLOCK_BYTES = _BLOCK_DEPTH * _BLOCK_ROW_BYTES
PACKED = 1 << 62  # in place of a row stride


# fmt: off
@Routine
def product(
    rows: int, columns: int, depth: int,
    a: Floats, a_row: int, a_step: int,
    b: Floats, b_row: int,
    out: Floats, out_row: int,
    addend: Floats, addend_row: int, rectify: int,
) -> None:
    """out = a @ b + addend, then relu if `rectify`. `addend` may be null, or `out` itself.

    `b_row` is the stride of a `b` that is read in place, or PACKED.
    """
    panel = TILE_VECTORS * lanes(a)
    b_column = depth if b_row == PACKED else 1
    b_stride = panel if b_row == PACKED else b_row
    span = panel * max(1, _BLOCK_BYTES // (max(depth, 1) * PANEL_BYTES))
    for first in range(0, columns, span):
        for row in range(0, rows, TILE_ROWS):
            for column in range(first, min(columns, first + span), panel):
                multiply_tile(
                    min(TILE_ROWS, rows - row), min(panel, columns - column), depth,
                    a + row * a_row, a_row, a_step,
                    b + column * b_column, b_stride,
                    out + (row * out_row + column), out_row,
                    addend + (row * addend_row + column if is_given(addend) else 0), addend_row,
                    rectify,
                )
# fmt: on


@Routine
def pack(depth: int, columns: int, b: Floats, b_row: int, b_step: int, out: Floats) -> None:
    """Copy `b` [depth, columns] into panels. `out` has room for a whole last panel."""
    panel = TILE_VECTORS * lanes(b)
    for first in range(0, columns, panel):
        source, target, width = b + first * b_step, out + first * depth, min(panel, columns - first)
        if b_step == 1:
            for row in range(depth):
                for at in range(0, panel, lanes(b)):
                    part = load(source + (row * b_row + at), width - at)
                    store(target + (row * panel + at), lanes(b), part)
            continue
        squared = depth - depth % SQUARE if b_row == 1 and panel >= SQUARE else 0
        for at in range(0, width, SQUARE):
            for row in range(0, squared, SQUARE):
                square = source + (at * b_step + row)
                transpose_square(width - at, square, b_step, target + (row * panel + at), panel)
        for row in range(squared, depth):
            for at in range(width):
                target[row * panel + at] = source[row * b_row + at * b_step]


# fmt: off
@Loop
def _multiply_blocks(
    rows: int, columns: int, depth: int,
    a: Floats, a_row: int, a_step: int,
    b: Floats, b_row: int, b_step: int,
    out: Floats, out_row: int, bias: Floats, rectify: int,
    block: Floats, block_columns: int, product: int, pack: int,
) -> None:
    for column in range(0, columns, block_columns):
        width = min(block_columns, columns - column)
        addend, addend_row = bias + (column if is_given(bias) else 0), 0
        for done in range(0, max(depth, 1), _BLOCK_DEPTH):
            count = min(_BLOCK_DEPTH, depth - done)
            right, right_row = b + (done * b_row + column * b_step), b_row
            if is_given(block):
                invoke(pack, count, width, right, b_row, b_step, block)
                right, right_row = block, PACKED
            invoke(
                product, rows, width, count, a + done * a_step, a_row, a_step, right, right_row,
                out + column, out_row, addend, addend_row, rectify * (done + count == depth),
            )
            addend, addend_row = out + column, out_row
# fmt: on


def packed_size(depth: int, columns: int, dtype: np.dtype) -> int:
    """The elements that a matrix [depth, columns] takes once packed."""
    panel = PANEL_BYTES // dtype.itemsize
    return depth * -(-columns // panel) * panel


def _with_strides(x: Array, dtype: np.dtype) -> tuple[Array, int, int]:
    (row, step), size = x.strides, dtype.itemsize
    if row % size or step % size or x.dtype != dtype:
        return arrays.dense(x, dtype), x.shape[1], 1
    return x, row // size, step // size


@Loop
def _pack_whole(
    depth: int, columns: int, b: Floats, b_row: int, b_step: int, out: Floats, pack: int
) -> None:
    invoke(pack, depth, columns, b, b_row, b_step, out)


def packed(b: Array, dtype: np.dtype) -> Array:
    """The matrix `b` as panels, for `product` to use many times."""
    depth, columns = b.shape
    out = arrays.empty((packed_size(depth, columns, dtype),), dtype)
    _pack_whole[dtype](depth, columns, *_with_strides(b, dtype), out, pack[dtype])
    return out


def _multiply_here(a: Array, b: Array, bias: Array | None, rectify: bool, out: Array) -> None:
    dtype, (rows, columns), depth = out.dtype, out.shape, len(b)
    b, b_row, b_step = _with_strides(b, dtype)
    block, block_columns = None, _BLOCK_ROW_BYTES // dtype.itemsize
    is_worth_packing = rows > 2 * TILE_ROWS and b_row * dtype.itemsize > PANEL_BYTES
    if is_worth_packing or b_step != 1:
        size = packed_size(min(depth, _BLOCK_DEPTH), min(columns, block_columns), dtype)
        block = arrays.empty((size,), dtype)
    _multiply_blocks[dtype](
        *(rows, columns, depth, *_with_strides(a, dtype), b, b_row, b_step),
        *(out, out.strides[0] // dtype.itemsize, bias, rectify),
        *(block, block_columns, product[dtype], pack[dtype]),
    )


def multiply(
    a: Array, b: Array, bias: Array | None = None, rectify: bool = False, out: Array | None = None
) -> Array:
    """a @ b + bias for matrices, then relu if `rectify`. Each row of `out` must be contiguous."""
    dtype, (rows, depth), columns = a.dtype, a.shape, b.shape[1]
    if out is None:
        out = arrays.empty((rows, columns), dtype)
    if b.shape != (depth, columns) or out.shape != (rows, columns):
        raise ValueError(f"A kernel was asked for the product of {a.shape} and {b.shape}.")
    bias, work = arrays.optional(bias, dtype, (columns,)), rows * columns * depth

    def some_rows(begin: int, end: int) -> None:
        _multiply_here(a[begin:end], b, bias, rectify, out[begin:end])

    def some_columns(begin: int, end: int) -> None:
        part = None if bias is None else bias[begin:end]
        _multiply_here(a, b[:, begin:end], part, rectify, out[:, begin:end])

    panel = PANEL_BYTES // dtype.itemsize
    if threads.count_for(work, 2) == 1:
        _multiply_here(a, b, bias, rectify, out)
    elif rows > columns or columns < 2 * panel:
        threads.run_range(some_rows, rows, work, unit=TILE_ROWS)
    else:  # each thread then packs only its own share of `b`
        threads.run_range(some_columns, columns, work, unit=panel)
    return out
