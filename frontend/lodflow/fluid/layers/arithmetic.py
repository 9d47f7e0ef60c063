"""Elementwise layers of two or more inputs: arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lodflow.fluid.framework import Variable
from lodflow.fluid.layers._building import (
    Builder,
    generated,
    named,
    variable,
    variable_or,
    variables,
)
from lodflow_core.errors import ArgumentError, api

__all__ = [
    "addcmul",
    "allclose",
    "clamp",
    "clip",
    "clip_by_norm",
    "elementwise_add",
    "elementwise_div",
    "elementwise_equal",
    "elementwise_floordiv",
    "elementwise_max",
    "elementwise_min",
    "elementwise_mod",
    "elementwise_mul",
    "elementwise_pow",
    "elementwise_sub",
    "equal",
    "greater_equal",
    "greater_than",
    "has_inf",
    "has_nan",
    "increment",
    "is_empty",
    "isfinite",
    "less_equal",
    "less_than",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
    "scale",
    "sum",
    "sums",
]


def _elementwise(op_type: str, meaning: str) -> Any:
    def layer(
        x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
    ) -> Variable:
        helper = Builder(op_type, name=name, act=act)
        return helper.append_activation(helper.emit(op_type, {"X": x, "Y": y}, {"axis": axis}))

    rule = "The input of lower rank starts at `axis`; -1 lines the ends up. The LoD is that of x."
    return generated(op_type, f"{meaning} {rule}", layer)


elementwise_add = _elementwise("elementwise_add", "x + y.")
elementwise_sub = _elementwise("elementwise_sub", "x - y.")
elementwise_mul = _elementwise("elementwise_mul", "x * y.")
elementwise_div = _elementwise("elementwise_div", "x / y; integers are cut towards zero.")
elementwise_floordiv = _elementwise("elementwise_floordiv", "x / y, cut towards zero.")
elementwise_mod = _elementwise("elementwise_mod", "x % y; for integers, with the sign of x.")
elementwise_pow = _elementwise("elementwise_pow", "x ** y.")
elementwise_max = _elementwise("elementwise_max", "The greater of x and y.")
elementwise_min = _elementwise("elementwise_min", "The lesser of x and y.")


def _compared(
    op_type: str, x: Variable, y: Variable, cond: Variable | None, name: str | None = None
) -> Variable:
    inputs = {"X": x, "Y": y}
    return Builder(op_type, name=name).emit(
        op_type, inputs, stop_gradient=True, dtype="bool", out=cond
    )


def _comparison(op_type: str, sign: str) -> Any:
    def layer(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
        return _compared(op_type, x, y, cond)

    return generated(op_type, f"x {sign} y, elementwise, written to `cond` if given.", layer)


less_equal, equal = _comparison("less_equal", "<="), _comparison("equal", "==")
greater_than, not_equal = _comparison("greater_than", ">"), _comparison("not_equal", "!=")
greater_equal = _comparison("greater_equal", ">=")


@api
def less_than(
    x: Variable, y: Variable, force_cpu: bool | None = None, cond: Variable | None = None
) -> Variable:
    """x < y, elementwise, written to `cond` if given."""
    if isinstance(force_cpu, Variable):  # a loop whose condition never changes would not end
        raise ArgumentError(
            "less_than: its third argument is force_cpu, but a variable was given.",
            fix="write less_than(x, y, cond=variable).",
        )
    return _compared("less_than", x, y, cond)


@api
def elementwise_equal(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """x == y, elementwise."""
    helper = Builder("elementwise_equal", name=name)
    return helper.emit("equal", {"X": x, "Y": y}, stop_gradient=True, dtype="bool")


def _logic(op_type: str, meaning: str) -> Any:
    def layer(
        x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
    ) -> Variable:
        return Builder(op_type, name=name).emit(op_type, {"X": x, "Y": y}, out=out)

    return generated(op_type, f"{meaning}, elementwise, written to `out` if given.", layer)


logical_and, logical_or = _logic("logical_and", "x and y"), _logic("logical_or", "x or y")
logical_xor = _logic("logical_xor", "Either x or y but not both")


@api
def logical_not(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    """not x, elementwise, written to `out` if given."""
    return Builder("logical_not", name=name).emit("logical_not", {"X": x}, out=out)


@api
def scale(
    x: Variable,
    scale: Any = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """x * scale + bias, or (x + bias) * scale. `scale` may be a variable of shape [1]."""
    helper, (inputs, attrs) = (
        Builder("scale", name=name, act=act),
        variable_or(scale, "ScaleTensor", "scale"),
    )
    attrs.update(bias=bias, bias_after_scale=bias_after_scale)
    return helper.append_activation(helper.emit("scale", {"X": x, **inputs}, attrs))


@api
def increment(x: Variable, value: float = 1.0, in_place: bool = True) -> Variable:
    """Add `value` to `x`, of shape [1], or to a copy of it."""
    out = variable("increment", "x", x) if in_place else None
    return Builder("increment").emit("increment", {"X": x}, {"step": value}, out=out)


@api
def sums(input: Sequence[Variable], out: Variable | None = None) -> Variable:
    """The sum of variables of one shape, written to `out` if given."""
    return Builder("sum").emit("sum", {"X": variables("sums", "an input", input)}, out=out)


@api
def sum(x: Variable | Sequence[Variable]) -> Variable:
    """The sum of variables of one shape. For the sum of one's elements, see `reduce_sum`."""
    return sums(variables("sum", "an input", x))


@api
def addcmul(
    input: Variable,
    tensor1: Variable,
    tensor2: Variable,
    value: float = 1.0,
    out: Variable | None = None,
    name: str | None = None,
) -> Variable:
    """input + value * tensor1 * tensor2, written to `out` if given."""
    inputs = {"X": input, "Y": elementwise_mul(tensor1, tensor2) * value}
    return Builder("elementwise_add", name=name).emit("elementwise_add", inputs, out=out)


@api
def clip(x: Variable, min: float, max: float, name: str | None = None) -> Variable:
    """`x` kept within `min` and `max`."""
    return _clipped(Builder("clip", name=name), x, min, max, named(name))


@api
def clamp(
    input: Variable,
    min: Any = None,
    max: Any = None,
    output: Variable | None = None,
    name: str | None = None,
) -> Variable:
    """As `clip`, with bounds that may be variables or None."""
    if min is None and max is None:
        raise ArgumentError("clamp: there is no bound.", fix="give min, max or both.")
    return _clipped(Builder("clamp", name=name), input, min, max, output)


def _clipped(helper: Builder, x: Variable, low: Any, high: Any, out: Variable | None) -> Variable:
    inputs, attrs = {"X": x}, {"min": -math.inf, "max": math.inf}
    for bound, slot in ((low, "Min"), (high, "Max")):
        if bound is not None:
            as_input, as_attribute = variable_or(bound, slot, slot.lower())
            inputs, attrs = inputs | as_input, attrs | as_attribute
    return helper.emit("clip", inputs, attrs, out=out)


@api
def clip_by_norm(x: Variable, max_norm: float, name: str | None = None) -> Variable:
    """`x`, scaled down if its L2 norm is above `max_norm`."""
    helper = Builder("clip_by_norm", name=name)
    return helper.emit("clip_by_norm", {"X": x}, {"max_norm": max_norm}, out=named(name))


def _truth_about(op_type: str, x: Variable) -> Variable:
    return Builder(op_type).emit(op_type, {"X": x}, dtype="bool")


@api
def isfinite(x: Variable) -> Variable:
    """Whether no element is NaN or infinite: bool [1]."""
    return _truth_about("isfinite", x)


@api
def has_nan(x: Variable) -> Variable:
    """Whether some element is NaN: bool [1]."""
    return _truth_about("isnan", x)


@api
def has_inf(x: Variable) -> Variable:
    """Whether some element is infinite: bool [1]."""
    return _truth_about("isinf", x)


@api
def is_empty(x: Variable, cond: Variable | None = None) -> Variable:
    """Whether `x` has no elements: bool [1], written to `cond` if given."""
    return Builder("is_empty").emit(
        "is_empty", {"X": x}, stop_gradient=True, dtype="bool", out=cond
    )


@api
def allclose(
    input: Variable,
    other: Variable,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
    name: str | None = None,
) -> Variable:
    """Whether |input - other| <= atol + rtol * |other| everywhere: bool [1]."""
    attrs = {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}
    inputs = {"Input": input, "Other": other}
    return Builder("allclose", name=name).emit("allclose", inputs, attrs, dtype="bool")
