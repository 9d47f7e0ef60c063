"""Layers without a recurrence or attention."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lodflow.nn.module import Module, Parameter, uniform_parameter
from lodflow_core import dtypes, ops, random_state
from lodflow_core.control.carried import require_callable
from lodflow_core.errors import ArgumentError, api
from lodflow_core.ops.creation import dropout_rate
from lodflow_core.ops.inputs import one_of, whole_number
from lodflow_core.ops.products import checked_linear
from lodflow_core.ops.sequences import PADDINGS
from lodflow_core.tensor import Tensor


def positive_sizes(what: str, **sizes: Any) -> list[int]:
    return [whole_number(what, name, size, 1) for name, size in sizes.items()]


class Linear(Module):
    """[..., inputs] to [..., outputs]. `weight` is [inputs, outputs] and `bias` [outputs]."""

    @api
    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = True, dtype: Any = "float32"
    ) -> None:
        inputs, outputs = positive_sizes("Linear", inputs=inputs, outputs=outputs)
        self.weight = uniform_parameter((inputs, outputs), inputs**-0.5, dtype)
        self.bias = uniform_parameter((outputs,), inputs**-0.5, dtype) if bias else None

    def forward(self, x: Any) -> Tensor:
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
        dtype: Any = "float32",
    ) -> None:
        shape = positive_sizes("Embedding", vocabulary=vocabulary, width=width)
        if not isinstance(std, int | float) or not std >= 0:
            raise ArgumentError(f"Embedding: std is {std!r}.", fix="give a number of 0 or more.")
        if padding_id is not None:
            padding_id = whole_number("Embedding", "padding_id", padding_id, None)
        values = random_state.host_generator().normal(0, std, shape)
        self.weight = Parameter(values.astype(dtypes.as_dtype(dtype)))
        self.padding_id = padding_id

    def forward(self, ids: Any) -> Tensor:
        return ops.embedding(ids, self.weight, padding_id=self.padding_id)

    def _settings(self) -> str:
        return "{}, {}".format(*self.weight.shape)


class Conv1d(Module):
    """Convolution along each sequence: [rows, inputs] to [rows, outputs].

    `weight` is [size, inputs, outputs]. See `ops.sequence_conv` for `padding` and `dilation`.
    """

    @api
    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        padding: str | int = "same",
        dilation: int = 1,
        bias: bool = True,
        dtype: Any = "float32",
    ) -> None:
        size, inputs, outputs, self.dilation = positive_sizes(
            "Conv1d", size=size, inputs=inputs, outputs=outputs, dilation=dilation
        )
        self.padding = (
            padding if type(padding) is int else one_of("Conv1d", "padding", padding, PADDINGS)
        )
        bound = (size * inputs) ** -0.5
        self.weight = uniform_parameter((size, inputs, outputs), bound, dtype)
        self.bias = uniform_parameter((outputs,), bound, dtype) if bias else None

    def forward(self, x: Any) -> Tensor:
        return ops.sequence_conv(
            x, self.weight, self.bias, padding=self.padding, dilation=self.dilation
        )

    def _settings(self) -> str:
        return "{1}, {2}, {0}".format(*self.weight.shape)


class LayerNorm(Module):
    """Normalise each vector of [..., width], then scale by `weight` and shift by `bias`."""

    @api
    def __init__(self, width: int, *, epsilon: float = 1e-5, dtype: Any = "float32") -> None:
        (width,) = positive_sizes("LayerNorm", width=width)
        self.weight = Parameter(np.ones(width), dtype)
        self.bias = Parameter(np.zeros(width), dtype)
        self.epsilon = epsilon

    def forward(self, x: Any) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, epsilon=self.epsilon)

    def _settings(self) -> str:
        return str(self.weight.shape[0])


class Dropout(Module):
    """While training, zero each element with probability `rate` and scale the rest up."""

    @api
    def __init__(self, rate: float = 0.5) -> None:
        self.rate = dropout_rate("Dropout", rate)

    def forward(self, x: Any) -> Tensor:
        return ops.dropout(x, self.rate, training=self.training)

    def _settings(self) -> str:
        return str(self.rate)


class Sequential(Module):
    """Modules or functions, each applied to the result of the one before."""

    @api
    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        require_callable("Sequential", **{f"layer {at}": layer for at, layer in enumerate(layers)})
        self.layers = layers

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, index: int) -> Any:
        return self.layers[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)
