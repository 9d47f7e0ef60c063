"""The register tiles of the matrix product, and of the transposition that packs its operand."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from lodflow_numpy.tuned.jit.extension import gives_nothing, instruction
from lodflow_numpy.tuned.jit.ir_values import (
    INT64,
    Lanes,
    call,
    fetch,
    first_lanes,
    read,
    repeat,
    shuffle,
    vector_of,
    write,
)
from lodflow_numpy.tuned.jit.target import MASKS_ARE_FREE, TILE_ROWS, TILE_VECTORS, VECTOR_BYTES

SQUARE = 8  # the side of the block that `transpose_square` transposes
ROW_VECTORS = 8  # with fewer sums than this, each multiply-add of a lone row waits for the last


def _opaque(builder: ir.IRBuilder, x: Any) -> Any:
    """`x`, hidden from LLVM, which would step one pointer through the rows in a chain of sums."""
    hidden = builder.asm(ir.FunctionType(x.type, [x.type]), "", "=r,0", [x], False)
    hidden.attributes.add("readnone")
    return hidden


def _emit_tile(
    builder: ir.IRBuilder,
    rows: int,
    masks: list[Any],
    depth: Any,
    *operands: Any,
    b_panel: Any = None,
) -> None:
    """Emit a tile of `rows` rows and one vector for each of `masks`. None means a full vector.

    A tile of several panels needs `b_panel`, the distance from one to the next in `b`.
    """
    a, a_row, a_step, b, b_row, out, out_row, addend, addend_row, relu, *streamed = operands
    vector = vector_of(a.type.pointee)

    def row_of(pointer: Any, stride: Any, row: Any) -> Any:
        return builder.gep(pointer, [builder.mul(stride, row)])

    def places(pointer: Any) -> list[tuple[Any, Any]]:
        return [(builder.gep(pointer, [INT64(n * vector.count)]), x) for n, x in enumerate(masks)]

    def vectors(pointer: Any) -> list[Lanes]:
        return [Lanes(builder, read(builder, at, vector, mask)) for at, mask in places(pointer)]

    def held(slot: Any) -> Lanes:
        return Lanes(builder, builder.load(slot))

    sums = [[cgutils.alloca_once(builder, vector, zfill=True) for _ in masks] for _ in range(rows)]

    def update(source: Any, stride: Any, combine: Callable[[Lanes, Lanes], Lanes]) -> None:
        with builder.if_then(cgutils.is_not_null(builder, source)):
            for row, slots in enumerate(sums):
                for slot, x in zip(slots, vectors(row_of(source, stride, INT64(row))), strict=True):
                    builder.store(combine(held(slot), x).value, slot)

    if streamed:
        start, start_row, ahead, ahead_step = streamed
        update(start, start_row, lambda zero, x: x)
    offsets = [INT64(0), *(_opaque(builder, builder.mul(a_row, INT64(n))) for n in range(1, rows))]
    with cgutils.for_range(builder, depth) as loop:
        for line in range(0, len(masks) * VECTOR_BYTES, 64) if streamed else ():
            fetch(
                builder, cgutils.pointer_add(builder, row_of(ahead, ahead_step, loop.index), line)
            )
        right, column = (
            row_of(b, b_row, loop.index),
            _opaque(builder, row_of(a, a_step, loop.index)),
        )
        rights = vectors(right)[:TILE_VECTORS]
        for panel in range(1, len(masks) // TILE_VECTORS):
            rights += vectors(row_of(right, b_panel, INT64(panel)))[:TILE_VECTORS]
        for offset, slots in zip(offsets, sums, strict=True):
            scalar = builder.load(builder.gep(column, [offset]), align=1)
            left = Lanes(builder, repeat(builder, scalar, vector.count))
            for slot, right in zip(slots, rights, strict=True):
                builder.store(left.apply("fmuladd", right, held(slot)).value, slot)
    update(addend, addend_row, operator.add)
    if relu is not None:
        floor = held(sums[0][0]).like(float("-inf"))
        floor = floor.unless(builder.icmp_signed("!=", relu, INT64(0)), 0)
    for row, slots in enumerate(sums):
        for slot, (at, mask) in zip(slots, places(row_of(out, out_row, INT64(row))), strict=True):
            total = held(slot) if relu is None else held(slot).at_least(floor)
            write(builder, at, total.value, mask)


@instruction(gives_nothing)
def multiply_tile(
    builder: ir.IRBuilder, rows: Any, columns: Any, depth: Any, *operands: Any
) -> None:
    """out = a @ b + addend, for 1 to TILE_ROWS rows and 1 to a panel's width of columns.

    Every element is summed in the same order, whichever shape of tile it falls in. Four more
    operands may follow: sums to go on from (or null) and their row stride, then an address to
    prefetch and how far it moves at each step.
    """
    lanes = vector_of(operands[0].type.pointee).count
    number = builder.udiv(builder.sub(columns, INT64(1)), INT64(lanes))
    last = first_lanes(builder, builder.sub(columns, builder.mul(number, INT64(lanes))), lanes)
    widths = [[*[None] * count, last] for count in range(TILE_VECTORS)]
    for count in () if MASKS_ARE_FREE else (1, TILE_VECTORS):
        is_whole = builder.icmp_signed("==", columns, INT64(count * lanes))
        number = builder.select(is_whole, INT64(len(widths)), number)
        widths.append([None] * count)
    done = builder.append_basic_block("done")
    switch = builder.switch(builder.add(builder.mul(number, INT64(TILE_ROWS)), rows), done)
    for at, masks in enumerate(widths):
        for height in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block("tile")
            switch.add_case(INT64(at * TILE_ROWS + height), block)
            builder.position_at_end(block)
            _emit_tile(builder, height, masks, depth, *operands)
            builder.branch(done)
    builder.position_at_end(done)


@instruction(gives_nothing)
def add_to_tiles(builder: ir.IRBuilder, rows: Any, tiles: Any, depth: Any, *operands: Any) -> None:
    """sums += a @ b, for whole tiles side by side. Shallow ones cannot afford a choice for each.

    `operands` are `a, a_row, a_step, b, b_row, sums, sums_row`, an address to prefetch, and how far
    that moves at each step and at each tile.
    """
    *left, b, b_row, sums, sums_row, ahead, ahead_step, ahead_tile = operands
    panel, done = (
        INT64(TILE_VECTORS * vector_of(b.type.pointee).count),
        builder.append_basic_block(),
    )
    switch = builder.switch(rows, done)
    for height in range(1, TILE_ROWS + 1):
        switch.add_case(INT64(height), block := builder.append_basic_block("tiles"))
        builder.position_at_end(block)
        with cgutils.for_range(builder, tiles) as loop:
            right, own, later = (
                builder.gep(x, [builder.mul(loop.index, stride)])
                for x, stride in ((b, panel), (sums, panel), (ahead, ahead_tile))
            )
            results = own, sums_row, b.type(None), INT64(0), None, own, sums_row, later, ahead_step
            _emit_tile(builder, height, [None] * TILE_VECTORS, depth, *left, right, b_row, *results)
        builder.branch(done)
    builder.position_at_end(done)


@instruction(gives_nothing)
def multiply_row(builder: ir.IRBuilder, b_panel: Any, depth: Any, *operands: Any) -> None:
    """`multiply_tile` for one row and ROW_VECTORS whole vectors, in panels `b_panel` apart."""
    _emit_tile(builder, 1, [None] * ROW_VECTORS, depth, *operands, b_panel=b_panel)


@instruction(gives_nothing)
def transpose_square(
    builder: ir.IRBuilder, count: Any, source: Any, source_row: Any, out: Any, out_row: Any
) -> None:
    """Transpose a square from `count` rows. If there are too few, the last one is repeated."""
    vector, half = ir.VectorType(source.type.pointee, SQUARE), SQUARE // 2
    starts, last = [INT64(row) for row in range(SQUARE)], builder.sub(count, INT64(1))
    picked = [call(builder, "llvm.smin.i64", INT64, start, last) for start in starts]
    rows = [
        read(builder, builder.gep(source, [builder.mul(source_row, x)]), vector) for x in picked
    ]
    zipped = [lane // 2 + lane % 2 * SQUARE for lane in range(2 * SQUARE)]
    # Zipping the first half of the rows with the second, log2(side) times, is a transposition.
    for _ in range(SQUARE.bit_length() - 1):
        rows = [
            shuffle(builder, rows[row], rows[row + half], picks)
            for row in range(half)
            for picks in (zipped[:SQUARE], zipped[SQUARE:])
        ]
    for start, row in zip(starts, rows, strict=True):
        write(builder, builder.gep(out, [builder.mul(out_row, start)]), row)
