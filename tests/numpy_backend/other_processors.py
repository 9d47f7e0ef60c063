"""Run test_quantized.py with another processor's tile, whose instruction is written out in IR.

python other_processors.py INSTRUCTION VECTOR_BYTES
"""

import sys
from pathlib import Path

import pytest
from llvmlite import ir

INT16, INT32 = ir.IntType(16), ir.IntType(32)


def summed_products(builder, first, second, width, terms, is_unsigned):
    """Multiply lanes of `width` bits in 32 bits, and add up each `terms` neighbours."""
    count = first.type.count * first.type.element.width // width
    narrow, wide = ir.VectorType(ir.IntType(width), count), ir.VectorType(INT32, count)
    first = (builder.zext if is_unsigned else builder.sext)(builder.bitcast(first, narrow), wide)
    products, total = builder.mul(first, builder.sext(builder.bitcast(second, narrow), wide)), None
    for term in range(terms):
        picks = ir.VectorType(INT32, count // terms)(list(range(term, count, terms)))
        part = builder.shuffle_vector(products, products, picks)
        total = part if total is None else builder.add(total, part)
    return total


def emulating(real_call):
    def call(builder, name, result, *given):
        if "vpdpbusd" in name or "sdot" in name:
            return builder.add(given[0], summed_products(builder, *given[1:], 8, 4, "x86" in name))
        if "pmaddw.d.512" in name:
            return summed_products(builder, *given, 16, 2, False)
        if "pmaddubs.w.512" in name:
            pairs = summed_products(builder, *given, 8, 2, True)
            for relation, limit in ((">", 32767), ("<", -32768)):
                limits = pairs.type([limit] * pairs.type.count)
                pairs = builder.select(builder.icmp_signed(relation, pairs, limits), limits, pairs)
            return builder.trunc(pairs, result)
        return real_call(builder, name, result, *given)

    return call


class Patched:
    """Changes the module `target` as it is imported, before anything reads it."""

    def find_spec(self, name, path, module=None):
        if name == "lodflow_numpy.tuned.jit.compiler":
            from lodflow_numpy.tuned.jit import target

            target.BYTE_PRODUCT, target.BYTE_VECTOR = sys.argv[1], int(sys.argv[2])
            target.VECTOR_BYTES = target.BYTE_VECTOR
            target.DESCRIPTION += f" as {sys.argv[1:]}"


if __name__ == "__main__":
    sys.meta_path.insert(0, Patched())
    from lodflow_numpy.tuned.jit import byte_tiles

    assert (sys.argv[1], int(sys.argv[2])) == byte_tiles.TILE
    byte_tiles.call = emulating(byte_tiles.call)
    ir.IRBuilder.asm = lambda self, kind, text, constraint, given, side_effect: given[0]
    tests = Path(__file__).with_name("test_quantized.py")
    sys.exit(pytest.main(["-q", str(tests), "-k", "not processor"]))
