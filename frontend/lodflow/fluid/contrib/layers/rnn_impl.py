"""Stacks of basic GRU and LSTM units over a padded batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow.fluid import layers
from lodflow.fluid._arguments import require_variable
from lodflow.fluid.layers.rnn._cells import chosen, step_masks, swap_batch_and_time
from lodflow.fluid.layers.rnn._units import (
    Activation,
    BasicGRUUnit,
    BasicLSTMUnit,
    _Unit,
    with_suffix,
)
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import real_number, whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph.variable import Variable

__all__ = ["BasicGRUUnit", "BasicLSTMUnit", "basic_gru", "basic_lstm"]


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
    op_name: str,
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
    if len(require_variable(op_name, "the input", x).shape) != 3:
        raise ArgumentError(
            f"{op_name}: the input {x.name!r} has the shape {list(x.shape)}, but it needs 3 axes.",
            fix="give a padded batch [batch, steps, width]; layers.sequence_pad makes one.",
        )
    directions = [("fw", ""), ("bw", "_reverse")][: 2 if bidirectional else 1]
    units = [
        [
            make_unit(
                f"{name}{infix}_layers_{layer}",
                with_suffix(param_attr, f"_{short}_w_{layer}"),
                with_suffix(bias_attr, f"_{short}_b_{layer}"),
            )
            for short, infix in directions
        ]
        for layer in range(whole_number(op_name, "num_layers", num_layers, 1))
    ]
    rate, size = (
        real_number(op_name, "dropout_prob", dropout_prob or 0, 0, 1),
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
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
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
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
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
