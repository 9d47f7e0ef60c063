"""Activations, other elementwise layers and softmax. Each keeps its input's LoD."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow.fluid._arguments import known_sizes, require_variable, warn_of_ignored
from lodflow.fluid.initializer import Constant
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import apply, unary, variable_or
from lodflow.fluid.layers.tensor._creation import assign
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import one_of
from lodflow_core.errors import api
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike, var_type

__all__ = [
    "brelu",
    "elu",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "log",
    "log1p",
    "log_softmax",
    "maxout",
    "mish",
    "pow",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sign",
    "soft_relu",
    "softmax",
    "stanh",
    "swish",
]


log = unary("log", "The natural logarithm")
relu = unary("relu", "max(x, 0)")


@api
def sign(x: Any) -> Variable:
    """-1, 0 or 1 for each element of a variable or an array."""
    return apply("sign", assign(x) if isinstance(x, np.ndarray) else x)


@api
def log1p(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    """log(1 + x), exact near 0."""
    return LayerHelper("log1p", name=name).emit("log1p", {"X": x}, out=out)


@replayed_layer
def pow(x: Variable, factor: Any = 1.0, name: str | None = None) -> Variable:
    """x ** factor, which is a number or a variable of shape [1]."""
    inputs, attrs = variable_or(factor, "FactorTensor", "factor")
    return LayerHelper("pow", name=name).emit("pow", {"X": x, **inputs}, attrs)


@replayed_layer
def leaky_relu(x: Variable, alpha: float = 0.02, name: str | None = None) -> Variable:
    """x where it is positive, and alpha * x elsewhere."""
    return apply("leaky_relu", x, name, alpha=alpha)


@api
def elu(x: Variable, alpha: float = 1.0, name: str | None = None) -> Variable:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return apply("elu", x, name, alpha=alpha)


@api
def selu(
    x: Variable, scale: float | None = None, alpha: float | None = None, name: str | None = None
) -> Variable:
    """scale * elu(x, alpha); by default, with the self-normalising constants."""
    return apply("selu", x, name, scale=scale, alpha=alpha)


@api
def relu6(x: Variable, threshold: float = 6.0, name: str | None = None) -> Variable:
    """x kept within 0 and `threshold`."""
    return apply("relu6", x, name, threshold=threshold)


@api
def brelu(
    x: Variable, t_min: float = 0.0, t_max: float = 24.0, name: str | None = None
) -> Variable:
    """x kept within `t_min` and `t_max`."""
    return apply("brelu", x, name, t_min=t_min, t_max=t_max)


@api
def soft_relu(x: Variable, threshold: float = 40.0, name: str | None = None) -> Variable:
    """softplus of x kept within plus and minus `threshold`."""
    return apply("soft_relu", x, name, threshold=threshold)


@api
def stanh(
    x: Variable, scale_a: float = 0.67, scale_b: float = 1.7159, name: str | None = None
) -> Variable:
    """scale_b * tanh(scale_a * x)."""
    return apply("stanh", x, name, scale_a=scale_a, scale_b=scale_b)


@api
def hard_sigmoid(
    x: Variable, slope: float = 0.2, offset: float = 0.5, name: str | None = None
) -> Variable:
    """slope * x + offset, kept within 0 and 1."""
    return apply("hard_sigmoid", x, name, slope=slope, offset=offset)


@api
def swish(x: Variable, beta: float = 1.0, name: str | None = None) -> Variable:
    """x * sigmoid(x). As in Fluid, `beta` is ignored; one other than 1 gives a warning."""
    if beta != 1:
        warn_of_ignored("swish", "beta", "Write x * layers.sigmoid(beta * x) to apply it.")
    return apply("swish", x, name, beta=1.0)


@api
def hard_swish(
    x: Variable,
    threshold: float = 6.0,
    scale: float = 6.0,
    offset: float = 3.0,
    name: str | None = None,
) -> Variable:
    """x * clip(x + offset, 0, threshold) / scale."""
    return apply("hard_swish", x, name, threshold=threshold, scale=scale, offset=offset)


@api
def mish(x: Variable, threshold: float | None = 20, name: str | None = None) -> Variable:
    """x * tanh(softplus(x)), with softplus's asymptotes beyond `threshold`."""
    return apply("mish", x, name, threshold=threshold or -1)


@api
def prelu(
    x: Variable, mode: str, param_attr: ParamAttrLike = None, name: str | None = None
) -> Variable:
    """`leaky_relu` with learnt slopes: one for "all", each "channel" or each "element"."""
    x, shape = require_variable("prelu", "x", x), [1]
    if one_of("prelu", "mode", mode, ("all", "channel", "element")) == "channel":
        shape = [1, *known_sizes("prelu", x, slice(1, 2)), 1, 1]
    elif mode == "element":
        shape = [1, *known_sizes("prelu", x, slice(1, None))]
    helper = LayerHelper("prelu", name=name)
    slopes = helper.create_parameter(param_attr, shape, x.dtype, False, Constant(0.25))
    return helper.emit("prelu", {"X": x, "Alpha": slopes}, {"mode": mode})


@api
def maxout(x: Variable, groups: int, name: str | None = None, axis: int = 1) -> Variable:
    """The greatest of each `groups` neighbouring channels along `axis`, which shrinks."""
    rank = len(require_variable("maxout", "x", x).shape)
    return apply("maxout", x, name, groups=groups, axis=rank - 1 if axis == -1 else axis)


@replayed_layer
def softmax(
    input: Variable, use_cudnn: bool = False, name: str | None = None, axis: int = -1
) -> Variable:
    """exp(input), scaled to sum to 1 along `axis`."""
    return apply("softmax", input, name, axis=axis, use_cudnn=use_cudnn)


@replayed_layer
def log_softmax(
    input: Variable, axis: int | None = None, dtype: VarTypeLike = None, name: str | None = None
) -> Variable:
    """The logarithm of `softmax`, of the input cast to `dtype` if that is given."""
    helper, x = (
        LayerHelper("log_softmax", name=name),
        require_variable("log_softmax", "the input", input),
    )
    if dtype is not None:
        attrs = {"in_dtype": x.dtype, "out_dtype": var_type(dtype)}
        x = helper.emit("cast", {"X": x}, attrs, dtype=dtype)
    chances = helper.emit("softmax", {"X": x}, {"axis": -1 if axis is None else axis})
    return helper.emit("log", {"X": chances})
