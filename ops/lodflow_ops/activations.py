"""Activations and softmax."""

from __future__ import annotations

import math
from typing import Any

from lodflow_core.autodiff import fused_compound
from lodflow_core.base import one_of
from lodflow_core.dispatch import replayed
from lodflow_core.ir import OpDef, compound
from lodflow_core.primitives import (
    abs,
    as_axis,
    cast,
    erf,
    exp,
    in_float32,
    is_narrow,
    log,
    log1p,
    move_axis,
    peak,
    require_float,
    require_rivals,
    require_within_sequences,
    sigmoid,
    sum,
    where,
    wide_decomposition,
    widened,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import keep


def _like_first(x: Tensor, *rest: Any, **attrs: Any) -> Tensor:
    return x.clone(keep)


_relu = compound("relu")(_like_first)
_relu.decomposition(lambda x: where(x <= 0, 0, x))
_relu_backward = compound("relu_backward")(_like_first)
_relu_backward.decomposition(lambda g, y: where(y > 0, g, 0))
_relu.gradient(lambda g, y, x: lambda: _relu_backward(g, y))


@replayed
def relu(x: Any) -> Tensor:
    """max(x, 0), elementwise."""
    return _relu(require_float("relu", x))


@replayed
def leaky_relu(x: Any, slope: float = 0.01) -> Tensor:
    """`x` where it is positive and `slope * x` elsewhere."""
    x = require_float("leaky_relu", x)
    return where(x > 0, x, x * slope)


_gelu = fused_compound("gelu")(_like_first)
wide_decomposition(_gelu)(lambda x: 0.5 * x * (1 + erf(x * math.sqrt(0.5))))


# (1 + tanh(u)) / 2 is sigmoid(2u), and 2u is x * (GELU_SLOPE + GELU_CUBIC * x * x).
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_SLOPE
_gelu_tanh = fused_compound("gelu_tanh")(_like_first)
wide_decomposition(_gelu_tanh)(lambda x: x * sigmoid(x * (GELU_SLOPE + GELU_CUBIC * x * x)))


@replayed
def gelu(x: Any, approximate: str = "none") -> Tensor:
    """x times the normal distribution function at x, elementwise.

    With `approximate="tanh"` it is x/2 * (1 + tanh(sqrt(2/pi) * (x + 0.044715 x**3))), as in GPT-2.
    """
    is_exact = one_of("gelu", "approximate", approximate, ("none", "tanh")) == "none"
    return (_gelu if is_exact else _gelu_tanh)(require_float("gelu", x))


_silu = compound("silu")(_like_first)
wide_decomposition(_silu)(lambda x: x * sigmoid(x))


@_silu.gradient
def _silu_gradient(g: Tensor, y: Tensor, x: Tensor) -> Any:
    gate = sigmoid(wide := widened(x))
    return lambda: cast(widened(g) * (gate + wide * (gate * (1 - gate))), x.dtype)


@replayed
def silu(x: Any) -> Tensor:
    """x * sigmoid(x), elementwise."""
    return _silu(require_float("silu", x))


_softplus = compound("softplus")(_like_first)
wide_decomposition(_softplus)(lambda x: where(x <= 0, 0, x) + log1p(exp(-abs(x))))
_softplus.gradient(lambda g, y, x: lambda: g * sigmoid(x))


@replayed
def softplus(x: Any) -> Tensor:
    """log(1 + exp(x)), elementwise, without overflow."""
    return _softplus(require_float("softplus", x))


# Both ops work along the last axis.
softmax_rows = compound("softmax")(_like_first)
log_softmax_rows = compound("log_softmax")(_like_first)


@wide_decomposition(softmax_rows)
def _softmax(x: Tensor) -> Tensor:
    weights = exp(x - peak(x, (x.ndim - 1,)))
    return weights / sum(weights, -1, keepdims=True)


@wide_decomposition(log_softmax_rows)
def _log_softmax(x: Tensor) -> Tensor:
    shifted = x - peak(x, (x.ndim - 1,))
    return shifted - log(sum(exp(shifted), -1, keepdims=True))


@in_float32
def _softmax_backward(g: Tensor, y: Tensor) -> Tensor:
    return y * (g - sum(g * y, y.ndim - 1, keepdims=True))


def _log_softmax_backward(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    # exp(y) loses too much precision in float16, so recompute the softmax in float32.
    probs = softmax_rows(widened(x)) if is_narrow(x) else exp(y)
    wide = widened(g)
    return cast(wide - probs * sum(wide, y.ndim - 1, keepdims=True), g.dtype)


softmax_rows.gradient(lambda g, y, x: lambda: _softmax_backward(g, y))
log_softmax_rows.gradient(lambda g, y, x: lambda: _log_softmax_backward(g, y, x))


def _along(definition: OpDef, x: Any, axis: int, within: str) -> Tensor:
    x = require_float(definition.name, x)
    axis, last = as_axis(definition.name, axis, x.ndim), x.ndim - 1
    require_within_sequences(definition.name, x, axis, within)
    if axis:
        require_rivals(definition.name, x, within)
    return move_axis(definition(move_axis(x, axis, last)), last, axis)


@replayed
def softmax(x: Any, axis: int = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`."""
    return _along(softmax_rows, x, axis, "ops.sequence_softmax(x)")


@replayed
def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return _along(log_softmax_rows, x, axis, "ops.log(ops.sequence_softmax(x))")
