"""GRU and LSTM units made of plain layers, and stacks of them over a padded batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from lodflow.fluid import layers
from lodflow.fluid.dygraph.layers import Layer
from lodflow.fluid.framework import Variable
from lodflow.fluid.layers._sequence_arguments import (
    require_variable,
    warn_of_fixed_activations,
    width_of,
)
from lodflow.fluid.layers.cells import chosen, step_masks, swap_batch_and_time
from lodflow.fluid.param_attr import ParamAttr
from lodflow_core.base import real_number, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, ShapeError, api

__all__ = ["BasicGRUUnit", "BasicLSTMUnit", "basic_gru", "basic_lstm"]

Activation = Callable[[Variable], Variable]


def _with_suffix(attr: Any, suffix: str) -> Any:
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
        param_attr: Any,
        bias_attr: Any,
        gate_activation: Activation | None,
        activation: Activation | None,
        dtype: str,
    ) -> None:
        what = type(self).__name__
        super().__init__(f"{name_scope}/{what}", dtype)
        for given in (gate_activation, activation):
            if not (given is None or callable(given)):
                raise ArgumentTypeError(
                    f"{what}: an activation is {given!r:.40}.",
                    fix="give a function, such as layers.relu, not its name.",
                )
        self._hidden_size = whole_number(what, "hidden_size", hidden_size, 1)
        self._param_attr, self._bias_attr = param_attr, bias_attr
        self._gate_activation = gate_activation or layers.sigmoid
        self._activation = activation or layers.tanh

    def _new_weight(self, input: Variable, gates: int, suffix: str = "") -> Any:
        rows = width_of(type(self).__name__, input) + self._hidden_size
        shape, attr = [rows, gates * self._hidden_size], _with_suffix(self._param_attr, suffix)
        return self.create_parameter(attr=attr, shape=shape, dtype=self._dtype)

    def _new_bias(self, gates: int, suffix: str = "") -> Any:
        shape, attr = [gates * self._hidden_size], _with_suffix(self._bias_attr, suffix)
        return self.create_parameter(attr=attr, shape=shape, dtype=self._dtype, is_bias=True)

    def _projected(self, input: Variable, hidden: Variable, weight: Any, bias: Any) -> Variable:
        width = require_variable(type(self).__name__, "the state", hidden).shape[-1]
        if width not in (-1, self._hidden_size):
            raise ShapeError(
                f"{type(self).__name__}: the state has the shape {list(hidden.shape)}, but "
                f"hidden_size is {self._hidden_size}.",
                fix="give states of [batch, hidden_size].",
            )
        product = layers.matmul(layers.concat([input, hidden], 1), weight)
        return product if bias is None else layers.elementwise_add(product, bias)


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
        param_attr: Any = None,
        bias_attr: Any = None,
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
        reset, update = layers.split(self._gate_activation(gates), 2, 1)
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
        param_attr: Any = None,
        bias_attr: Any = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        forget_bias: float = 1.0,
        dtype: str = "float32",
    ) -> None:
        super().__init__(
            name_scope, hidden_size, param_attr, bias_attr, gate_activation, activation, dtype
        )
        if (self._gate_activation, self._activation) != (layers.sigmoid, layers.tanh):
            warn_of_fixed_activations("BasicLSTMUnit", "dynamic_lstm applies others.")
        self._forget_bias = layers.fill_constant([1], dtype, forget_bias)

    def _build_once(self, input: Variable, pre_hidden: Variable, pre_cell: Variable) -> None:
        self._weight, self._bias = self._new_weight(input, 4), self._new_bias(4)

    def forward(
        self, input: Variable, pre_hidden: Variable, pre_cell: Variable
    ) -> tuple[Variable, Variable]:
        gate, squash = layers.sigmoid, layers.tanh
        gates = self._projected(input, pre_hidden, self._weight, self._bias)
        enter, candidate, forget, output = layers.split(gates, 4, -1)
        forget = gate(layers.elementwise_add(forget, self._forget_bias))
        cell = layers.elementwise_add(
            layers.elementwise_mul(pre_cell, forget),
            layers.elementwise_mul(gate(enter), squash(candidate)),
        )
        return squash(cell) * gate(output), cell


def _one_direction(
    units: Sequence[_Unit],
    x: Variable,
    masks: Variable | None,
    starts: Sequence[Variable | None],
    direction: int,
    dropout: Activation,
) -> tuple[Variable, list[Variable]]:
    """The top layer's outputs [steps, batch, hidden], and each state as [layers, batch, hidden]."""
    size, loop = units[0]._hidden_size, layers.StaticRNN()
    given = [
        [None if start is None else start[layer, direction] for start in starts]
        for layer in range(len(units))
    ]
    with loop.step():
        item, mask = loop.step_input(x), None if masks is None else loop.step_input(masks)
        for unit, own in zip(units, given, strict=True):
            states = [
                loop.memory(batch_ref=x, shape=[-1, size], ref_batch_dim_idx=1)
                if start is None
                else loop.memory(init=start)
                for start in own
            ]
            following = layers.utils.flatten(unit(item, *states))
            if mask is not None:
                following = [chosen(mask, *pair) for pair in zip(following, states, strict=True)]
            for old, new in zip(states, following, strict=True):
                loop.update_memory(old, new)
                loop.step_output(new)
            item = dropout(following[0])
        loop.step_output(item)
    *histories, outputs = loop()
    last = [each[-1] for each in histories]
    return outputs, [
        layers.reshape(layers.concat(last[kind :: len(starts)], 0), [len(units), -1, size])
        for kind in range(len(starts))
    ]


def _stack(
    what: str,
    make_unit: Callable[[str, Any, Any], _Unit],
    x: Variable,
    starts: Sequence[Variable | None],
    *,
    num_layers: int,
    sequence_length: Variable | None,
    dropout_prob: float | None,
    dropout_implementation: str,
    bidirectional: bool,
    batch_first: bool,
    param_attr: Any,
    bias_attr: Any,
    name: str,
) -> tuple[Variable, ...]:
    if len(require_variable(what, "the input", x).shape) != 3:
        raise ArgumentError(
            f"{what}: the input {x.name!r} has the shape {list(x.shape)}, but it needs 3 axes.",
            fix="give a padded batch [batch, steps, width]; layers.sequence_pad makes one.",
        )
    directions = [("fw", ""), ("bw", "_reverse")][: 2 if bidirectional else 1]
    units = [
        [
            make_unit(
                f"{name}{infix}_layers_{layer}",
                _with_suffix(param_attr, f"_{short}_w_{layer}"),
                _with_suffix(bias_attr, f"_{short}_b_{layer}"),
            )
            for short, infix in directions
        ]
        for layer in range(whole_number(what, "num_layers", num_layers, 1))
    ]
    rate, size = (
        real_number(what, "dropout_prob", dropout_prob or 0, 0, 1),
        units[0][0]._hidden_size,
    )

    def dropout(x: Variable) -> Variable:
        return layers.dropout(x, rate, dropout_implementation=dropout_implementation) if rate else x

    x = swap_batch_and_time(x) if batch_first else x
    masks = None if sequence_length is None else step_masks(sequence_length, x, x.dtype)
    by_direction = [num_layers, len(directions), -1, size]
    starts = [None if each is None else layers.reshape(each, by_direction) for each in starts]
    out, finals = _one_direction([each[0] for each in units], x, masks, starts, 0, dropout)
    if bidirectional:
        x, masks = layers.reverse(x, [0]), None if masks is None else layers.reverse(masks, [0])
        back, others = _one_direction([each[1] for each in units], x, masks, starts, 1, dropout)
        out = layers.concat([out, layers.reverse(back, [0])], 2)
        finals = [
            layers.reshape(layers.concat(list(pair), 1), [2 * num_layers, -1, size])
            for pair in zip(finals, others, strict=True)
        ]
    return swap_batch_and_time(out) if batch_first else out, *finals


@api
def basic_gru(
    input: Variable,
    init_hidden: Variable | None,
    hidden_size: int,
    num_layers: int = 1,
    sequence_length: Variable | None = None,
    dropout_prob: float | None = 0.0,
    bidirectional: bool = False,
    batch_first: bool = True,
    param_attr: Any = None,
    bias_attr: Any = None,
    gate_activation: Activation | None = None,
    activation: Activation | None = None,
    dtype: str = "float32",
    name: str = "basic_gru",
) -> tuple[Variable, ...]:
    """A stack of `BasicGRUUnit`s over `input` [batch, steps, width], or time-major.

    Each direction is a whole stack of its own. Returns the outputs [batch, steps, directions *
    hidden_size] and the last states [num_layers * directions, batch, hidden_size], which is also
    the shape of `init_hidden`. Past `sequence_length`, both keep their last values.
    """
    return _stack(
        "basic_gru",
        lambda scope, weights, biases: BasicGRUUnit(
            scope, hidden_size, weights, biases, gate_activation, activation, dtype
        ),
        input,
        [init_hidden],
        num_layers=num_layers,
        sequence_length=sequence_length,
        dropout_prob=dropout_prob,
        dropout_implementation="downgrade_in_infer",
        bidirectional=bidirectional,
        batch_first=batch_first,
        param_attr=param_attr,
        bias_attr=bias_attr,
        name=name,
    )


@api
def basic_lstm(
    input: Variable,
    init_hidden: Variable | None,
    init_cell: Variable | None,
    hidden_size: int,
    num_layers: int = 1,
    sequence_length: Variable | None = None,
    dropout_prob: float | None = 0.0,
    bidirectional: bool = False,
    batch_first: bool = True,
    param_attr: Any = None,
    bias_attr: Any = None,
    gate_activation: Activation | None = None,
    activation: Activation | None = None,
    forget_bias: float = 1.0,
    dtype: str = "float32",
    name: str = "basic_lstm",
) -> tuple[Variable, ...]:
    """`basic_gru` with `BasicLSTMUnit`s. Returns the outputs, the last hidden and the last cell."""
    return _stack(
        "basic_lstm",
        lambda scope, weights, biases: BasicLSTMUnit(
            scope, hidden_size, weights, biases, gate_activation, activation, forget_bias, dtype
        ),
        input,
        [init_hidden, init_cell],
        num_layers=num_layers,
        sequence_length=sequence_length,
        dropout_prob=dropout_prob,
        dropout_implementation="upscale_in_train",
        bidirectional=bidirectional,
        batch_first=batch_first,
        param_attr=param_attr,
        bias_attr=bias_attr,
        name=name,
    )
