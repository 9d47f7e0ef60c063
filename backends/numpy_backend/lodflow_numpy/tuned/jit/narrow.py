"""Loads and stores of float16 and bfloat16, as vectors of float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lodflow_numpy.tuned.jit.extension import Vector, gives_nothing, instruction
from lodflow_numpy.tuned.jit.ir_values import INT32, INT64, Lanes, constants, vector_of
from lodflow_numpy.tuned.jit.target import CONVERTS_FLOAT16

_INT16 = ir.IntType(16)
_FLOATS = vector_of(ir.FloatType())
_LANES = _FLOATS.count
_BITS, _WORDS, _HALVES = (ir.VectorType(each, _LANES) for each in (_INT16, INT32, ir.HalfType()))


def _each(value: int) -> Any:
    return constants(INT32, [value] * _LANES)


def _by_format(
    builder: ir.IRBuilder, is_brain: Any, brain: Callable[[], Any], half: Callable[[], Any]
) -> Any:
    """What `brain` emits for bfloat16, and `half` for float16. A constant flag leaves only one."""
    if not CONVERTS_FLOAT16:
        return brain()
    return builder.select(builder.icmp_signed("!=", is_brain, INT64(0)), brain(), half())


def _copy(builder: ir.IRBuilder, count: Any, source: Any, target: Any) -> None:
    source, target = (builder.bitcast(each, _INT16.as_pointer()) for each in (source, target))
    with cgutils.for_range(builder, count) as loop:
        item = builder.load(builder.gep(source, [loop.index]), align=1)
        builder.store(item, builder.gep(target, [loop.index]), align=1)


def _widened(builder: ir.IRBuilder, bits: Any, is_brain: Any) -> Any:
    return _by_format(
        builder,
        is_brain,
        lambda: builder.bitcast(builder.shl(builder.zext(bits, _WORDS), _each(16)), _FLOATS),
        lambda: builder.fpext(builder.bitcast(bits, _HALVES), _FLOATS),
    )


@instruction(lambda *kinds: Vector(types.float32))
def load_whole(builder: ir.IRBuilder, pointer: Any, is_brain: Any) -> Any:
    """A whole vector of narrow floats."""
    bits = builder.load(builder.bitcast(pointer, _BITS.as_pointer()), align=1)
    return _widened(builder, bits, is_brain)


@instruction(lambda *kinds: Vector(types.float32))
def load_narrow(builder: ir.IRBuilder, pointer: Any, count: Any, is_brain: Any) -> Any:
    """Up to `count` narrow floats. The other lanes hold 0."""
    slot, spare = (cgutils.alloca_once(builder, _BITS) for _ in range(2))
    with builder.if_else(builder.icmp_signed(">=", count, INT64(_LANES)), likely=True) as branches:
        with branches[0]:
            builder.store(builder.load(builder.bitcast(pointer, slot.type), align=1), slot)
        with branches[1]:  # few processors can mask 16-bit lanes
            builder.store(ir.Constant(_BITS, None), spare)
            _copy(builder, count, pointer, spare)
            builder.store(builder.load(spare), slot)
    return _widened(builder, builder.load(slot), is_brain)


@instruction(gives_nothing)
def store_narrow(builder: ir.IRBuilder, pointer: Any, count: Any, x: Lanes, is_brain: Any) -> None:
    """Write up to `count` floats, rounded to the nearest and a tie to even."""

    def upper_halves() -> Any:
        words = builder.bitcast(x.value, _WORDS)
        is_odd = builder.and_(builder.lshr(words, _each(16)), _each(1))
        rounded = builder.lshr(builder.add(builder.add(words, _each(0x7FFF)), is_odd), _each(16))
        return builder.trunc(builder.select(x.compare("!=", x), _each(0x7FC0), rounded), _BITS)

    bits = _by_format(
        builder,
        is_brain,
        upper_halves,
        lambda: builder.bitcast(builder.fptrunc(x.value, _HALVES), _BITS),
    )
    spare = cgutils.alloca_once(builder, _BITS)
    with builder.if_else(builder.icmp_signed(">=", count, INT64(_LANES)), likely=True) as branches:
        with branches[0]:
            builder.store(bits, builder.bitcast(pointer, spare.type), align=1)
        with branches[1]:
            builder.store(bits, spare)
            _copy(builder, count, spare, pointer)
