"""Layers for images [N, C, H, W], and batch normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow.nn.layers import positive_sizes
from lodflow.nn.module import Module, Parameter, parameter_dtype, uniform_parameter
from lodflow_core import dispatch
from lodflow_core.base import flag, override, real_number, whole_number
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import ArgumentError, api
from lodflow_core.host import product, size_max
from lodflow_core.tensor import Tensor, TensorLike, Variable
from lodflow_ops import functional as ops
from lodflow_ops.windows import as_padding, as_pair


class _Convolution(Module):
    _IS_TRANSPOSED = False

    @api
    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: Any = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        layer_name = type(self).__name__
        inputs, outputs, self.groups = positive_sizes(
            layer_name, inputs=inputs, outputs=outputs, groups=groups
        )
        if inputs % groups or outputs % groups:
            raise ArgumentError(
                f"{layer_name}: {inputs} inputs and {outputs} outputs do not form "
                f"{groups} equal groups.",
                fix="make both a multiple of groups.",
            )
        self.stride, self.padding = (
            as_pair(layer_name, "stride", stride),
            as_padding(layer_name, padding),
        )
        self.dilation = as_pair(layer_name, "dilation", dilation)
        whole, grouped = (inputs, outputs) if self._IS_TRANSPOSED else (outputs, inputs)
        shape = (whole, grouped // groups, *as_pair(layer_name, "size", size))
        bias, bound = flag(layer_name, "bias", bias), math.prod(shape[1:]) ** -0.5
        self.weight = uniform_parameter(shape, bound, dtype)
        self.bias = uniform_parameter((outputs,), bound, dtype) if bias else None

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    def _settings(self) -> str:
        whole, grouped = self.weight.shape[0], self.weight.shape[1] * self.groups
        inputs, outputs = (whole, grouped) if self._IS_TRANSPOSED else (grouped, whole)
        return f"{inputs}, {outputs}, {self.weight.shape[2:]}"


class Conv2d(_Convolution):
    """Images [N, inputs, H, W] to [N, outputs, H', W'], with the options of `ops.conv2d`.

    `size` is an int or (height, width), and `weight` is [outputs, inputs / groups, height, width].
    """

    @api
    def forward(self, x: TensorLike) -> Tensor:
        """[N, inputs, H, W] to [N, outputs, H', W']."""
        return ops.conv2d(x, self.weight, self.bias, **self._options())


class ConvTranspose2d(_Convolution):
    """Images [N, inputs, H, W] to larger ones, with the options of `ops.conv2d_transpose`.

    `weight` is [inputs, outputs / groups, height, width]. `output_padding` belongs to the call,
    since it depends on the size of the image that is to be matched.
    """

    _IS_TRANSPOSED = True

    @api
    def forward(self, x: TensorLike, *, output_padding: int | Sequence[int] = 0) -> Tensor:
        """[N, inputs, H, W] to [N, outputs, H', W'], with `output_padding` added to H' and W'."""
        return ops.conv2d_transpose(
            x, self.weight, self.bias, output_padding=output_padding, **self._options()
        )


class BatchNorm(Module):
    """Normalise each channel of [rows, channels] or [N, channels, ...], then scale and shift it.

    While training it uses the batch's statistics, and moves `running_mean` and `running_variance`
    (unbiased) towards them by `momentum`, unless a channel has fewer than two values. After
    `eval()` it uses the running ones.
    """

    @api
    def __init__(
        self,
        channels: int,
        *,
        momentum: float = 0.1,
        epsilon: float = 1e-5,
        axis: int = 1,
        dtype: DTypeLike = "float32",
    ) -> None:
        (channels,), dtype = positive_sizes("BatchNorm", channels=channels), parameter_dtype(dtype)
        self.momentum = real_number("BatchNorm", "momentum", momentum, 0, 1)
        self.epsilon = real_number("BatchNorm", "epsilon", epsilon, 0)
        self.axis = whole_number("BatchNorm", "axis", axis, None)
        self.weight = Parameter(np.ones(channels), dtype)
        self.bias = Parameter(np.zeros(channels), dtype)
        self.running_mean = Variable(np.zeros(channels), dtype)
        self.running_variance = Variable(np.ones(channels), dtype)

    @api
    def forward(self, x: TensorLike) -> Tensor:
        """Normalise `x`, whose `axis` holds the channels. The result has its shape and LoD."""
        running = self.running_mean, self.running_variance
        y, (mean, variance) = ops.batch_norm(
            *(x, self.weight, self.bias),
            statistics=None if self.training else running,
            axis=self.axis,
            epsilon=self.epsilon,
        )
        if self.training:
            count = product(size for at, size in enumerate(y.shape) if at != self.axis % y.ndim)
            share = self.momentum * (count > 1)
            with override(grad_enabled=False):
                seen = mean, variance * (count / size_max(count - 1, 1))
                pairs = zip(running, seen, strict=True)
                dispatch.assign_all((old, old + (new - old) * share) for old, new in pairs)
        return y

    def _settings(self) -> str:
        return str(self.weight.shape[0])
