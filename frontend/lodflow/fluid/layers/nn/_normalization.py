"""Layers that normalise, and the position encoding."""

from __future__ import annotations

import math
from typing import Any

from lodflow.fluid._arguments import known_sizes, require_variable, warn_of_ignored
from lodflow.fluid.initializer import Constant, Normal
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import apply
from lodflow.fluid.param_attr import ParamAttr, ParamAttrLike
from lodflow_core.base import one_of
from lodflow_core.errors import api
from lodflow_core.primitives import as_axis
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.variable import Variable

__all__ = [
    "add_position_encoding",
    "affine_channel",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "l2_normalize",
    "layer_norm",
    "lrn",
    "spectral_norm",
]


def channels_of(op_name: str, x: Any, layout: str) -> int:
    is_last = one_of(op_name, "the data format", layout, ("NCHW", "NHWC")) == "NHWC"
    axes = slice(-1, None) if is_last else slice(1, 2)
    return known_sizes(op_name, require_variable(op_name, "the input", x), axes)[0]


def _scale_and_shift(
    helper: LayerHelper, x: Variable, width: int, scale: Any, shift: Any
) -> dict[str, Any]:
    return {
        "X": x,
        "Scale": helper.create_parameter(scale, [width], x.dtype, False, Constant(1.0)),
        "Bias": helper.create_parameter(shift, [width], x.dtype, is_bias=True),
    }


def _or_frozen(attr: Any) -> Any:
    """Turn False into a frozen parameter: Fluid's batch and instance norms always need one."""
    return ParamAttr(trainable=False) if attr is False else attr


def _append_norm(
    helper: LayerHelper,
    op_type: str,
    inputs: dict[str, Any],
    attrs: dict[str, Any],
    statistics: str,
) -> Variable:
    """Append the op. In dygraph its outputs of statistics are left out, as nothing reads them."""
    slots = [] if in_dygraph_mode() else statistics.split()
    outputs = {slot: helper.temporary(inputs["X"].dtype, True) for slot in slots}
    outputs["Y"] = helper.temporary(inputs["X"].dtype)
    helper.write(op_type, inputs, outputs, attrs)
    return helper.append_activation(outputs["Y"])


@api
def layer_norm(
    input: Variable,
    scale: bool = True,
    shift: bool = True,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-05,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """Bring the axes from `begin_norm_axis` on to mean 0 and variance 1, then scale and shift."""
    x, helper = (
        require_variable("layer_norm", "the input", input),
        LayerHelper("layer_norm", name=name, act=act),
    )
    axis, inputs = as_axis("layer_norm", begin_norm_axis, len(x.shape)), {"X": x}
    if scale or shift:
        width = math.prod(known_sizes("layer_norm", x, slice(axis, None)))
        wanted = (param_attr if scale else False, bias_attr if shift else False)
        inputs = _scale_and_shift(helper, x, width, *wanted)
    attrs = {"epsilon": epsilon, "begin_norm_axis": axis}
    return _append_norm(helper, "layer_norm", inputs, attrs, "Mean Variance")


@api
def batch_norm(
    input: Variable,
    act: str | None = None,
    is_test: bool = False,
    momentum: Any = 0.9,
    epsilon: float = 1e-05,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    use_global_stats: bool = False,
) -> Variable:
    """Bring each channel to mean 0 and variance 1 over the batch, then scale and shift it.

    Training also updates the moving statistics, which `is_test` and `use_global_stats` use instead.
    """
    width, helper = (
        channels_of("batch_norm", input, data_layout),
        LayerHelper("batch_norm", name=name, act=act),
    )
    inputs = _scale_and_shift(helper, input, width, _or_frozen(param_attr), _or_frozen(bias_attr))
    for slot, given, start in (
        ("Mean", moving_mean_name, 0),
        ("Variance", moving_variance_name, 1),
    ):
        averaged = do_model_average_for_mean_and_var
        attr = ParamAttr(given, Constant(start), trainable=False, do_model_average=averaged)
        inputs[slot] = helper.create_parameter(attr, [width], input.dtype)
        inputs[slot].stop_gradient = True
    outputs = {
        "MeanOut": inputs["Mean"],
        "VarianceOut": inputs["Variance"],
        "SavedMean": helper.temporary(input.dtype, True),
        "SavedVariance": helper.temporary(input.dtype, True),
        "Y": input if in_place and not in_dygraph_mode() else helper.temporary(input.dtype),
    }
    if isinstance(momentum, Variable):
        warn_of_ignored("batch_norm", "a momentum in a variable", "It uses 0.9; give a number.")
        momentum = 0.9
    attrs = {
        "momentum": momentum,
        "epsilon": epsilon,
        "is_test": is_test,
        "data_layout": data_layout,
    }
    helper.write("batch_norm", inputs, outputs, {**attrs, "use_global_stats": use_global_stats})
    return helper.append_activation(outputs["Y"])


@api
def group_norm(
    input: Variable,
    groups: int,
    epsilon: float = 1e-05,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    act: str | None = None,
    data_layout: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Normalise each of a sample's `groups` of channels.

    As in Fluid, there is a scale only with `param_attr`, and a shift only with `bias_attr`.
    """
    width, helper = (
        channels_of("group_norm", input, data_layout),
        LayerHelper("group_norm", name=name, act=act),
    )
    inputs = _scale_and_shift(helper, input, width, param_attr or False, bias_attr or False)
    attrs = {"epsilon": epsilon, "groups": groups, "data_layout": data_layout}
    return _append_norm(helper, "group_norm", inputs, attrs, "Mean Variance")


@api
def instance_norm(
    input: Variable,
    epsilon: float = 1e-05,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    name: str | None = None,
) -> Variable:
    """Normalise each channel of each sample [samples, channels, ...], then scale and shift it."""
    width, helper = (
        channels_of("instance_norm", input, "NCHW"),
        LayerHelper("instance_norm", name=name),
    )
    inputs = _scale_and_shift(helper, input, width, _or_frozen(param_attr), _or_frozen(bias_attr))
    return _append_norm(
        helper, "instance_norm", inputs, {"epsilon": epsilon}, "SavedMean SavedVariance"
    )


@api
def spectral_norm(
    weight: Variable,
    dim: int = 0,
    power_iters: int = 1,
    eps: float = 1e-12,
    name: str | None = None,
) -> Variable:
    """`weight` divided by an estimate of its greatest singular value, with `dim` as its rows."""
    op_name = "spectral_norm"
    sizes = known_sizes(op_name, require_variable(op_name, "weight", weight), slice(None))
    helper, rows = LayerHelper(op_name, name=name), sizes[as_axis(op_name, dim, len(sizes))]
    inputs = {"Weight": weight}
    for slot, size in (("U", rows), ("V", math.prod(sizes) // rows)):
        inputs[slot] = helper.create_parameter(None, [size], weight.dtype, False, Normal(), True)
    return helper.emit(op_name, inputs, {"dim": dim, "power_iters": power_iters, "eps": eps})


@api
def l2_normalize(
    x: Variable, axis: int, epsilon: float = 1e-12, name: str | None = None
) -> Variable:
    """x / sqrt(sum(x * x) + epsilon), with the sum along `axis`."""
    is_vector = len(require_variable("l2_normalize", "x", x).shape) == 1
    attrs = {"axis": 0 if is_vector else 1 if axis is None else axis, "epsilon": epsilon}
    return LayerHelper("l2_normalize", name=name).emit("norm", {"X": x}, attrs, "Out Norm")[0]


@api
def lrn(
    input: Variable,
    n: int = 5,
    k: float = 1.0,
    alpha: float = 0.0001,
    beta: float = 0.75,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """Images divided by (k + alpha * the sum of squares of `n` neighbouring channels) ** beta."""
    attrs = {"n": n, "k": k, "alpha": alpha, "beta": beta, "data_format": data_format}
    return LayerHelper("lrn", name=name).emit("lrn", {"X": input}, attrs, "MidOut Out")[1]


@api
def affine_channel(
    x: Variable,
    scale: Variable | None = None,
    bias: Variable | None = None,
    data_layout: str = "NCHW",
    name: str | None = None,
    act: str | None = None,
) -> Variable:
    """Each channel of `x` times its `scale`, plus its `bias`."""
    helper, inputs = (
        LayerHelper("affine_channel", name=name, act=act),
        {"X": x, "Scale": scale, "Bias": bias},
    )
    return helper.append_activation(
        helper.emit("affine_channel", inputs, {"data_layout": data_layout})
    )


@api
def add_position_encoding(
    input: Variable, alpha: float, beta: float, name: str | None = None
) -> Variable:
    """alpha * input + beta * sinusoids, for [batch, time, width] or for sequences [rows, width]."""
    return apply("add_position_encoding", input, name, alpha=alpha, beta=beta)
