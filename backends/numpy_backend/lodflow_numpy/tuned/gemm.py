"""The matrix product that all kernels share.

The left operand is read in place, at any strides. The right one is read as panels, each as wide as
a register tile: in place, or packed so that each panel is contiguous. Every element is summed in an
order that the sizes fix, so the number of threads never changes a result.
"""

from __future__ import annotations

import functools

import numpy as np

from lodflow_core.backend import Steady
from lodflow_numpy.tuned import arrays, streaming, threads
from lodflow_numpy.tuned.arrays import INT64, Array, Shape
from lodflow_numpy.tuned.jit.compiler import Loop, Routine
from lodflow_numpy.tuned.jit.extension import Floats, Ints, invoke, is_given, lanes, null_like
from lodflow_numpy.tuned.jit.target import (
    BLOCK_DEPTH,
    PANEL_BYTES,
    TILE_ROWS,
    TILE_VECTORS,
    VECTOR_BYTES,
)
from lodflow_numpy.tuned.jit.tiles import (
    ROW_VECTORS,
    SQUARE,
    multiply_row,
    multiply_tile,
    transpose_square,
)
from lodflow_numpy.tuned.jit.vectors import load, on_stack, prefetch, store
from lodflow_numpy.tuned.table import FLOAT32
from lodflow_numpy.tuned.tape import ROWS, Matrix, Tape, Word, per_row

# A block of the right operand stays in the second-level cache while the left streams by.
_BLOCK_ROW_BYTES = 1536
_BLOCK_BYTES = BLOCK_DEPTH * _BLOCK_ROW_BYTES
_READING = 3  # reading the right operand takes as long as multiplying it by this many rows
MAX_CACHED_BYTES = 1 << 19  # a larger right operand is streamed, and never kept packed
FEW_ROWS = 32  # with more, packing it block by block pays
_STREAMED_COLUMNS = 4096
_CACHED_ROWS = 96  # more may have left the cache
_TILES_TO_COPY = 4
PACKED = 1 << 62  # in place of a row stride

Weight = Array | Steady
Span = tuple[int, int]


# fmt: off
@Routine
def product(
    rows: int, columns: int, depth: int,
    a: Floats, a_row: int, a_step: int,
    b: Floats, b_row: int,
    out: Floats, out_row: int,
    addend: Floats, addend_row: int, relu: int,
) -> None:
    """out = a @ b + addend, then relu if `relu`. `addend` may be null, or `out` itself.

    `b_row` is the stride of a `b` that is read in place, or PACKED.
    """
    copy, line = on_stack(a, BLOCK_DEPTH * TILE_ROWS + lanes(a)), 64 * lanes(a) // VECTOR_BYTES
    panel = TILE_VECTORS * lanes(a)
    b_column = depth if b_row == PACKED else 1
    b_stride = panel if b_row == PACKED else b_row
    span = panel * max(1, _BLOCK_BYTES // (max(depth, 1) * PANEL_BYTES))
    wide = ROW_VECTORS * lanes(a)
    done = columns - columns % wide if rows == 1 else 0
    for column in range(0, done, wide):
        multiply_row(
            panel * b_column, depth, a, a_row, a_step, b + column * b_column, b_stride,
            out + column, out_row, addend + (column if is_given(addend) else 0), addend_row, relu,
        )
    for first in range(done, columns, span):
        last = min(columns, first + span)
        tiles = (last - first + panel - 1) // panel
        # The columns of a transposed `a` may share a few sets of the cache, so a tile's are copied.
        copies = a_row == 1 and a_step > line and depth <= BLOCK_DEPTH and tiles >= _TILES_TO_COPY
        share = (depth + tiles - 1) // tiles  # of the next rows of `a`, for a tile to prefetch
        for row in range(0, rows, TILE_ROWS):
            left, left_step, ahead = a + row * a_row, a_step, a + (row + TILE_ROWS) * a_row
            if copies:
                for step in range(depth):
                    for at in range(0, TILE_ROWS, lanes(a)):
                        part = load(left + (step * a_step + at), rows - row - at)
                        store(copy + (step * TILE_ROWS + at), lanes(a), part)
                left, left_step = copy, TILE_ROWS
            for column in range(first, last, panel):
                if rows > _CACHED_ROWS:
                    for at in range(0, panel, line):
                        prefetch(out + (row * out_row + column + at), TILE_ROWS, out_row)
                    if copies:
                        prefetch(ahead + (TILE_ROWS - 1), share, a_step)
                    elif a_step == 1:
                        for at in range(0, share, line):
                            prefetch(ahead + at, TILE_ROWS, a_row)
                    ahead += share * a_step
                multiply_tile(
                    min(TILE_ROWS, rows - row), min(panel, columns - column), depth,
                    left, a_row, left_step,
                    b + column * b_column, b_stride,
                    out + (row * out_row + column), out_row,
                    addend + (row * addend_row + column if is_given(addend) else 0), addend_row,
                    relu,
                )
# fmt: on


@Routine
def pack(depth: int, columns: int, b: Floats, b_row: int, b_step: int, out: Floats) -> None:
    """Copy `b` [depth, columns] into panels. `out` has room for a whole last panel."""
    panel = TILE_VECTORS * lanes(b)
    if b_step == 1:
        for top in range(0, depth, SQUARE):  # along a few rows, which the processor prefetches
            for first in range(0, columns, panel):
                for row in range(top, min(depth, top + SQUARE)):
                    source, target = b + (row * b_row + first), out + (first * depth + row * panel)
                    prefetch(
                        source + SQUARE * b_row, PANEL_BYTES // 64, 64 * lanes(b) // VECTOR_BYTES
                    )
                    for at in range(0, panel, lanes(b)):
                        store(target + at, lanes(b), load(source + at, columns - first - at))
        return
    for first in range(0, columns, panel):
        source, target, width = b + first * b_step, out + first * depth, min(panel, columns - first)
        squared = depth - depth % SQUARE if b_row == 1 and panel >= SQUARE else 0
        for at in range(0, width, SQUARE):
            for row in range(0, squared, SQUARE):
                square = source + (at * b_step + row)
                transpose_square(width - at, square, b_step, target + (row * panel + at), panel)
        for row in range(squared, depth):
            for at in range(width):
                target[row * panel + at] = source[row * b_row + at * b_step]


# fmt: off
@Routine
def _blocked(
    rows: int, first: int, last: int, depth: int,
    a: Floats, a_row: int, a_step: int,
    b: Floats, b_row: int, b_step: int,
    out: Floats, out_row: int, bias: Floats, relu: int,
    block: Floats, product: int, pack: int,
) -> None:
    """The columns from `first` to `last` of a product. `b` is packed into `block`, if given.

    If `b_row` is PACKED, `b` is as `Prepared` holds it, with `b_step` columns.
    """
    block_columns = _BLOCK_ROW_BYTES * lanes(a) // VECTOR_BYTES
    for column in range(first, last, block_columns):
        width = min(block_columns, last - column)
        addend, addend_row = bias + (column if is_given(bias) else 0), 0
        for done in range(0, max(depth, 1), BLOCK_DEPTH):
            count = min(BLOCK_DEPTH, depth - done)
            if b_row == PACKED:
                right, right_row = b + (done * b_step + column * count), PACKED
            else:
                right, right_row = b + (done * b_row + column * b_step), b_row
            if is_given(block):
                invoke(pack, count, width, right, b_row, b_step, block)
                right, right_row = block, PACKED
            invoke(
                product, rows, width, count, a + done * a_step, a_row, a_step, right, right_row,
                out + column, out_row, addend, addend_row, relu * (done + count == depth),
            )
            addend, addend_row = out + column, out_row


@Loop
def _multiply_part(
    first: int, last: int, top: int, bottom: int, block: Floats, depth: int,
    a: Floats, a_row: int, a_step: int, b: Floats, b_row: int, b_step: int,
    out: Floats, out_row: int, bias: Floats, relu: int, blocked: int, product: int, pack: int,
) -> None:
    invoke(
        blocked, bottom - top, first, last, depth, a + top * a_row, a_row, a_step, b, b_row, b_step,
        out + top * out_row, out_row, bias, relu, block, product, pack,
    )


@Loop
def _multiply_each(
    begin: int, end: int, block: Floats, rows: int, columns: int, depth: int,
    a: Floats, a_starts: Ints, a_row: int, a_step: int,
    b: Floats, b_starts: Ints, b_row: int, b_step: int,
    out: Floats, blocked: int, product: int, pack: int,
) -> None:
    for at in range(begin, end):
        invoke(
            blocked, rows, 0, columns, depth, a + a_starts[at], a_row, a_step,
            b + b_starts[at], b_row, b_step, out + at * rows * columns, columns,
            null_like(out), 0, block, product, pack,
        )


@Loop
def _pack_whole(
    depth: int, columns: int, b: Floats, b_row: int, b_step: int, out: Floats, pack: int
) -> None:
    invoke(pack, depth, columns, b, b_row, b_step, out)
# fmt: on


@functools.cache
def _routines(dtype: np.dtype) -> tuple[int, int, int]:
    return _blocked[dtype], product[dtype], pack[dtype]


def packed_size(depth: int, columns: int, dtype: np.dtype) -> int:
    """The elements that a matrix [depth, columns] takes once packed."""
    panel = PANEL_BYTES // dtype.itemsize
    return depth * -(-columns // panel) * panel


def _with_strides(x: Array, dtype: np.dtype) -> tuple[Array, int, int]:
    (row, step), size = x.strides, dtype.itemsize
    if row % size or step % size or x.dtype != dtype:
        return arrays.dense(x, dtype), x.shape[1], 1
    return x, row // size, step // size


def packed(b: Array, dtype: np.dtype, out: Array | None = None) -> Array:
    """The matrix `b` as panels, for `product` to use many times."""
    depth, columns = b.shape
    if out is None:
        out = arrays.empty((packed_size(depth, columns, dtype),), dtype)
    _pack_whole[dtype](depth, columns, *_with_strides(b, dtype), out, pack[dtype])
    return out


def array_of(weight: Weight) -> Array:
    return weight.array if isinstance(weight, Steady) else weight


def packed_weight(weight: Weight, dtype: np.dtype, shape: Shape, part: Span | None = None) -> Array:
    """Pack a weight of `shape`, or a `part` of its columns. A `Steady` caches the result."""
    known = weight.derived if isinstance(weight, Steady) else {}
    if (panels := known.get(key := (dtype, shape, part))) is None:
        matrix = arrays.spaced_rows(array_of(weight), dtype, shape)[0]
        panels = known[key] = packed(matrix[:, slice(*part)] if part else matrix, dtype)
    return panels


class Prepared:
    """A right operand that is packed whole, for many products."""

    __slots__ = ("columns", "depth", "dtype", "loop", "operand", "routines")

    def __init__(self, b: Array, dtype: np.dtype) -> None:
        (self.depth, self.columns), self.dtype = b.shape, dtype
        width = packed_size(1, self.columns, dtype)
        panels = arrays.empty((self.depth * width,), dtype)
        for done in range(0, self.depth, BLOCK_DEPTH):
            packed(b[done : done + BLOCK_DEPTH], dtype, panels[done * width :])
        self.operand = panels, PACKED, width
        self.loop, self.routines = _multiply_part[dtype], _routines(dtype)

    def multiply(self, a: Array, bias: Array | None, relu: bool) -> Array:
        """Bit-identical to the function `multiply`, with less Python overhead for a few rows."""
        (rows, depth), columns, dtype = a.shape, self.columns, self.dtype
        if depth != self.depth:
            raise ValueError(f"A kernel was asked to multiply {a.shape} by {self.depth} rows.")
        out, work = arrays.empty((rows, columns), dtype), (rows + _READING) * columns * depth
        if bias is not None:
            bias = arrays.dense(bias, dtype, (columns,))
        left = _with_strides(a, dtype)
        problem = None, depth, *left, *self.operand, out, columns, bias, relu, *self.routines
        if work < 2 * threads.MIN_WORK_PER_THREAD or threads.pool.size == 1:
            self.loop(0, columns, 0, rows, *problem)
        else:
            parts = _parts(rows, columns, work, dtype)
            threads.run_calls(self.loop, [part + problem for part in parts])
        return out


def prepared(weight: Steady, transposed: bool) -> Prepared:
    """The weight's one `Prepared`, which it keeps under the key `transposed`."""
    if (found := weight.derived.get(transposed)) is None:
        matrix = weight.array.T if transposed else weight.array
        found = weight.derived[transposed] = Prepared(matrix, matrix.dtype)
    return found


class Streamed:
    """A large right operand with contiguous rows, for products with up to `FEW_ROWS` rows."""

    __slots__ = ("dtype", "loop", "operand", "panel", "shape", "span", "sweep")

    def __init__(self, b: Array, dtype: np.dtype) -> None:
        self.dtype, self.shape, self.operand = dtype, b.shape, arrays.spaced_rows(b, dtype, b.shape)
        self.span, self.panel = min(b.shape[1], _STREAMED_COLUMNS), PANEL_BYTES // dtype.itemsize
        self.loop, self.sweep = streaming.by_rows[dtype], streaming.sweep[dtype]

    def multiply(self, a: Array, bias: Array | None, relu: bool, out: Array | None = None) -> Array:
        """As the function `multiply`."""
        (depth, columns), rows, dtype = self.shape, len(a), self.dtype
        if a.shape[1] != depth:
            raise ValueError(f"A kernel was asked to multiply {a.shape} by {depth} rows.")
        if out is None:
            out = arrays.empty((rows, columns), dtype)
        if bias is not None:
            bias = arrays.dense(bias, dtype, (columns,))
        sums_row = self.span + self.panel  # or the rows would share their sets in the cache
        problem = (
            *(sums_row, self.span, rows, depth, *_with_strides(a, dtype), *self.operand),
            *(out, out.strides[0] // dtype.itemsize, bias, relu, self.sweep),
        )
        parts = threads.spans(columns, (rows + _READING) * columns * depth, self.panel)
        threads.run_calls(
            self.loop, [(*part, arrays.empty((rows, sums_row), dtype), *problem) for part in parts]
        )
        return out


def _block_for(
    rows: int, columns: int, depth: int, b_row: int, b_step: int, dtype: np.dtype
) -> Array | None:
    """Memory to pack the right operand into; None if it is better read where it lies."""
    is_worth_packing = rows > 2 * TILE_ROWS and b_row * dtype.itemsize > PANEL_BYTES
    if not (is_worth_packing or b_step != 1):
        return None
    columns = min(columns, _BLOCK_ROW_BYTES // dtype.itemsize)
    return arrays.empty((packed_size(min(depth, BLOCK_DEPTH), columns, dtype),), dtype)


def _parts(rows: int, columns: int, work: int, dtype: np.dtype) -> list[tuple[int, int, int, int]]:
    """Each thread's share of a product, as (first, last, top, bottom)."""
    panel = PANEL_BYTES // dtype.itemsize
    if rows > columns or columns < 2 * panel:
        return [(0, columns, *span) for span in threads.spans(rows, work, TILE_ROWS)]
    # each thread then reads only its own share of the right operand
    return [(*span, 0, rows) for span in threads.spans(columns, work, panel)]


def multiply(
    a: Array, b: Array, bias: Array | None = None, relu: bool = False, out: Array | None = None
) -> Array:
    """a @ b + bias for matrices, then relu if `relu`. Each row of `out` must be contiguous."""
    dtype, (rows, depth), columns = a.dtype, a.shape, b.shape[1]
    if out is None:
        out = arrays.empty((rows, columns), dtype)
    if b.shape != (depth, columns) or out.shape != (rows, columns):
        raise ValueError(f"A kernel was asked for the product of {a.shape} and {b.shape}.")
    (b, b_row, b_step), work = _with_strides(b, dtype), (rows + _READING) * columns * depth
    bias = arrays.optional(bias, dtype, (columns,))
    is_streamed = b.nbytes > MAX_CACHED_BYTES and 0 < rows <= FEW_ROWS
    if is_streamed and b_step == 1:
        return Streamed(b, dtype).multiply(a, bias, relu, out)
    if is_streamed and b_row == 1 and bias is None and not relu:
        _multiply_transposed(a, b, b_step, work, out)
        return out
    problem = (
        *(depth, *_with_strides(a, dtype), b, b_row, b_step),
        *(out, out.strides[0] // dtype.itemsize, bias, relu, *_routines(dtype)),
    )
    calls = []
    for first, last, top, bottom in _parts(rows, columns, work, dtype):
        block = _block_for(bottom - top, last - first, depth, b_row, b_step, dtype)
        calls.append((first, last, top, bottom, block, *problem))
    threads.run_calls(_multiply_part[dtype], calls)
    return out


def write_product(tape: Tape, a: Matrix, weight: Weight, bias: Array | None, relu: bool) -> Matrix:
    """`multiply` as a step of a tape. Each thread takes some of the columns."""
    b, panel = array_of(weight), PANEL_BYTES // FLOAT32.itemsize
    depth, columns = a.width, b.shape[1]
    out, work = tape.new(columns), per_row(columns * depth, _READING * columns * depth)
    results = *out.spaced, tape.weight(bias, (columns,)), relu
    block: Word | None = None
    if b.nbytes <= MAX_CACHED_BYTES and isinstance(weight, Steady) and b.shape == (depth, columns):
        right = prepared(weight, False).operand
    elif tape.has_few_rows:
        ready = Streamed(tape.weight(b, (depth, columns)), FLOAT32)  # type: ignore[arg-type]
        sums = tape.scratch(per_row(ready.span + panel)), ready.span + panel
        operands = ROWS, depth, *a.spaced, 1, *ready.operand, *results, ready.sweep
        tape.split(ready.loop, columns, work, *sums, ready.span, *operands, unit=panel)
        return out
    else:
        right = tape.weight(b, (depth, columns)), columns, 1  # type: ignore[assignment]
        block = tape.scratch(_BLOCK_BYTES // FLOAT32.itemsize)
    problem = 0, ROWS, block, depth, *a.spaced, 1, *right, *results, *_routines(FLOAT32)
    tape.split(_multiply_part[FLOAT32], columns, work, *problem, unit=panel)
    return out


def _multiply_transposed(a: Array, b: Array, b_step: int, work: int, out: Array) -> None:
    """out = a @ b, for a few rows and a `b` whose columns are contiguous."""
    dtype, (rows, depth), columns = a.dtype, a.shape, b.shape[1]
    if rows <= streaming.FEWEST_ROWS:
        operands = arrays.dense(a, dtype), b, b_step, out, out.strides[0] // dtype.itemsize
        threads.run_range(streaming.dot_columns[dtype], columns, work, rows, depth, *operands)
        return
    lanes = VECTOR_BYTES // dtype.itemsize
    width = -(-rows // lanes) * lanes  # whole vectors need no masks
    flipped, sums = arrays.zeros((depth, width), dtype), arrays.empty((columns, width), dtype)
    flipped[:, :rows] = a.T
    threads.run_range(
        *(streaming.by_columns[dtype], columns, work, width, depth, flipped, b, b_step),
        *(sums, streaming.sweep[dtype]),
        unit=TILE_ROWS,
    )
    out[...] = sums[:, :rows].T


def _stack(x: Array, lead: Shape, dtype: np.dtype) -> tuple[Array, Array, int, int]:
    """The array, the start of its matrix for each index of `lead`, and a matrix's strides."""
    if x.dtype != dtype or any(stride % dtype.itemsize for stride in x.strides):
        x = np.array(x, dtype, order="C")
    *steps, row, step = (stride // dtype.itemsize for stride in x.strides)
    starts = np.zeros(1, INT64)
    for size, own, stride in zip(lead, x.shape, steps, strict=False):
        starts = np.add.outer(starts, np.arange(size) * (stride if own == size else 0)).ravel()
    return x, starts, row, step


def multiply_stacks(a: Array, b: Array) -> Array:
    """a @ b for stacks of matrices, of one rank, whose leading axes broadcast."""
    dtype, (rows, depth), columns = a.dtype, a.shape[-2:], b.shape[-1]
    if a.ndim != b.ndim or b.shape[-2] != depth:
        raise ValueError(f"A kernel was asked for the product of {a.shape} and {b.shape}.")
    lead = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out, loop = arrays.empty((*lead, rows, columns), dtype), _multiply_each[dtype]
    left, right = _stack(a, lead, dtype), _stack(b, lead, dtype)
    problem = rows, columns, depth, *left, *right, out, *_routines(dtype)
    spans = threads.spans(len(left[1]), out.size * (depth + threads.STREAMED))
    calls = [(*x, _block_for(rows, columns, depth, *right[2:], dtype), *problem) for x in spans]
    threads.run_calls(loop, calls)
    return out
