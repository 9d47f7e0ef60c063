"""One GRU or LSTM step, made of plain layers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from lodflow.fluid._arguments import require_variable, warn_of_fixed_activations, width_of
from lodflow.fluid.dygraph.layers import Layer
from lodflow.fluid.layers import nn, ops, tensor
from lodflow.fluid.param_attr import ParamAttr, ParamAttrLike
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentTypeError, ShapeError, api
from lodflow_fluid.graph.variable import Variable

Activation = Callable[[Variable], Variable]


def with_suffix(attr: Any, suffix: str) -> Any:
    """One ParamAttr serves several parameters, which cannot share its name."""
    attr = copy.copy(ParamAttr._to_attr(attr))
    if getattr(attr, "name", None) is not None:
        attr.name += suffix
    return attr


class _Unit(Layer):
    """Its parameters are made at the first call, when the input's width is known."""

    def __init__(
        self,
        name_scope: str,
        hidden_size: int,
        param_attr: ParamAttrLike,
        bias_attr: ParamAttrLike,
        gate_activation: Activation | None,
        activation: Activation | None,
        dtype: str,
    ) -> None:
        op_name = type(self).__name__
        super().__init__(f"{name_scope}/{op_name}", dtype)
        for given in (gate_activation, activation):
            if not (given is None or callable(given)):
                raise ArgumentTypeError(
                    f"{op_name}: an activation is {given!r:.40}.",
                    fix="give a function, such as layers.relu, not its name.",
                )
        self._hidden_size = whole_number(op_name, "hidden_size", hidden_size, 1)
        self._param_attr, self._bias_attr = param_attr, bias_attr
        self._gate_activation = gate_activation or ops.sigmoid
        self._activation = activation or ops.tanh

    def _new_weight(self, input: Variable, gates: int, suffix: str = "") -> Any:
        rows = width_of(type(self).__name__, input) + self._hidden_size
        shape, attr = [rows, gates * self._hidden_size], with_suffix(self._param_attr, suffix)
        return self.create_parameter(attr=attr, shape=shape, dtype=self._dtype)

    def _new_bias(self, gates: int, suffix: str = "") -> Any:
        shape, attr = [gates * self._hidden_size], with_suffix(self._bias_attr, suffix)
        return self.create_parameter(attr=attr, shape=shape, dtype=self._dtype, is_bias=True)

    def _projected(self, input: Variable, hidden: Variable, weight: Any, bias: Any) -> Variable:
        width = require_variable(type(self).__name__, "the state", hidden).shape[-1]
        if width not in (-1, self._hidden_size):
            raise ShapeError(
                f"{type(self).__name__}: the state has the shape {list(hidden.shape)}, but "
                f"hidden_size is {self._hidden_size}.",
                fix="give states of [batch, hidden_size].",
            )
        product = nn.matmul(tensor.concat([input, hidden], 1), weight)
        return product if bias is None else nn.elementwise_add(product, bias)


class BasicGRUUnit(_Unit):
    """One GRU step: `unit(input [batch, width], hidden [batch, hidden_size])` gives the next state.

    One weight over [x, h] gives the reset and update gates r and u, and another over [x, r * h]
    the candidate c. The next state is u * h + (1 - u) * c.
    """

    @api
    def __init__(
        self,
        name_scope: str,
        hidden_size: int,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__(
            name_scope, hidden_size, param_attr, bias_attr, gate_activation, activation, dtype
        )

    def _build_once(self, input: Variable, pre_hidden: Variable) -> None:
        self._gate_weight = self._new_weight(input, 2, "_gate")
        self._candidate_weight = self._new_weight(input, 1, "_candidate")
        self._gate_bias = self._new_bias(2, "_gate")
        self._candidate_bias = self._new_bias(1, "_candidate")

    def forward(self, input: Variable, pre_hidden: Variable) -> Variable:
        gates = self._projected(input, pre_hidden, self._gate_weight, self._gate_bias)
        reset, update = nn.split(self._gate_activation(gates), 2, 1)
        candidate = self._activation(
            self._projected(input, reset * pre_hidden, self._candidate_weight, self._candidate_bias)
        )
        return update * pre_hidden + (1 - update) * candidate


class BasicLSTMUnit(_Unit):
    """One LSTM step: `unit(input, hidden, cell)` gives the next (hidden, cell).

    One weight over [x, h] gives the input gate, candidate, forget gate and output gate. As in
    Fluid, the activations are always sigmoid and tanh; asking for others gives a warning.
    """

    @api
    def __init__(
        self,
        name_scope: str,
        hidden_size: int,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        forget_bias: float = 1.0,
        dtype: str = "float32",
    ) -> None:
        super().__init__(
            name_scope, hidden_size, param_attr, bias_attr, gate_activation, activation, dtype
        )
        if (self._gate_activation, self._activation) != (ops.sigmoid, ops.tanh):
            warn_of_fixed_activations("BasicLSTMUnit", "dynamic_lstm applies others.")
        self._forget_bias = tensor.fill_constant([1], dtype, forget_bias)

    def _build_once(self, input: Variable, pre_hidden: Variable, pre_cell: Variable) -> None:
        self._weight, self._bias = self._new_weight(input, 4), self._new_bias(4)

    def forward(
        self, input: Variable, pre_hidden: Variable, pre_cell: Variable
    ) -> tuple[Variable, Variable]:
        gate, squash = ops.sigmoid, ops.tanh
        gates = self._projected(input, pre_hidden, self._weight, self._bias)
        enter, candidate, forget, output = nn.split(gates, 4, -1)
        forget = gate(nn.elementwise_add(forget, self._forget_bias))
        cell = nn.elementwise_add(
            nn.elementwise_mul(pre_cell, forget),
            nn.elementwise_mul(gate(enter), squash(candidate)),
        )
        return squash(cell) * gate(output), cell
