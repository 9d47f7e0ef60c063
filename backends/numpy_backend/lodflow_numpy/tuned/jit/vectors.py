"""Loads, stores, operators and reductions on vectors.

A loop takes `lanes(x)` elements at a time and tells `load` and `store` how many are left, so sizes
that are no multiple of the vector width run the same code, and touch nothing past their end.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lodflow_numpy.tuned.jit.extension import (
    Mask,
    Vector,
    gives_first,
    gives_mask,
    gives_nothing,
    gives_vector,
    instruction,
)
from lodflow_numpy.tuned.jit.ir_values import (
    INT32,
    INT64,
    Lanes,
    fetch,
    first_lanes,
    read,
    shuffle,
    vector_of,
    write,
)
from lodflow_numpy.tuned.jit.target import MASKS_ARE_FREE

_PAIRS = ((Vector, Vector), (Vector, types.Float), (types.Float, Vector))


def _define_arithmetic(function: Any, in_place: Any) -> None:
    for key in (function, in_place):
        instruction(gives_vector, *_PAIRS, key=key)(lambda builder, a, b: function(a, b))


def _define_comparison(function: Any, relation: str) -> None:
    instruction(gives_mask, *_PAIRS, key=function)(lambda builder, a, b: a.compare(relation, b))


_define_arithmetic(operator.add, operator.iadd)
_define_arithmetic(operator.sub, operator.isub)
_define_arithmetic(operator.mul, operator.imul)
_define_arithmetic(operator.truediv, operator.itruediv)
_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.gt, ">")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ne, "!=")
instruction(gives_first, (Vector,), key=operator.neg)(lambda builder, x: -x)
instruction(gives_first, (Vector,), key=abs)(lambda builder, x: x.apply("fabs"))
instruction(gives_first, (Mask,), key=operator.invert)(lambda builder, x: builder.not_(x))
instruction(gives_first, (Mask, Mask), key=operator.and_)(lambda builder, a, b: builder.and_(a, b))
instruction(gives_first, (Mask, Mask), key=operator.or_)(lambda builder, a, b: builder.or_(a, b))


def _with_mask(builder: ir.IRBuilder, count: Any, lanes: int, access: Callable[[Any], Any]) -> None:
    if MASKS_ARE_FREE:
        access(first_lanes(builder, count, lanes))
        return
    with builder.if_else(builder.icmp_signed(">=", count, INT64(lanes)), likely=True) as branches:
        with branches[0]:
            access(None)
        with branches[1]:
            access(first_lanes(builder, count, lanes))


@instruction(gives_vector)
def load(builder: ir.IRBuilder, pointer: Any, count: Any, fill: Lanes | None = None) -> Any:
    """Up to `count` floats. The other lanes hold `fill`, or 0."""
    vector = vector_of(pointer.type.pointee)
    result = cgutils.alloca_once(builder, vector)

    def access(mask: Any) -> None:
        builder.store(read(builder, pointer, vector, mask, fill and fill.value), result)

    _with_mask(builder, count, vector.count, access)
    return builder.load(result)


@instruction(gives_nothing)
def store(builder: ir.IRBuilder, pointer: Any, count: Any, x: Lanes) -> None:
    """Write up to `count` floats."""
    _with_mask(builder, count, x.count, lambda mask: write(builder, pointer, x.value, mask))


@instruction(gives_nothing)
def prefetch(builder: ir.IRBuilder, pointer: Any, count: Any = None, stride: Any = None) -> None:
    """Ask for a cache line ahead of its use, or for `count` a `stride` apart. It cannot fault."""
    with cgutils.for_range(builder, count or INT64(1)) as loop:
        fetch(builder, builder.gep(pointer, [builder.mul(loop.index, stride or INT64(0))]))


@instruction(gives_first)
def on_stack(builder: ir.IRBuilder, like: Any, count: Any) -> Any:
    """Room for `count` elements of the pointer `like`'s type, until the function returns."""
    room = builder.alloca(like.type.pointee, count)
    room.align = 64
    return room


@instruction(gives_vector)
def splat(builder: ir.IRBuilder, like: Any, x: Lanes) -> Lanes:
    """A float in every lane of a vector of the pointer `like`'s type."""
    return x


@instruction(gives_vector)
def padded(builder: ir.IRBuilder, count: Any, x: Lanes, fill: Lanes) -> Lanes:
    """`x` with `fill` from lane `count` on."""
    return fill.unless(first_lanes(builder, count, x.count), x)


@instruction(gives_vector)
def where(builder: ir.IRBuilder, mask: Any, chosen: Lanes, other: Lanes) -> Lanes:
    return other.unless(mask, chosen)


@instruction(gives_vector)
def larger(builder: ir.IRBuilder, a: Lanes, b: Lanes) -> Lanes:
    """The maximum; `a` if either is NaN."""
    return a.at_least(b)


@instruction(gives_vector)
def flushed(builder: ir.IRBuilder, x: Lanes, least: Lanes) -> Lanes:
    """`x`, with zeros for magnitudes below `least`. Arithmetic on denormals can be very slow."""
    return x.unless(x.apply("fabs").compare("<", least), 0)


def _fold(builder: ir.IRBuilder, x: Lanes, combine: Callable[[Lanes, Lanes], Lanes]) -> Any:
    while x.count > 1:
        halves = range(x.count // 2), range(x.count // 2, x.count)
        x = combine(*(x.like(shuffle(builder, x.value, x.value, half)) for half in halves))
    return builder.extract_element(x.value, INT32(0))


@instruction(lambda x: x.dtype)
def lane_sum(builder: ir.IRBuilder, x: Lanes) -> Any:
    return _fold(builder, x, operator.add)


@instruction(lambda x: x.dtype)
def lane_max(builder: ir.IRBuilder, x: Lanes) -> Any:
    return _fold(builder, x, Lanes.at_least)
