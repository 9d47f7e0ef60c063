"""Replacing a model's weights by 8-bit integers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from lodflow.nn.layers import Embedding, Linear
from lodflow.nn.module import Module, uncompiled
from lodflow.nn.recurrent import _Weights
from lodflow_core.base import context
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_core.tensor import Variable
from lodflow_ops.quantized import Quantized, rounded

_Model = TypeVar("_Model")


class QuantizedWeight(Quantized, Module):
    """What `lodflow.quantize` puts in a weight's place: the variables `values` and `scale`."""

    def __init__(self, matrix: np.ndarray, is_table: bool) -> None:
        values, scale = rounded(matrix.T if is_table else matrix)
        super().__init__(Variable(values), Variable(scale, matrix.dtype), matrix.shape, is_table)
        # It holds no data. `values` is padded, so a checkpoint of another size could pass for it.
        self.sizes = Variable(np.empty((0, *matrix.shape), np.uint8))

    @api
    def assign(self, value: Any) -> NoReturn:
        """Raises, since the weight is fixed."""
        raise ArgumentTypeError(
            "This weight is quantised, so it cannot be assigned.",
            fix="set or load the weights first, and then call lodflow.quantize.",
        )

    def _settings(self) -> str:
        return "{}, {}".format(*self.shape)


def _matrices(layer: Module) -> Iterator[str]:
    """The names of the layer's weights that can be quantised and are not yet."""
    names = ["weight"] if isinstance(layer, Linear | Embedding) else []
    names += ["input_weight", "state_weight"] if isinstance(layer, _Weights) else []
    return (name for name in names if isinstance(vars(layer).get(name), Variable))


@api
def quantize(module: _Model) -> _Model:
    """Hold the weights of every `Linear`, `Embedding`, `GRU` and `LSTM` in `module` in 8 bits.

    It works in place, returns `module`, and needs no calibration. Products then run on integers,
    with a scale for each input row and each output column, so a row's result does not depend on
    its batch. The quantised weights are fixed; gradients pass through to the layers' inputs.

    >>> import lodflow as lf
    >>> list(lf.quantize(lf.nn.Linear(64, 32)).state_dict())
    ['weight.values', 'weight.scale', 'weight.sizes', 'bias']
    """
    model = uncompiled(module)
    if not isinstance(model, Module):
        raise ArgumentTypeError(
            f"quantize: this is a {type(model).__name__}, not a module.",
            fix="pass the nn.Module that holds the layers.",
        )
    if context.builder is not None:
        raise ArgumentError(
            "quantize: it was called in a function that is being traced.",
            fix="quantise the model once, outside the compiled function.",
        )
    # Layers that share a weight go on sharing it. Each is released before the next is rounded.
    holders: dict[tuple[int, bool], list[tuple[Module, str]]] = {}
    for layer in model.modules():
        for name in _matrices(layer):
            key = id(getattr(layer, name)), isinstance(layer, Embedding)
            holders.setdefault(key, []).append((layer, name))
    for (_, is_table), places in holders.items():
        weight = QuantizedWeight(getattr(*places[0])._host(), is_table)  # without a copy
        for layer, name in places:
            vars(layer)[name] = weight  # `setattr` would refuse to replace a parameter
    return module
