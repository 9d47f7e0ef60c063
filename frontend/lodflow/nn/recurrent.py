"""GRU and LSTM layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.nn.layers import positive_sizes
from lodflow.nn.module import Module, uniform_parameter
from lodflow.nn.outputs import Outputs
from lodflow_core.base import flag
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_core.host import index_maps
from lodflow_core.primitives import (
    operand,
    require_float,
    require_rank,
    require_shape,
    sequence_input,
)
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_core.tracing import view
from lodflow_ops import functional as ops
from lodflow_ops.dropout import dropout_rate
from lodflow_ops.linear import checked_linear


class _Weights(Module):
    """One direction of one layer."""

    def __init__(self, inputs: int, hidden: int, gates: int, bias: bool, dtype: DTypeLike) -> None:
        width, bound = gates * hidden, hidden**-0.5
        self.input_weight = uniform_parameter((inputs, width), bound, dtype)
        self.state_weight = uniform_parameter((hidden, width), bound, dtype)
        self.input_bias = uniform_parameter((width,), bound, dtype) if bias else None
        # Only a GRU has use for a second bias: its reset gate scales part of it.
        self.state_bias = uniform_parameter((width,), bound, dtype) if bias and gates == 3 else None


class _Recurrent(Module):
    _GATES: int
    _STATE_PARTS: int

    @api
    def __init__(
        self,
        inputs: int,
        hidden: int,
        layers: int = 1,
        *,
        bidirectional: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        layer_name = type(self).__name__
        inputs, self.hidden, layers = positive_sizes(
            layer_name, inputs=inputs, hidden=hidden, layers=layers
        )
        self.dropout = dropout_rate(layer_name, dropout)
        if dropout and layers == 1:
            raise ArgumentError(
                f"{layer_name}: dropout acts between layers, and there is only one.",
                fix="apply nn.Dropout to the output instead.",
            )
        directions = 2 if flag(layer_name, "bidirectional", bidirectional) else 1
        bias = flag(layer_name, "bias", bias)
        widths = [inputs, *[directions * self.hidden] * (layers - 1)]
        self.layers = [
            [_Weights(width, self.hidden, self._GATES, bias, dtype) for _ in range(directions)]
            for width in widths
        ]

    def _run(
        self, weights: _Weights, gates: Tensor, initial: Sequence[Any], reverse: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        raise NotImplementedError

    def _initial_states(self, initial: Any, sequences: Any) -> list[Sequence[Any]]:
        """The parts of the state for each direction of each layer."""
        layer_name, count = type(self).__name__, len(self.layers) * len(self.layers[0])
        if initial is None:
            return [[None] * self._STATE_PARTS] * count
        if self._STATE_PARTS == 2 and not (isinstance(initial, tuple | list) and len(initial) == 2):
            raise ArgumentTypeError(
                f"{layer_name}: the state is not a pair.", fix="pass (hidden, cell)."
            )
        pieces = []
        for part in initial if self._STATE_PARTS == 2 else [initial]:
            if isinstance(part, bool):
                raise ArgumentTypeError(
                    f"{layer_name}: the initial state is {part}.", fix="pass return_state= by name."
                )
            part = operand(layer_name, part, self.layers[0][0].state_weight.dtype)
            fix = "a state is [sequences, layers * directions * hidden]."
            require_shape(
                layer_name, "the initial state", part, (sequences, count * self.hidden), fix
            )
            pieces.append(ops.split(part, count) if count > 1 else [part])
        return list(zip(*pieces, strict=True))

    @api
    def forward(self, x: TensorLike, initial: Any = None, *, return_state: bool = False) -> Any:
        """[rows, inputs] to [rows, directions * hidden]; with `return_state`, the state too."""
        layer_name = type(self).__name__
        return_state = flag(layer_name, "return_state", return_state)
        x, _ = sequence_input(layer_name, require_float(layer_name, x), -1)
        require_rank(layer_name, "the input", x, "rows", "features")
        starts, finals = iter(self._initial_states(initial, x.lod.count())), []
        for depth, layer in enumerate(self.layers):
            if depth and self.dropout:
                x = ops.dropout(x, self.dropout, training=self.training)
            outputs = []
            for direction, weights in enumerate(layer):
                gates = checked_linear(layer_name, x, weights.input_weight, weights.input_bias)
                output, final = self._run(weights, gates, next(starts), direction == 1)
                outputs.append(output)
                finals.append(final)
            x = ops.concat(outputs, axis=1)
        if not return_state:
            return Outputs.only(x)
        state = tuple(ops.concat(parts, axis=1) for parts in zip(*finals, strict=True))
        return x, state if self._STATE_PARTS == 2 else state[0]

    @api
    def step(self, x: TensorLike, state: Any = None) -> tuple[Tensor, Any]:
        """Advance by one item, as a decoder does: `x` is [sequences, inputs].

        Returns the output [sequences, hidden] and the new state.
        """
        layer_name = f"{type(self).__name__}.step"
        if len(self.layers[0]) == 2:
            raise ArgumentError(
                f"{layer_name}: a bidirectional layer needs whole sequences.",
                fix="call the layer itself.",
            )
        x = require_float(layer_name, x)
        require_rank(layer_name, "the input", x, "sequences", "features")
        rows = view(x, x.shape, index_maps.one_row_each(x.shape[0]))
        output, state = self(rows, state, return_state=True)
        return view(output, output.shape, x.lod), state

    def _settings(self) -> str:
        inputs = self.layers[0][0].input_weight.shape[0]
        both = ", bidirectional=True" * (len(self.layers[0]) - 1)
        return f"{inputs}, {self.hidden}, {len(self.layers)}{both}"


class GRU(_Recurrent):
    """A GRU along each innermost sequence: [rows, inputs] to [rows, directions * hidden].

    Call it as `gru(x, initial=None, return_state=False)`; with `return_state` it returns
    `(outputs, final)`. A state is [sequences, layers * directions * hidden], layer by layer and
    forward before backward. `dropout` acts between layers. See `ops.gru` for the equations.
    """

    _GATES, _STATE_PARTS = 3, 1

    def _run(
        self, weights: _Weights, gates: Tensor, initial: Sequence[Any], reverse: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        output, final = ops.gru(
            gates, weights.state_weight, weights.state_bias, initial[0], reverse=reverse
        )
        return output, [final]


class LSTM(_Recurrent):
    """An LSTM, called like `GRU`. Its state is a pair `(hidden, cell)`."""

    _GATES, _STATE_PARTS = 4, 2

    def _run(
        self, weights: _Weights, gates: Tensor, initial: Sequence[Any], reverse: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        return ops.lstm(gates, weights.state_weight, initial, reverse=reverse)
