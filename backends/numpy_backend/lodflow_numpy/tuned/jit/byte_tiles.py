"""Integer instructions for the quantised product: rounding to bytes, and its register tile.

Pointers count words of four bytes. A word of weights is one column's group of inputs, and a line is
the words of a panel's columns for one group; see `lodflow_ops.quantized`. A chunk is 16 rounded
inputs: a word for each of four groups, and a fifth that cancels the weights' zero point.

Without VNNI, x86 sums pairs of products in 16 bits, and widening those takes a second multiplier.
So a chunk is summed in 16 bits and widened once. `store_chunk` refuses what could overflow there.
"""

from __future__ import annotations

from itertools import chain
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lodflow_numpy.tuned.jit import target
from lodflow_numpy.tuned.jit.extension import Vector, gives_nothing, instruction
from lodflow_numpy.tuned.jit.ir_values import (
    BIT,
    INT32,
    INT64,
    Lanes,
    call,
    constants,
    fetch,
    first_lanes,
    read,
    repeat,
    shuffle,
    vector_of,
    write,
)

LINE = 16  # words
CHUNK, CHUNK_WORDS, _CHUNK_GROUPS = 16, 5, 4
_MOST_IN_A_BYTE = 126  # 127 may have been clamped
_MOST_IN_A_SUM = 255  # of eight magnitudes, since no weight's is above 128
INT8, INT16 = ir.IntType(8), ir.IntType(16)
_FLOATS = vector_of(ir.FloatType())
_WORDS = ir.VectorType(INT32, _FLOATS.count)
_ZERO = 128
OUTLIER_COLUMNS = 8 * _WORDS.count  # whose sums stay in registers


def _filled(kind: Any, value: int) -> Any:
    return constants(kind.element, [value] * kind.count)


def _halves(builder: ir.IRBuilder, x: Any, kind: Any) -> list[Any]:
    """The signed low and high half of each lane of `x`, seen as a vector of `kind`."""
    x, shift = builder.bitcast(x, kind), _filled(kind, kind.element.width // 2)
    return [builder.ashr(builder.shl(x, shift), shift), builder.ashr(x, shift)]


class ByteTile(NamedTuple):
    """An instruction for products of bytes, the size of its vectors, and the tile for it."""

    instruction: str
    vector_bytes: int

    @property
    def rows(self) -> int:
        if self.instruction == "vpmaddubsw":  # it needs two registers for each vector of sums
            return 3 if self.vector_bytes == 32 else 6
        return 2 if self.instruction == "portable" else 6

    @property
    def panels(self) -> int:
        return 1 if self.vector_bytes < 64 else 2 if self.instruction == "vpmaddubsw" else 4

    def _add_group(self, builder: ir.IRBuilder, total: Any, inputs: Any, weights: Any) -> Any:
        """All three are vectors of words, which `vpmaddubsw` treats as pairs of 16-bit sums."""
        size, words = self.vector_bytes, total.type
        if self.instruction == "vpdpbusd":
            name = f"llvm.x86.avx512.vpdpbusd.{8 * size}"
            return call(builder, name, words, total, weights, inputs)
        single, halves = ir.VectorType(INT8, size), ir.VectorType(INT16, size // 2)
        inputs, weights = builder.bitcast(inputs, single), builder.bitcast(weights, single)
        if self.instruction == "vpmaddubsw":
            name = "llvm.x86.avx2.pmadd.ub.sw" if size == 32 else "llvm.x86.avx512.pmaddubs.w.512"
            pairs = call(builder, name, halves, weights, inputs)
            total = builder.bitcast(builder.add(builder.bitcast(total, halves), pairs), words)
            # Empty assembly keeps LLVM from regrouping the sums, which would spill registers.
            return builder.asm(ir.FunctionType(words, [words]), "", "=v,0", [total], True)
        weights = builder.xor(weights, _filled(single, -_ZERO))
        if self.instruction == "sdot":
            return call(
                builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", words, total, inputs, weights
            )
        even, odd = map(builder.mul, *(_halves(builder, x, halves) for x in (inputs, weights)))
        pairs = builder.add(builder.bitcast(total, halves), builder.add(even, odd))
        return builder.bitcast(pairs, words)

    def _widened(self, builder: ir.IRBuilder, pairs: Any) -> Any:
        if self.instruction == "portable":
            return builder.add(*_halves(builder, pairs, pairs.type))
        size, halves = self.vector_bytes, ir.VectorType(INT16, self.vector_bytes // 2)
        name = "llvm.x86.avx2.pmadd.wd" if size == 32 else "llvm.x86.avx512.pmaddw.d.512"
        return call(builder, name, pairs.type, builder.bitcast(pairs, halves), _filled(halves, 1))

    @property
    def sums_in_16_bits(self) -> bool:
        return self.instruction in ("vpmaddubsw", "portable")

    def _emit_rows(self, builder: ir.IRBuilder, rows: int, panels: Any, *operands: Any) -> None:
        chunks, a, a_row, b, out, out_row, ahead, ahead_step = operands
        words, lines = ir.VectorType(INT32, self.vector_bytes // 4), _CHUNK_GROUPS * LINE

        def at(pointer: Any, stride: Any, index: Any, offset: int = 0) -> Any:
            return builder.gep(pointer, [builder.add(builder.mul(stride, index), INT64(offset))])

        # Where the matrix ends within the tile, its last panel is read again.
        last, panel_words = builder.sub(panels, INT64(1)), builder.mul(chunks, INT64(lines))
        rights = [
            at(b, panel_words, call(builder, "llvm.smin.i64", INT64, INT64(panel), last), offset)
            for panel in range(self.panels)
            for offset in range(0, LINE, words.count)
        ]
        lefts = [at(a, a_row, INT64(row)) for row in range(rows)]
        slots = [[cgutils.alloca_once(builder, words, zfill=True) for _ in rights] for _ in lefts]
        with cgutils.for_range(builder, chunks) as loop:

            def inputs(left: Any, word: int) -> Any:
                address = at(left, INT64(CHUNK_WORDS), loop.index, word)
                return repeat(builder, builder.load(address), words.count)

            for line in range(_CHUNK_GROUPS * self.panels // (1 if rows < 3 else 2)):
                fetch(builder, at(ahead, ahead_step, loop.index, line * LINE))
            if self.instruction == "vpmaddubsw":
                sums = [[inputs(left, _CHUNK_GROUPS)] * len(rights) for left in lefts]
            elif self.instruction == "portable":
                sums = [[_filled(words, 0)] * len(rights) for _ in lefts]
            else:
                sums = [[builder.load(slot) for slot in row] for row in slots]
            for group in range(_CHUNK_GROUPS):
                places = [at(right, INT64(lines), loop.index, group * LINE) for right in rights]
                weights = [read(builder, place, words) for place in places]
                for left, row in zip(lefts, sums, strict=True):
                    given = inputs(left, group)
                    for n, each in enumerate(weights):
                        row[n] = self._add_group(builder, row[n], given, each)
            for slot, total in zip(chain(*slots), chain(*sums), strict=True):
                if self.sums_in_16_bits:
                    total = builder.add(builder.load(slot), self._widened(builder, total))
                builder.store(total, slot)
        for number, row in enumerate(slots):
            for n, slot in enumerate(row):
                write(builder, at(out, out_row, INT64(number), n * words.count), builder.load(slot))

    def emit(self, builder: ir.IRBuilder, rows: Any, *operands: Any) -> None:
        """Emit `multiply_bytes`."""
        done = builder.append_basic_block("done")
        switch = builder.switch(rows, done)
        for height in range(1, self.rows + 1):
            switch.add_case(INT64(height), block := builder.append_basic_block("tile"))
            builder.position_at_end(block)
            self._emit_rows(builder, height, *operands)
            builder.branch(done)
        builder.position_at_end(done)

    def emit_chunk(self, builder: ir.IRBuilder, doubled: Lanes, out: Any, *outliers: Any) -> Any:
        """Emit `store_chunk`."""
        halves, wide = ir.VectorType(INT16, CHUNK // 2), ir.VectorType(INT16, CHUNK)

        def with_(name: str, x: Any, other: Any) -> Any:
            other = _filled(x.type, other) if isinstance(other, int) else other
            name = f"llvm.{name}.v{x.type.count}i{x.type.element.width}"
            return call(builder, name, x.type, x, other)

        def narrowed(x: Any, kind: Any) -> Any:
            most = 2 ** (kind.element.width - 1)
            return builder.trunc(with_("smin", with_("smax", x, -most), most - 1), kind)

        def folded(combine: Any, x: Any, *distances: int) -> Any:
            for apart in distances:
                x = combine(x, shuffle(builder, x, x, [n ^ apart for n in range(halves.count)]))
            return x

        def over(x: Any, most: int) -> Any:
            return builder.icmp_signed(">", x, _filled(halves, most))

        twice = builder.fptosi(doubled.apply("floor").value, ir.VectorType(INT32, CHUNK))
        whole = builder.ashr(with_("sadd.sat", narrowed(twice, wide), 1), _filled(wide, 1))
        single = cgutils.alloca_once_value(builder, narrowed(whole, ir.VectorType(INT8, CHUNK)))
        places, first = outliers
        count = cgutils.alloca_once_value(builder, INT64(0))
        check, remove, done = map(builder.append_basic_block, ("check", "remove", "done"))
        builder.branch(check)

        builder.position_at_end(check)
        kept = builder.load(single)
        sizes = builder.bitcast(call(builder, "llvm.abs.v16i8", kept.type, kept, BIT(0)), halves)
        even, odd = (
            builder.and_(sizes, _filled(halves, 255)),
            builder.lshr(sizes, _filled(halves, 8)),
        )
        if self.sums_in_16_bits:
            pairs = builder.add(even, odd)
            eights = over(folded(builder.add, pairs, 4, 2), _MOST_IN_A_SUM)
            faults = builder.or_(over(pairs, _MOST_IN_A_BYTE), eights)
        else:
            faults = over(with_("smax", even, odd), _MOST_IN_A_BYTE)
        is_fit = builder.icmp_signed("==", builder.bitcast(faults, INT8), INT8(0))
        builder.cbranch(is_fit, done, remove).set_weights([15, 1])

        builder.position_at_end(remove)  # the largest that has a part in a fault
        keys = [
            builder.or_(builder.shl(x, _filled(halves, 4)), constants(INT16, range(n, CHUNK, 2)))
            for n, x in enumerate((even, odd))
        ]
        keys = builder.select(faults, with_("smax", *keys), _filled(halves, 0))
        largest = call(builder, "llvm.vector.reduce.umax.v8i16", INT16, keys)
        lane = builder.trunc(builder.and_(largest, INT16(CHUNK - 1)), INT8)
        chosen = builder.icmp_signed(
            "==", constants(INT8, range(CHUNK)), repeat(builder, lane, CHUNK)
        )
        builder.store(builder.select(chosen, _filled(kept.type, 0), kept), single)
        place = builder.trunc(builder.add(first, builder.zext(lane, INT64)), INT32)
        builder.store(place, builder.gep(places, [before := builder.load(count)]))
        builder.store(builder.add(before, INT64(1)), count)
        builder.branch(check)

        builder.position_at_end(done)
        write(builder, out, kept)
        if self.instruction.startswith("vp"):
            fifth = folded(builder.add, builder.add(*_halves(builder, kept, halves)), 4, 2)
            if self.instruction == "vpmaddubsw":
                fifth = builder.mul(fifth, _filled(halves, -_ZERO))
            fifth = shuffle(builder, fifth, fifth, [0, 1])
            write(builder, builder.gep(out, [INT64(_CHUNK_GROUPS)]), fifth)
        return builder.load(count)


TILE = ByteTile(target.BYTE_PRODUCT, target.BYTE_VECTOR)


@instruction(gives_nothing)
def multiply_bytes(builder: ir.IRBuilder, *operands: Any) -> None:
    """A tile's sums: `(rows, panels, chunks, a, a_row, b, out, out_row, ahead, ahead_step)`.

    The whole width of the tile is written. Each step prefetches further along `ahead`.
    """
    TILE.emit(builder, *operands)


def _every(builder: ir.IRBuilder, value: Any) -> Any:
    value = INT32(value) if isinstance(value, int) else builder.trunc(value, INT32)
    return repeat(builder, value, _WORDS.count)


@instruction(lambda *kinds: types.int64)
def store_chunk(builder: ir.IRBuilder, x: Any, count: Any, doubling: Lanes, *outputs: Any) -> Any:
    """Round up to 16 of `x * doubling / 2` to the nearest, and up at a tie, into a chunk.

    `outputs` are the chunk, a list of places, and the place of `x`. What is too large for the tile
    becomes zero and is listed. Returns how many those are.
    """
    floats = ir.VectorType(ir.FloatType(), CHUNK)
    given = cgutils.alloca_once(builder, floats)
    with builder.if_else(builder.icmp_signed(">=", count, INT64(CHUNK)), likely=True) as (
        all_,
        some,
    ):
        with all_:
            builder.store(read(builder, x, floats), given)
        with some:
            builder.store(read(builder, x, floats, first_lanes(builder, count, CHUNK)), given)
    factor = shuffle(builder, doubling.value, doubling.value, [0] * CHUNK)
    return TILE.emit_chunk(builder, Lanes(builder, builder.load(given)) * factor, *outputs)


def _bytes(builder: ir.IRBuilder, line: Any, byte: Any) -> Any:
    below = _every(builder, builder.mul(byte, INT64(8)))
    return builder.and_(builder.lshr(read(builder, line, _WORDS), below), _every(builder, 255))


@instruction(lambda *kinds: Vector(types.float32))
def load_weights(builder: ir.IRBuilder, line: Any, byte: Any) -> Any:
    """One `byte` of each word in a vector, as floats."""
    return Lanes(builder, builder.sitofp(_bytes(builder, line, byte), _FLOATS)) - _ZERO


@instruction(lambda *kinds: Vector(types.float32))
def load_bytes(builder: ir.IRBuilder, first: Any, count: Any) -> Any:
    """As floats, the bytes of a word in each line from `first`, of which there are `count`."""
    last, words = builder.sub(count, INT64(1)), ir.VectorType(INT32, _WORDS.count // 4)
    found = ir.Constant(words, None)
    for lane in range(words.count):
        line = builder.mul(call(builder, "llvm.smin.i64", INT64, INT64(lane), last), INT64(LINE))
        found = builder.insert_element(found, builder.load(builder.gep(first, [line])), INT32(lane))
    unsigned = builder.bitcast(found, ir.VectorType(INT8, _WORDS.count))
    return Lanes(builder, builder.uitofp(unsigned, _FLOATS)) - _ZERO


@instruction(gives_nothing)
def add_outliers(builder: ir.IRBuilder, sums: Any, count: Any, places: Any, *weights: Any) -> None:
    """Add to `OUTLIER_COLUMNS` sums the products of a row's outliers, without the zero point.

    The `count` places are followed by the values. `weights` are the first panel, the words of one
    panel, and how many there are.
    """
    (first, panel_words, panels), values = weights, builder.gep(places, [count])
    starts, last = range(0, OUTLIER_COLUMNS, _WORDS.count), builder.sub(panels, INT64(1))
    rights, slots = [], []
    for start in starts:
        panel = call(builder, "llvm.smin.i64", INT64, INT64(start // LINE), last)
        offset = builder.add(builder.mul(panel, panel_words), INT64(start % LINE))
        rights.append(builder.gep(first, [offset]))
        before = read(builder, builder.gep(sums, [INT64(start)]), _WORDS)
        slots.append(cgutils.alloca_once_value(builder, before))
    with cgutils.for_range(builder, count) as loop:
        place, value = (builder.load(builder.gep(x, [loop.index])) for x in (places, values))
        place = builder.zext(place, INT64)
        line = builder.mul(builder.lshr(place, INT64(2)), INT64(LINE))
        for right, slot in zip(rights, slots, strict=True):
            found = _bytes(builder, builder.gep(right, [line]), builder.and_(place, INT64(3)))
            products = builder.mul(found, repeat(builder, value, _WORDS.count))
            builder.store(builder.add(builder.load(slot), products), slot)
    for start, slot in zip(starts, slots, strict=True):
        write(builder, builder.gep(sums, [INT64(start)]), builder.load(slot))


@instruction(lambda *kinds: Vector(types.float32))
def load_sums(builder: ir.IRBuilder, sums: Any, addend: Any) -> Any:
    """sums + addend, as floats. The integers may wrap, since the result fits."""
    return builder.sitofp(
        builder.add(read(builder, sums, _WORDS), _every(builder, addend)), _FLOATS
    )
