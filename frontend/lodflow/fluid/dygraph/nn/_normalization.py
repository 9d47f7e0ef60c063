"""Layers that normalise. Their scales start at 1, and their shifts at 0."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lodflow.fluid import initializer
from lodflow.fluid._arguments import warn_of_ignored
from lodflow.fluid.dygraph.nn._base import StandardLayer
from lodflow.fluid.param_attr import ParamAttr, ParamAttrLike
from lodflow.optim.settings import listed
from lodflow_core.base import flag, one_of, real_number, whole_number
from lodflow_core.errors import api
from lodflow_core.primitives import as_axis
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.operator import as_list
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike

_LAYOUTS = ("NCHW", "NHWC")


class _Norm(StandardLayer):
    def __init__(self, epsilon: float, dtype: VarTypeLike, act: str | None = None) -> None:
        super().__init__(dtype, act)
        self._epsilon = real_number(type(self).__name__, "epsilon", epsilon, 0)

    def _scale_and_shift(self, size: int, scale_attr: Any, shift_attr: Any) -> tuple[Any, Any]:
        """Make the two parameters. If the op needs both, one whose attribute is False is frozen."""
        frozen = ParamAttr(trainable=False)
        scale = self._weight(frozen if scale_attr is False else scale_attr, [size], 1.0)
        return scale, self._bias(frozen if shift_attr is False else shift_attr, [size])


class BatchNorm(_Norm):
    """Normalises each channel over the batch, and keeps moving statistics.

    Those are used instead with `use_global_stats`, and, unless `trainable_statistics` is set,
    after `eval()` or, in a static program, with `is_test`.
    """

    @api
    def __init__(
        self,
        num_channels: int,
        act: str | None = None,
        is_test: bool = False,
        momentum: float = 0.9,
        epsilon: float = 1e-05,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        dtype: VarTypeLike = "float32",
        data_layout: str = "NCHW",
        in_place: bool = False,
        moving_mean_name: str | None = None,
        moving_variance_name: str | None = None,
        do_model_average_for_mean_and_var: bool = True,
        use_global_stats: bool = False,
        trainable_statistics: bool = False,
    ) -> None:
        super().__init__(epsilon, dtype, act)
        op_name, size = "BatchNorm", self._count("num_channels", num_channels)
        self._is_test = flag(op_name, "is_test", is_test) and not in_dygraph_mode()
        if is_test and not self._is_test:
            warn_of_ignored(op_name, "is_test in dygraph", "Call eval() for test mode.")
        self._momentum = real_number(op_name, "momentum", momentum, 0, 1)
        self._data_layout = one_of(op_name, "data_layout", data_layout, _LAYOUTS)
        self._use_global_stats = flag(op_name, "use_global_stats", use_global_stats)
        self._trainable_statistics = flag(op_name, "trainable_statistics", trainable_statistics)
        self.weight, self.bias = self._scale_and_shift(size, param_attr, bias_attr)
        for each in (self.weight, self.bias):
            each.stop_gradient = self._use_global_stats and not each.optimize_attr["learning_rate"]
        is_averaged = do_model_average_for_mean_and_var
        self._mean, self._variance = (
            self._weight(ParamAttr(name, trainable=False, do_model_average=is_averaged), [size], x)
            for name, x in ((moving_mean_name, 0.0), (moving_variance_name, 1.0))
        )
        self._mean.stop_gradient = self._variance.stop_gradient = True

    @api
    def forward(self, input: Variable) -> Any:
        self._shape_of(input)
        inputs = {"X": input, "Scale": self.weight, "Bias": self.bias}
        outputs = {
            slot: self._helper.create_variable_for_type_inference(self._dtype, slot != "Y")
            for slot in (*self._spares("SavedMean SavedVariance"), "Y")
        }
        self._helper.append_op(
            "batch_norm",
            {**inputs, "Mean": self._mean, "Variance": self._variance},
            {**outputs, "MeanOut": self._mean, "VarianceOut": self._variance},
            {
                "momentum": self._momentum,
                "epsilon": self._epsilon,
                "is_test": self._is_test or not self.training,
                "data_layout": self._data_layout,
                "use_global_stats": self._use_global_stats,
                "trainable_statistics": self._trainable_statistics,
            },
        )
        return self._finish(outputs["Y"])


class LayerNorm(_Norm):
    """Normalises over the last axes, whose sizes are `normalized_shape`. Its weights are flat."""

    @api
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        scale: bool = True,
        shift: bool = True,
        epsilon: float = 1e-05,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        act: str | None = None,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(epsilon, dtype, act)
        self._normalized_shape = [
            self._count("a size", x) for x in as_list(normalized_shape) or [None]
        ]
        flat = [math.prod(self._normalized_shape)]
        has_scale = flag("LayerNorm", "scale", scale) and param_attr is not False
        self.weight = self._weight(param_attr, flat, 1.0) if has_scale else None
        self.bias = self._bias(bias_attr, flat) if flag("LayerNorm", "shift", shift) else None

    @api
    def forward(self, input: Variable) -> Any:
        shape, wanted = self._shape_of(input), self._normalized_shape
        axis = len(shape) - len(wanted)
        if axis < 0 or any(
            x not in (size, -1) for x, size in zip(shape[axis:], wanted, strict=True)
        ):
            raise self._misfit(input, f"a shape that ends in {wanted}")
        inputs = {"X": input, "Scale": self.weight, "Bias": self.bias}
        attrs = {"epsilon": self._epsilon, "begin_norm_axis": axis}
        return self._finish(self._op("layer_norm", inputs, "Y", "Mean Variance", **attrs))


class InstanceNorm(_Norm):
    """Normalises each channel of each example [batch, channels, ...]."""

    @api
    def __init__(
        self,
        num_channels: int,
        epsilon: float = 1e-5,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(epsilon, dtype)
        size = self._count("num_channels", num_channels)
        self.scale, self.bias = self._scale_and_shift(size, param_attr, bias_attr)

    @api
    def forward(self, input: Variable) -> Any:
        self._shape_of(input)
        inputs = {"X": input, "Scale": self.scale, "Bias": self.bias}
        return self._op(
            "instance_norm", inputs, "Y", "SavedMean SavedVariance", epsilon=self._epsilon
        )


class GroupNorm(_Norm):
    """Normalises each group of channels of each example.

    As in Fluid, it has a scale only if `param_attr` is given, and a shift only with `bias_attr`.
    """

    @api
    def __init__(
        self,
        channels: int,
        groups: int,
        epsilon: float = 1e-05,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        act: str | None = None,
        data_layout: str = "NCHW",
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(epsilon, dtype, act)
        self._groups, shape = self._count("groups", groups), [self._count("channels", channels)]
        self._data_layout = one_of("GroupNorm", "data_layout", data_layout, _LAYOUTS)
        self.weight = self._weight(param_attr, shape, 1.0) if param_attr else None
        self.bias = self._bias(bias_attr or False, shape)

    @api
    def forward(self, input: Variable) -> Any:
        self._shape_of(input)
        inputs = {"X": input, "Scale": self.weight, "Bias": self.bias}
        attrs = {"epsilon": self._epsilon, "groups": self._groups, "data_layout": self._data_layout}
        return self._finish(self._op("group_norm", inputs, "Y", "Mean Variance", **attrs))


class SpectralNorm(StandardLayer):
    """Divides a weight by its largest singular value, found by `power_iters` iterations.

    The weight is taken as a matrix whose rows run along `dim`.
    """

    @api
    def __init__(
        self,
        weight_shape: Sequence[int],
        dim: int = 0,
        power_iters: int = 1,
        eps: float = 1e-12,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(dtype)
        op_name = "SpectralNorm"
        shape = [self._count("a size", x) for x in listed(op_name, "weight_shape", weight_shape)]
        self._dim, self._eps = (
            as_axis(op_name, dim, len(shape)),
            real_number(op_name, "eps", eps, 0),
        )
        self._power_iters = whole_number(op_name, "power_iters", power_iters)
        self.weight_u, self.weight_v = (
            self._weight(None, [size], initializer.Normal(0.0, 1.0))
            for size in (shape[dim], math.prod(shape) // shape[dim])
        )
        self.weight_u.stop_gradient = self.weight_v.stop_gradient = True

    @api
    def forward(self, weight: Any) -> Any:
        self._shape_of(weight, "the weight")
        inputs = {"Weight": weight, "U": self.weight_u, "V": self.weight_v}
        attrs = {"dim": self._dim, "power_iters": self._power_iters, "eps": self._eps}
        return self._op("spectral_norm", inputs, **attrs)
