"""Elementary functions of vectors.

float32 uses polynomials, good to a few units in the last place; float64 calls the C library. Both
pass NaN and infinity on as NumPy does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from lodflow_numpy.tuned.jit.extension import gives_nothing, gives_vector, instruction
from lodflow_numpy.tuned.jit.ir_values import INT32, INT64, Lanes, constants, read, vector_of, write

_LOG2_HIGH = 355 / 512  # so few bits that its multiples are exact
_LOG2_LOW = -2.1219444005469057e-4  # log(2) - _LOG2_HIGH, beyond the digits of math.log(2)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits
_EXPM1_OVER_X = [1 / math.factorial(power + 1) for power in range(7)]
_MIN_EXPONENT, _OVERFLOWING_EXPONENT = -86.9, 89.0
# A minimax fit of atanh(erf(x)) / x in powers of x * x, for x up to 4. Relative error: 1e-7.
_ATANH_ERF_OVER_X = (
    *(1.12837927, 1.02769055e-1, -1.91826576e-4, -6.19790040e-4),
    *(8.76400992e-5, -5.66907356e-6, 1.41896702e-7),
)
_GELU_REACH = 4 * math.sqrt(2)
_GELU_POWER_OVER_X = [
    -math.sqrt(2) * math.log2(math.e) * each / 2**n for n, each in enumerate(_ATANH_ERF_OVER_X)
]
# A minimax fit of 2 ** x from -0.5 to 0.5. Relative error: 1e-7.
_EXP2 = (1.0, 0.693146978, 0.240222421, 5.55073374e-2, 9.67151266e-3, 1.32647269e-3)
TOGETHER = 4


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _reduced(x: Lanes, shift: int) -> tuple[Lanes, Lanes]:
    """With x = n * log(2) + r for a whole n: 2 ** (n + shift), and expm1(r)."""
    builder, rounded = x.builder, x * math.log2(math.e) + _ROUNDER
    whole = rounded - _ROUNDER
    rest = x - whole * _LOG2_HIGH - whole * (math.log(2) - _LOG2_HIGH)
    bias, places = (constants(INT32, [value] * x.count) for value in (127 + shift, 23))
    bits = builder.shl(builder.add(builder.bitcast(rounded.value, bias.type), bias), places)
    return x.like(builder.bitcast(bits, x.value.type)), _polynomial(rest, _EXPM1_OVER_X) * rest


def _exp(x: Lanes) -> Lanes:
    if not x.is_single:
        return x.each("exp")
    # Use half the power: 2 ** 128 overflows float32, though some results near it do not.
    power, growth = _reduced(x.at_least(_MIN_EXPONENT).at_most(_OVERFLOWING_EXPONENT), -1)
    return (power * (growth * 2 + 2)).unless(x.compare("<", _MIN_EXPONENT), 0)


def _tanh(x: Lanes) -> Lanes:
    if not x.is_single:
        return x.each("tanh")
    power, growth = _reduced(x.apply("fabs").at_most(10) * 2, 0)
    expm1 = power * growth + (power - 1)
    return (expm1 / (expm1 + 2)).apply("copysign", x)


@instruction(gives_vector)
def exp(builder: ir.IRBuilder, x: Lanes) -> Lanes:
    """A float32 result below 2e-38 is 0."""
    return _exp(x)


@instruction(gives_vector)
def exp_of_negative(builder: ir.IRBuilder, x: Lanes) -> Lanes:
    """`exp` of float64 values up to 0, by a polynomial. A result below 1e-307 is 0."""
    rounded = x * math.log2(math.e) + 1.5 * 2**52
    whole = rounded - 1.5 * 2**52
    rest = x - whole * _LOG2_HIGH - whole * _LOG2_LOW
    bias, places = (constants(INT64, [value] * x.count) for value in (1023, 52))
    bits = builder.shl(builder.add(builder.bitcast(rounded.value, bias.type), bias), places)
    growth = _polynomial(rest, [1 / math.factorial(power) for power in range(13)])
    return (growth * builder.bitcast(bits, x.value.type)).unless(x.compare("<", -707), 0)


@instruction(gives_vector)
def tanh(builder: ir.IRBuilder, x: Lanes) -> Lanes:
    return _tanh(x)


@instruction(gives_vector)
def sigmoid(builder: ir.IRBuilder, x: Lanes) -> Lanes:
    return x.like(1) / (_exp(-x) + 1)


@instruction(gives_vector)
def erf(builder: ir.IRBuilder, x: Lanes) -> Lanes:
    if not x.is_single:
        return x.each("erf")
    x = x.at_least(-4).at_most(4)
    return _tanh(x * _polynomial(x * x, _ATANH_ERF_OVER_X))


@instruction(gives_vector)
def sqrt(builder: ir.IRBuilder, x: Lanes) -> Lanes:
    return x.apply("sqrt")


def _gelu(x: Lanes) -> Lanes:
    if not x.is_single:
        return x * 0.5 * ((x * math.sqrt(0.5)).each("erf") + 1)
    # The normal distribution function is 1 / (1 + 2 ** power), for an odd polynomial `power`.
    builder, near = x.builder, x.at_least(-_GELU_REACH).at_most(_GELU_REACH)
    power = near * _polynomial(near * near, _GELU_POWER_OVER_X)
    rounded = power + _ROUNDER
    fraction = _polynomial(power - (rounded - _ROUNDER), _EXP2)
    places = constants(INT32, [23] * x.count)
    bits = (builder.bitcast(each.value, places.type) for each in (rounded, fraction))
    odds = builder.bitcast(builder.add(builder.shl(next(bits), places), next(bits)), x.value.type)
    return x / (x.like(odds) + 1).unless(x.compare("<", -_GELU_REACH), math.inf)


@instruction(gives_vector)
def gelu(builder: ir.IRBuilder, x: Lanes) -> Lanes:
    return _gelu(x)


@instruction(gives_nothing)
def store_gelu(builder: ir.IRBuilder, out: Any, x: Any) -> None:
    """`gelu` of `TOGETHER` vectors, interleaved, since each is one long chain of steps."""
    wide = ir.VectorType(x.type.pointee, TOGETHER * vector_of(x.type.pointee).count)
    write(builder, out, _gelu(Lanes(builder, read(builder, x, wide))).value)
