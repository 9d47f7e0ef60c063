"""Elementwise op types of one input, and softmax. Each keeps its input's LoD."""

from __future__ import annotations

import math
from collections.abc import Callable

from lodflow_core.base import one_of
from lodflow_core.errors import ArgumentError, ShapeError
from lodflow_core.host import product, require
from lodflow_core.primitives import as_axis, replaced, require_float, reshaped, subject
from lodflow_core.tensor import Tensor
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._dense import along, bare, number_from, rows_of
from lodflow_ops import functional as ops


def _atan(x: Tensor) -> Tensor:
    """By Newton's method on sin and cos, as no backend is asked for an arc tangent."""
    is_large = abs(x) > 1
    small = ops.where(is_large, -1 / ops.where(is_large, x, 1), x)
    fixed = ops.stop_gradient(small)
    angle = fixed / (1 + 0.28 * fixed * fixed)
    # The last step starts from a constant at the root, which makes its derivative the true one.
    for tangent in (fixed, fixed, fixed, small):
        cosine = ops.cos(angle)
        angle = angle + cosine * (tangent * cosine - ops.sin(angle))
    return angle + ops.where(is_large, ops.sign(x) * (math.pi / 2), 0)


def _asin(x: Tensor) -> Tensor:
    return 2 * _atan(x / (1 + ops.sqrt((1 - x) * (1 + x))))


def _round(x: Tensor) -> Tensor:
    """Halves go to the even neighbour, as they do in all but the last few elements in Fluid."""
    below = ops.floor(x)
    goes_up = (x - below > 0.5) | ((x - below == 0.5) & (below % 2 == 1))
    return ops.where(goes_up, below + 1, below)


def _register(name: str, function: Callable[[Tensor], Tensor], floats: bool = True) -> None:
    @operator(name)
    def translate(X: Tensor) -> Tensor:
        return function(require_float(name, X) if floats else X)


_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "acos": lambda x: math.pi / 2 - _asin(x),
    "asin": _asin,
    "atan": _atan,
    "ceil": lambda x: -ops.floor(-x),
    "cos": ops.cos,
    "erf": ops.erf,
    "exp": ops.exp,
    "floor": ops.floor,
    "log": ops.log,
    "log1p": ops.log1p,
    "logsigmoid": lambda x: -ops.softplus(-x),
    "reciprocal": lambda x: 1 / x,
    "relu": ops.relu,
    "round": _round,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "sigmoid": ops.sigmoid,
    "sin": ops.sin,
    "softplus": ops.softplus,
    "softsign": lambda x: x / (1 + abs(x)),
    "sqrt": ops.sqrt,
    "tanh": ops.tanh,
    "tanh_shrink": lambda x: x - ops.tanh(x),
}
for _name, _function in _PLAIN.items():
    _register(_name, _function)
for _name in ("abs", "sign", "square"):
    _register(_name, getattr(ops, _name), floats=False)


def _between(x: Tensor, low: float, high: float) -> Tensor:
    """Clip `x`. The bounds are the first operands, so an element equal to one gets no gradient."""
    return ops.minimum(high, ops.maximum(low, x))


@operator("pow")
def _pow(X: Tensor, FactorTensor: Tensor | None = None, *, factor: float = 1.0) -> Tensor:
    if FactorTensor is None and factor >= 1 and float(factor).is_integer():
        return X ** int(factor)
    base = X if X.dtype.kind == "f" else ops.cast(X, "float64")
    exponent = FactorTensor if FactorTensor is None else ops.stop_gradient(FactorTensor)
    return ops.cast(base ** number_from("pow", "the factor", exponent, factor, base), X.dtype)


@operator("gelu")
def _gelu(X: Tensor, *, approximate: bool = False) -> Tensor:
    x = require_float("gelu", X)
    if not approximate:
        return ops.gelu(x)
    return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@operator("leaky_relu")
def _leaky_relu(X: Tensor, *, alpha: float = 0.02) -> Tensor:
    return ops.leaky_relu(X, alpha)


def _exponential_below_zero(x: Tensor, alpha: float) -> Tensor:
    return ops.where(x > 0, x, alpha * (ops.exp(ops.minimum(x, 0)) - 1))


@operator("elu")
def _elu(X: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _exponential_below_zero(require_float("elu", X), alpha)


@operator("selu")
def _selu(
    X: Tensor, *, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772
) -> Tensor:
    return scale * _exponential_below_zero(require_float("selu", X), alpha)


@operator("relu6")
def _relu6(X: Tensor, *, threshold: float = 6.0) -> Tensor:
    return _between(require_float("relu6", X), 0, threshold)


@operator("brelu")
def _brelu(X: Tensor, *, t_min: float = 0.0, t_max: float = 24.0) -> Tensor:
    return _between(require_float("brelu", X), t_min, t_max)


@operator("soft_relu")
def _soft_relu(X: Tensor, *, threshold: float = 40.0) -> Tensor:
    return ops.softplus(_between(require_float("soft_relu", X), -threshold, threshold))


@operator("stanh")
def _stanh(X: Tensor, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> Tensor:
    return scale_b * ops.tanh(scale_a * require_float("stanh", X))


@operator("hard_sigmoid")
def _hard_sigmoid(X: Tensor, *, slope: float = 0.2, offset: float = 0.5) -> Tensor:
    return _between(slope * require_float("hard_sigmoid", X) + offset, 0, 1)


@operator("swish")
def _swish(X: Tensor, *, beta: float = 1.0) -> Tensor:
    return X * ops.sigmoid(beta * require_float("swish", X))


@operator("hard_swish")
def _hard_swish(
    X: Tensor, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Tensor:
    return X * _between(require_float("hard_swish", X) + offset, 0, threshold) / scale


@operator("mish")
def _mish(X: Tensor, *, threshold: float = 20.0) -> Tensor:
    smooth = ops.softplus(require_float("mish", X))
    if threshold > 0:
        tails = ops.where(X > 0, X, ops.exp(ops.minimum(X, 0)))
        smooth = ops.where(abs(X) > threshold, tails, smooth)
    return X * ops.tanh(smooth)


@operator("softshrink")
def _softshrink(X: Tensor, *, lambda_: float = 0.5) -> Tensor:
    x = require_float("softshrink", X)
    return x - ops.clip(x, -lambda_, lambda_)


@operator("hard_shrink")
def _hard_shrink(X: Tensor, *, threshold: float = 0.5) -> Tensor:
    return ops.where(abs(require_float("hard_shrink", X)) <= threshold, 0, X)


@operator("thresholded_relu")
def _thresholded_relu(X: Tensor, *, threshold: float = 1.0) -> Tensor:
    return ops.where(require_float("thresholded_relu", X) <= threshold, 0, X)


@operator("prelu")
def _prelu(X: Tensor, Alpha: Tensor, *, mode: str = "all") -> Tensor:
    one_of("prelu", "mode", mode, ("all", "channel", "element"))
    shape = {"all": (), "channel": X.shape[1:2], "element": X.shape[1:]}[mode]
    require(
        product(Alpha.shape) == product(shape),
        lambda: ShapeError(
            f"prelu: slopes of shape {Alpha.shape} do not fit {subject(X)}, of shape {X.shape}, "
            f"in the mode {mode!r}.",
            fix="feed the sizes that the layer was built for.",
        ),
    )
    slope = along(Alpha, 1, X.ndim) if mode == "channel" else reshaped(Alpha, shape)
    return ops.where(require_float("prelu", X) > 0, X, X * slope)


@operator("maxout")
def _maxout(X: Tensor, *, groups: int = 1, axis: int = 1) -> Tensor:
    axis = as_axis("maxout", axis, X.ndim)
    require(
        groups > 0 and X.shape[axis] % groups == 0,
        lambda: ArgumentError(
            f"maxout: {X.shape[axis]} channels do not divide into groups of {groups}.",
            fix="make the number of channels a multiple of groups.",
        ),
    )
    shape = replaced(X.shape, axis, X.shape[axis] // groups)
    return ops.max(reshaped(X, (*shape[: axis + 1], groups, *shape[axis + 1 :])), axis + 1)


@operator("softmax")
def _softmax(X: Tensor, *, axis: int = -1) -> Tensor:
    return rows_of(X, ops.softmax(bare(X), axis))
