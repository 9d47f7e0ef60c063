"""Layers without a recurrence or attention."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from lodflow.nn.module import Module, Parameter, parameter_dtype, uniform_parameter
from lodflow.nn.outputs import Outputs
from lodflow_core.base import flag, real_number, whole_number
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import ArgumentError, ArgumentTypeError, IndexRangeError, api, plural
from lodflow_core.primitives import random_state, require_rank
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_ops import functional as ops
from lodflow_ops.dropout import dropout_rate
from lodflow_ops.linear import checked_linear
from lodflow_ops.quantized import Quantized
from lodflow_ops.sequence_conv import Padding, padding_sizes


def positive_sizes(layer_name: str, **sizes: object) -> list[int]:
    """Check that each keyword argument is an int of 1 or more, and return them in order."""
    return [whole_number(layer_name, name, size, 1) for name, size in sizes.items()]


class Linear(Module):
    """[..., inputs] to [..., outputs]. `weight` is [inputs, outputs] and `bias` [outputs]."""

    @api
    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = True, dtype: DTypeLike = "float32"
    ) -> None:
        inputs, outputs = positive_sizes("Linear", inputs=inputs, outputs=outputs)
        bias = flag("Linear", "bias", bias)
        self.weight = uniform_parameter((inputs, outputs), inputs**-0.5, dtype)
        self.bias = uniform_parameter((outputs,), inputs**-0.5, dtype) if bias else None

    @classmethod
    @api
    def from_weights(cls, weight: TensorLike, bias: TensorLike | None = None) -> Self:
        """A layer that starts from copies of `weight` [inputs, outputs] and `bias` [outputs]."""
        layer = cls.__new__(cls)
        held: Any = weight if isinstance(weight, Quantized) else Parameter(weight)
        layer.weight = held
        layer.bias = None if bias is None else Parameter(bias)
        if isinstance(layer.weight, Parameter):
            require_rank("Linear", "the weight", layer.weight, "inputs", "outputs")
        return layer

    @api
    def forward(self, x: TensorLike) -> Tensor:
        """`x @ weight + bias`: [..., inputs] to [..., outputs]."""
        return checked_linear("Linear", x, self.weight, self.bias)

    def _settings(self) -> str:
        return "{}, {}".format(*self.weight.shape)


class Embedding(Module):
    """Integer ids [...] to vectors [..., width]. `weight` is [vocabulary, width].

    It starts normally distributed with the deviation `std`. `padding_id` gives zeros and is not
    trained. The gradient holds only the rows that were looked up.
    """

    @api
    def __init__(
        self,
        vocabulary: int,
        width: int,
        *,
        padding_id: int | None = None,
        std: float = 1.0,
        dtype: DTypeLike = "float32",
    ) -> None:
        shape = positive_sizes("Embedding", vocabulary=vocabulary, width=width)
        std, dtype = real_number("Embedding", "std", std, 0), parameter_dtype(dtype)
        if padding_id is not None:
            padding_id = whole_number("Embedding", "padding_id", padding_id, None)
        values = random_state.host_generator().normal(0, std, shape)
        if padding_id is not None and 0 <= padding_id < len(values):
            values[padding_id] = 0
        self.weight = Parameter(values, dtype)
        self.padding_id = padding_id

    @classmethod
    @api
    def from_weights(cls, weight: TensorLike) -> Self:
        """A layer that starts from a copy of `weight` [vocabulary, width]."""
        layer = cls.__new__(cls)
        layer.weight, layer.padding_id = Parameter(weight), None
        require_rank("Embedding", "the weight", layer.weight, "vocabulary", "width")
        return layer

    @api
    def forward(self, ids: TensorLike) -> Tensor:
        """Look up `ids` [...]: [..., width], with their LoD."""
        return ops.embedding(ids, self.weight, padding_id=self.padding_id)

    @api
    def attend(self, x: TensorLike) -> Tensor:
        """Score `x` [..., width] against every id: [..., vocabulary]. For tied output layers."""
        return checked_linear("Embedding.attend", x, self.weight, None, is_table=True)

    def _settings(self) -> str:
        return "{}, {}".format(*self.weight.shape)


class Conv1d(Module):
    """Convolution along each sequence: [rows, inputs] to [windows, outputs].

    `weight` is [size, inputs / groups, outputs]. `padding` is "same", "causal" or "valid", as for
    `ops.sequence_conv`, the zeros on each side, as in PyTorch, or those (before, after).
    """

    stride = groups = 1  # a pickle may have neither

    @api
    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        padding: Padding = "same",
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        size, inputs, outputs = positive_sizes("Conv1d", size=size, inputs=inputs, outputs=outputs)
        self.stride, self.dilation, self.groups = positive_sizes(
            "Conv1d", stride=stride, dilation=dilation, groups=groups
        )
        if inputs % self.groups or outputs % self.groups:
            raise ArgumentError(
                f"Conv1d: {inputs} inputs and {outputs} outputs cannot form {groups} groups.",
                fix="make both a multiple of the groups.",
            )
        sizes = padding_sizes("Conv1d", padding, (size - 1) * self.dilation)
        self.padding = padding if isinstance(padding, str) else sizes
        bias, share = flag("Conv1d", "bias", bias), inputs // self.groups
        bound = (size * share) ** -0.5
        self.weight = uniform_parameter((size, share, outputs), bound, dtype)
        self.bias = uniform_parameter((outputs,), bound, dtype) if bias else None

    @api
    def forward(self, x: TensorLike) -> Tensor:
        """[rows, inputs] to [windows, outputs]. A stride, or the padding, changes the lengths."""
        return ops.sequence_conv(
            x,
            self.weight,
            self.bias,
            padding=self.padding,
            stride=self.stride,
            dilation=self.dilation,
            groups=self.groups,
        )

    def _settings(self) -> str:
        size, share, outputs = self.weight.shape
        return f"{share * self.groups}, {outputs}, {size}"


class LayerNorm(Module):
    """Normalise each vector of [..., width], then scale by `weight` and shift by `bias`."""

    @api
    def __init__(
        self, width: int, *, epsilon: float = 1e-5, bias: bool = True, dtype: DTypeLike = "float32"
    ) -> None:
        (width,) = positive_sizes("LayerNorm", width=width)
        self.epsilon = real_number("LayerNorm", "epsilon", epsilon, 0)
        dtype = parameter_dtype(dtype)
        self.weight = Parameter(np.ones(width), dtype)
        self.bias = Parameter(np.zeros(width), dtype) if flag("LayerNorm", "bias", bias) else None

    @api
    def forward(self, x: TensorLike) -> Tensor:
        """[..., width] to [..., width]."""
        return ops.layer_norm(x, self.weight, self.bias, epsilon=self.epsilon)

    def _settings(self) -> str:
        return str(self.weight.shape[0])


class RMSNorm(Module):
    """Divide each vector of [..., width] by its root mean square, then scale by `weight`."""

    @api
    def __init__(self, width: int, *, epsilon: float = 1e-6, dtype: DTypeLike = "float32") -> None:
        self.weight = Parameter(
            np.ones(positive_sizes("RMSNorm", width=width)), parameter_dtype(dtype)
        )
        self.epsilon = real_number("RMSNorm", "epsilon", epsilon, 0)

    @api
    def forward(self, x: TensorLike) -> Tensor:
        """[..., width] to [..., width]."""
        return ops.rms_norm(x, self.weight, epsilon=self.epsilon)

    def _settings(self) -> str:
        return str(self.weight.shape[0])


class Dropout(Module):
    """While training, zero each element with probability `rate` and scale the rest up."""

    @api
    def __init__(self, rate: float = 0.5) -> None:
        self.rate = dropout_rate("Dropout", rate)

    @api
    def forward(self, x: TensorLike) -> Tensor:
        """`x` with dropout, or unchanged after `eval()`. The shape and LoD stay."""
        return ops.dropout(x, self.rate, training=self.training)

    def _settings(self) -> str:
        return str(self.rate)


class Sequential(Module):
    """Modules or functions, each applied to the result of the one before."""

    @api
    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for at, layer in enumerate(layers):
            if isinstance(layer, type) or not callable(layer):
                raise ArgumentTypeError(
                    f"Sequential: layer {at} is {layer!r:.60}, not a module or a function.",
                    fix="pass layers one by one, each already built: Sequential(*layers).",
                )
        self.layers = list(layers)

    @api
    def forward(self, x: Any) -> Any:
        """Apply the layers to `x` in order."""
        has_outputs = False
        for layer in self.layers:
            x = layer(x)
            has_outputs |= isinstance(x, Outputs)
        return Outputs.only(x) if has_outputs and type(x) is Tensor and x.lod is not None else x

    def _position(self, index: Any) -> int:
        if not -len(self) <= whole_number("Sequential", "the index", index, None) < len(self):
            raise IndexRangeError(
                f"Sequential: there is no layer {index} among {plural(len(self), 'layer')}.",
                fix="count from 0, or from -1 for the last.",
            )
        return index

    @api
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(*self.layers[index])
        return self.layers[self._position(index)]

    @api
    def __setitem__(self, index: int, layer: Callable[[Any], Any]) -> None:
        self.layers[self._position(index)] = Sequential(layer)[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)
