"""Layers over images [batch, channels, height, width]."""

from __future__ import annotations

from typing import Any

from lodflow.fluid import initializer
from lodflow.fluid._nests import convert_to_list
from lodflow.fluid.dygraph.nn._base import StandardLayer
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import flag, one_of, whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike


def _pair(layer: StandardLayer, name: str, value: Any, least: int = 1) -> list[int]:
    op_name = type(layer).__name__
    return [whole_number(op_name, name, each, least) for each in convert_to_list(value, 2, name)]


class _Convolution(StandardLayer):
    def _configure(
        self,
        channels: int,
        filters: int,
        groups: int | None,
        stride: Any,
        padding: Any,
        dilation: Any,
    ) -> None:
        self._num_channels = self._count("num_channels", channels)
        self._num_filters = self._count("num_filters", filters)
        self._groups = 1 if groups is None else self._count("groups", groups)
        if channels % self._groups or filters % self._groups:
            raise ArgumentError(
                f"{type(self).__name__}: {channels} channels and {filters} filters do not both "
                f"divide into {groups} groups.",
                fix="make groups a divisor of both.",
            )
        self._stride, self._dilation = (
            _pair(self, "stride", stride),
            _pair(self, "dilation", dilation),
        )
        self._padding = _pair(self, "padding", padding, 0)

    def _convolve(self, op_type: str, x: Any, **attrs: Any) -> Any:
        shape = self._shape_of(x)
        if len(shape) != 4 or shape[1] not in (self._num_channels, -1):
            raise self._misfit(x, f"[batch, {self._num_channels}, height, width]")
        attrs.update(strides=self._stride, paddings=self._padding, dilations=self._dilation)
        inputs = {"Input": x, "Filter": self.weight}
        return self._finish(
            self._op(op_type, inputs, "Output", groups=self._groups, **attrs), self.bias
        )


class Conv2D(_Convolution):
    """A convolution with `weight` [num_filters, num_channels / groups, height, width]."""

    @api
    def __init__(
        self,
        num_channels: int,
        num_filters: int,
        filter_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int | None = None,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        use_cudnn: bool = True,
        act: str | None = None,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(dtype, act)
        self._configure(num_channels, num_filters, groups, stride, padding, dilation)
        self._filter_size = height, width = _pair(self, "filter_size", filter_size)
        spread = initializer.Normal(0.0, (2 / (height * width * num_channels)) ** 0.5)
        shape = [num_filters, num_channels // self._groups, height, width]
        self.weight = self._weight(param_attr, shape, spread)
        self.bias = self._bias(bias_attr, [num_filters])

    @api
    def forward(self, input: Variable) -> Any:
        return self._convolve("conv2d", input)


class Conv2DTranspose(_Convolution):
    """The transpose of a convolution, with `weight` [num_channels, num_filters / groups, h, w].

    `output_size` chooses among the sizes that a stride above 1 allows.
    """

    @api
    def __init__(
        self,
        num_channels: int,
        num_filters: int,
        filter_size: Any,
        output_size: Any = None,
        padding: Any = 0,
        stride: Any = 1,
        dilation: Any = 1,
        groups: int | None = None,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        use_cudnn: bool = True,
        act: str | None = None,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(dtype, act)
        self._configure(num_channels, num_filters, groups, stride, padding, dilation)
        self._filter_size = _pair(self, "filter_size", filter_size)
        self._output_size = [] if output_size is None else _pair(self, "output_size", output_size)
        shape = [num_channels, num_filters // self._groups, *self._filter_size]
        self.weight = self._weight(param_attr, shape)
        self.bias = self._bias(bias_attr, [num_filters])

    @api
    def forward(self, input: Variable) -> Any:
        return self._convolve("conv2d_transpose", input, output_size=self._output_size)


class Pool2D(StandardLayer):
    """The "max" or the "avg" of each window, as `layers.pool2d`."""

    @api
    def __init__(
        self,
        pool_size: Any = -1,
        pool_type: str = "max",
        pool_stride: Any = 1,
        pool_padding: Any = 0,
        global_pooling: bool = False,
        use_cudnn: bool = True,
        ceil_mode: bool = False,
        exclusive: bool = True,
    ) -> None:
        super().__init__()
        is_global = flag("Pool2D", "global_pooling", global_pooling)
        self._attrs = {
            "pooling_type": one_of("Pool2D", "pool_type", pool_type, ("max", "avg")),
            "ksize": _pair(self, "pool_size", pool_size, -1 if is_global else 1),
            "global_pooling": is_global,
            "strides": _pair(self, "pool_stride", pool_stride, 0 if is_global else 1),
            "paddings": _pair(self, "pool_padding", pool_padding, 0),
            "ceil_mode": flag("Pool2D", "ceil_mode", ceil_mode),
            "exclusive": flag("Pool2D", "exclusive", exclusive),
        }

    @api
    def forward(self, input: Variable) -> Any:
        self._shape_of(input)
        return self._op("pool2d", {"X": input}, **self._attrs)
