"""Elementwise layers of one input, and `cumsum`. Each keeps its input's shape and LoD."""

from __future__ import annotations

from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import apply, unary
from lodflow_core.base import real_number
from lodflow_core.errors import api
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable

__all__ = [
    "abs",
    "acos",
    "asin",
    "atan",
    "ceil",
    "cos",
    "cumsum",
    "erf",
    "exp",
    "floor",
    "gelu",
    "hard_shrink",
    "logsigmoid",
    "reciprocal",
    "round",
    "rsqrt",
    "sigmoid",
    "sin",
    "softplus",
    "softshrink",
    "softsign",
    "sqrt",
    "square",
    "tanh",
    "tanh_shrink",
    "thresholded_relu",
]


abs = unary("abs", "|x|")


acos = unary("acos", "The arc cosine")


asin = unary("asin", "The arc sine")


atan = unary("atan", "The arc tangent")


ceil = unary("ceil", "The least whole number not below x")


cos = unary("cos", "The cosine")


exp = unary("exp", "e to the power x")


floor = unary("floor", "The greatest whole number not above x")


logsigmoid = unary("logsigmoid", "log(sigmoid(x))")


reciprocal = unary("reciprocal", "1 / x")


round = unary("round", "The nearest whole number, or the even one of two")


rsqrt = unary("rsqrt", "1 / sqrt(x)")


sigmoid = unary("sigmoid", "1 / (1 + exp(-x))")


sin = unary("sin", "The sine")


softplus = unary("softplus", "log(1 + exp(x))")


softsign = unary("softsign", "x / (1 + |x|)")


sqrt = unary("sqrt", "The square root")


square = unary("square", "x * x")


tanh = unary("tanh", "The hyperbolic tangent")


tanh_shrink = unary("tanh_shrink", "x - tanh(x)")


@api
def erf(x: Variable) -> Variable:
    """The Gauss error function."""
    return apply("erf", x)


@replayed_layer
def gelu(x: Variable, approximate: bool = False) -> Variable:
    """x times the normal distribution function at x, or the approximation with tanh."""
    return apply("gelu", x, approximate=approximate)


@api
def softshrink(x: Variable, alpha: float | None = None) -> Variable:
    """x moved towards 0 by `alpha`, 0.5 by default, but not past it."""
    distance = None if alpha is None else real_number("softshrink", "alpha", alpha, 0)
    return LayerHelper("softshrink").emit("softshrink", {"X": x}, {"lambda": distance})


@api
def hard_shrink(x: Variable, threshold: float | None = None) -> Variable:
    """x where |x| is above `threshold`, 0.5 by default, and 0 elsewhere."""
    return apply("hard_shrink", x, threshold=threshold)


@api
def thresholded_relu(x: Variable, threshold: float | None = None) -> Variable:
    """x where it is above `threshold`, 1 by default, and 0 elsewhere."""
    return apply("thresholded_relu", x, threshold=threshold)


@api
def cumsum(
    x: Variable, axis: int | None = None, exclusive: bool | None = None, reverse: bool | None = None
) -> Variable:
    """Running sums along `axis`, by default the last. `exclusive` leaves each element out."""
    return apply("cumsum", x, axis=axis, exclusive=exclusive, reverse=reverse)
