"""Products of a few rows and a weight that is too large for the cache.

The weight is read once, where it lies, and the tiles prefetch what comes next. Except in
`dot_columns`, the sums have the order of `gemm`'s, and so the same bits.
"""

from __future__ import annotations

from lodflow_numpy.tuned.jit.compiler import Loop, Routine
from lodflow_numpy.tuned.jit.extension import Floats, invoke, is_given, lanes, null_like
from lodflow_numpy.tuned.jit.system import address_of
from lodflow_numpy.tuned.jit.target import BLOCK_DEPTH, TILE_ROWS, TILE_VECTORS, VECTOR_BYTES
from lodflow_numpy.tuned.jit.tiles import add_to_tiles, multiply_tile
from lodflow_numpy.tuned.jit.vectors import lane_sum, load, prefetch, splat

FEWEST_ROWS = 4  # up to here, memory alone sets the pace
_PAGE, _TURNS = 4096, 4


# fmt: off
@Routine
def sweep(
    rows: int, columns: int, depth: int, a: Floats, a_row: int, a_step: int,
    b: Floats, b_row: int, out: Floats, out_row: int, addend: Floats, addend_row: int, relu: int,
    start: Floats, start_row: int, ahead: Floats, ahead_step: int, ahead_tile: int,
) -> None:
    """`gemm.product`, going on from the sums `start`. `ahead` moves at each step and each tile."""
    panel, passes, row = TILE_VECTORS * lanes(a), (rows + TILE_ROWS - 1) // TILE_ROWS, 0
    only_adds = address_of(start) == address_of(out) and not is_given(addend) and not relu
    whole = columns // panel if only_adds else 0
    for left in range(passes, 0, -1):
        height = (rows - row) // left  # even shares, since a tile of one row waits on its sums
        add_to_tiles(
            height, whole, depth, a + row * a_row, a_row, a_step, b, b_row,
            out + row * out_row, out_row, ahead, ahead_step, ahead_tile,
        )
        ahead += whole * ahead_tile
        for column in range(whole * panel, columns, panel):
            multiply_tile(
                height, min(panel, columns - column), depth,
                a + row * a_row, a_row, a_step, b + column, b_row,
                out + (row * out_row + column), out_row,
                addend + (row * addend_row + column if is_given(addend) else 0), addend_row, relu,
                start + (row * start_row + column if is_given(start) else 0), start_row,
                ahead, ahead_step,
            )
            ahead += ahead_tile
        row += height


@Loop
def by_rows(
    first: int, last: int, sums: Floats, sums_row: int, span: int, rows: int, depth: int,
    a: Floats, a_row: int, a_step: int, b: Floats, b_row: int,
    out: Floats, out_row: int, bias: Floats, relu: int, sweep: int,
) -> None:
    """The columns from `first` to `last`. `b` is read in blocks of `span` columns."""
    null, passes = null_like(out), (rows + TILE_ROWS - 1) // TILE_ROWS
    row_bytes = b_row * VECTOR_BYTES // lanes(a)
    # Tiles like to be deep. But memory likes few streams, and rows whole pages apart share a set.
    step = 8 if rows <= FEWEST_ROWS or row_bytes % _PAGE == 0 else 16
    share = (TILE_VECTORS * lanes(a) + passes - 1) // passes  # of a panel's row, for one tile
    for column in range(first, last, span):
        width, target = min(span, last - column), out + column
        addend, addend_row = bias + (column if is_given(bias) else 0), 0
        # Whole rows are fetched in the order of memory, and parts of rows down their columns.
        ahead_step, ahead_tile = (share, share * step) if width == b_row else (b_row, share)
        for done in range(0, depth, step):
            count, right = min(step, depth - done), b + (done * b_row + column)
            is_last, ahead = done + count == depth, right + step * b_row
            if rows <= FEWEST_ROWS:
                # Memory is fastest with several streams that are pages apart. Long rows are such.
                run, turn = divmod(done // step, _TURNS)
                goes_on = row_bytes <= _PAGE and (run + 2) * _TURNS * step <= depth
                ahead = b + (((run + 1) * _TURNS * step + turn) * b_row + column) if goes_on else a
                ahead_step, ahead_tile = _TURNS * b_row * goes_on, share * goes_on
            ends_block = is_last or (done + count) % BLOCK_DEPTH == 0
            invoke(
                sweep, rows, width, count, a + done * a_step, a_row, a_step, right, b_row,
                target if ends_block else sums, out_row if ends_block else sums_row,
                addend if ends_block else null, addend_row, relu * is_last,
                sums if done % BLOCK_DEPTH else null, sums_row,
                right if is_last else ahead, ahead_step, ahead_tile,
            )
            if ends_block:
                addend, addend_row = target, out_row


@Loop
def by_columns(
    begin: int, end: int, width: int, depth: int, a: Floats, b: Floats, b_step: int,
    out: Floats, sweep: int,
) -> None:
    """For a `b` with contiguous columns: b.T @ a into `out`. `a` and `out` are `width` wide."""
    null = null_like(out)
    for column in range(begin, end, TILE_ROWS):
        count = min(TILE_ROWS, end - column)
        source, target = b + column * b_step, out + column * width
        for done in range(0, depth, BLOCK_DEPTH):
            invoke(
                sweep, count, width, min(BLOCK_DEPTH, depth - done), source + done, b_step, 1,
                a + done * width, width, target, width, target if done else null, width, 0, null, 0,
                source + (b_step + done) * TILE_ROWS, TILE_ROWS, 0,
            )


@Loop
def dot_columns(
    begin: int, end: int, rows: int, depth: int, a: Floats, b: Floats, b_step: int,
    out: Floats, out_row: int,
) -> None:
    """As `by_columns`, for rows too few to fill a vector. The vectors run along the columns."""
    width, line = lanes(a), 64 * lanes(a) // VECTOR_BYTES
    for column in range(begin, end):
        right = b + column * b_step
        for row in range(rows):
            left = a + row * depth
            one = two = three = four = splat(a, 0.0)
            for at in range(0, depth, 4 * width):
                x, y, count = left + at, right + at, depth - at
                prefetch(y + 64 * line, 4 * VECTOR_BYTES // 64, line)
                one += load(x, count) * load(y, count)
                two += load(x + width, count - width) * load(y + width, count - width)
                x, y, count = x + 2 * width, y + 2 * width, count - 2 * width
                three += load(x, count) * load(y, count)
                four += load(x + width, count - width) * load(y + width, count - width)
            out[row * out_row + column] = lane_sum((one + two) + (three + four))
# fmt: on
