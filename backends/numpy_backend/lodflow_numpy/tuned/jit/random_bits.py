"""The random numbers of the op `uniform`, a vector at a time."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from lodflow_numpy.tuned.jit.extension import gives_vector, instruction
from lodflow_numpy.tuned.jit.ir_values import INT32, INT64, Lanes, constants, repeat, vector_of

_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_WORD = 1 << 64


def _mix(bits: int) -> int:
    bits %= _WORD
    for shift, factor in _ROUNDS:
        bits = (bits ^ bits >> shift) * factor % _WORD
    return bits ^ bits >> 31


def _signed(bits: int) -> int:
    return (bits + _WORD // 2) % _WORD - _WORD // 2


def stream_of(key: Any) -> int:
    """The stream of a key [seed, counter], as an int64."""
    seed, counter = key.tolist()
    return _signed(_mix(_mix(seed + _GOLDEN) + counter))


@instruction(gives_vector)
def uniform_at(
    builder: ir.IRBuilder, like: Any, stream: Any, index: Any, stride: Any = None
) -> Lanes:
    """The stream's numbers from the flat `index` on, `stride` apart, in the type of `like`."""
    vector = vector_of(like.type.pointee)

    def every(value: int) -> Any:
        return constants(INT64, [_signed(value)] * vector.count)

    first = builder.add(stream, builder.mul(builder.add(index, INT64(1)), INT64(_signed(_GOLDEN))))
    steps = constants(INT64, [_signed(_GOLDEN * lane) for lane in range(vector.count)])
    if stride is not None:
        steps = builder.mul(steps, repeat(builder, stride, vector.count))
    bits = builder.add(repeat(builder, first, vector.count), steps)
    for shift, factor in _ROUNDS:
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, every(shift))), every(factor))
    # The finaliser's last step changes only bits below the 24 that are kept.
    top = builder.trunc(builder.lshr(bits, every(40)), ir.VectorType(INT32, vector.count))
    return Lanes(builder, builder.sitofp(top, vector)) * 2.0**-24
