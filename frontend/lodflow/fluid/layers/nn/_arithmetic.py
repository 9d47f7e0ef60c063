"""Elementwise arithmetic, logic and clipping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lodflow.fluid._arguments import require_variables
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import generated, named, variable_or
from lodflow.fluid.layers.tensor._reductions import sums
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable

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
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "scale",
    "sum",
]


def _elementwise(op_type: str, meaning: str) -> Any:
    def layer(
        x: Variable, y: Variable, axis: int = -1, act: str | None = None, name: str | None = None
    ) -> Variable:
        helper = LayerHelper(op_type, name=name, act=act)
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


@api
def elementwise_equal(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """x == y, elementwise."""
    helper = LayerHelper("elementwise_equal", name=name)
    return helper.emit("equal", {"X": x, "Y": y}, stop_gradient=True, dtype="bool")


def _logic(op_type: str, meaning: str) -> Any:
    def layer(
        x: Variable, y: Variable, out: Variable | None = None, name: str | None = None
    ) -> Variable:
        return LayerHelper(op_type, name=name).emit(op_type, {"X": x, "Y": y}, out=out)

    return generated(op_type, f"{meaning}, elementwise, written to `out` if given.", layer)


logical_and, logical_or = _logic("logical_and", "x and y"), _logic("logical_or", "x or y")
logical_xor = _logic("logical_xor", "Either x or y but not both")


@api
def logical_not(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    """not x, elementwise, written to `out` if given."""
    return LayerHelper("logical_not", name=name).emit("logical_not", {"X": x}, out=out)


@replayed_layer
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
        LayerHelper("scale", name=name, act=act),
        variable_or(scale, "ScaleTensor", "scale"),
    )
    attrs.update(bias=bias, bias_after_scale=bias_after_scale)
    return helper.append_activation(helper.emit("scale", {"X": x, **inputs}, attrs))


@replayed_layer
def sum(x: Variable | Sequence[Variable]) -> Variable:
    """The sum of variables of one shape. For the sum of one's elements, see `reduce_sum`."""
    return sums(require_variables("sum", "an input", x))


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
    return LayerHelper("elementwise_add", name=name).emit("elementwise_add", inputs, out=out)


@replayed_layer
def clip(x: Variable, min: float, max: float, name: str | None = None) -> Variable:
    """`x` kept within `min` and `max`."""
    return _clipped(LayerHelper("clip", name=name), x, min, max, named(name))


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
    return _clipped(LayerHelper("clamp", name=name), input, min, max, output)


def _clipped(
    helper: LayerHelper, x: Variable, low: Any, high: Any, out: Variable | None
) -> Variable:
    inputs, attrs = {"X": x}, {"min": -math.inf, "max": math.inf}
    for bound, slot in ((low, "Min"), (high, "Max")):
        if bound is not None:
            as_input, as_attribute = variable_or(bound, slot, slot.lower())
            inputs, attrs = inputs | as_input, attrs | as_attribute
    return helper.emit("clip", inputs, attrs, out=out)


@api
def clip_by_norm(x: Variable, max_norm: float, name: str | None = None) -> Variable:
    """`x`, scaled down if its L2 norm is above `max_norm`."""
    helper = LayerHelper("clip_by_norm", name=name)
    return helper.emit("clip_by_norm", {"X": x}, {"max_norm": max_norm}, out=named(name))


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
    return LayerHelper("allclose", name=name).emit("allclose", inputs, attrs, dtype="bool")
