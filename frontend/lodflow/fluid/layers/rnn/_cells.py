"""Recurrent cells, and `rnn`, which runs one over a padded batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow.fluid._arguments import require_variable
from lodflow.fluid._nests import (
    flatten,
    is_sequence,
    map_structure,
    pack_sequence_as,
    require_same_nesting,
)
from lodflow.fluid.layers import control_flow, nn, sequence_lod, tensor
from lodflow.fluid.layers.rnn._units import BasicGRUUnit, BasicLSTMUnit
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import flag
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import FLOAT_TYPES, VarTypeLike

__all__ = ["GRUCell", "LSTMCell", "RNNCell", "rnn"]


class _Shape:
    """Hides a list of sizes from the functions that walk nests."""

    def __init__(self, sizes: Any) -> None:
        self.sizes = [*sizes] if len(sizes) and sizes[0] == -1 else [-1, *sizes]


def _shapes(nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _shapes(each) for key, each in nest.items()}
    if not is_sequence(nest):
        raise ArgumentTypeError(
            f"get_initial_states: a state's shape is {nest!r:.60}.",
            fix="give a list of ints for each state, without the batch.",
        )
    if all(isinstance(size, int | np.integer) for size in nest):
        return _Shape(nest)
    parts = [_shapes(each) for each in nest]
    return type(nest)(*parts) if hasattr(nest, "_fields") else type(nest)(parts)


class RNNCell:
    """The base of cells. A subclass defines `call`, and `state_shape` for initial states."""

    def call(self, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any]:
        """One step: `(outputs, new_states)`. Each may be any nesting of [batch, ...] variables."""
        raise NotImplementedError(f"{type(self).__name__} must define call(inputs, states).")

    def __call__(self, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any]:
        return self.call(inputs, states, **kwargs)

    @api
    def get_initial_states(
        self,
        batch_ref: Any,
        shape: Any = None,
        dtype: VarTypeLike = "float32",
        init_value: float = 0,
        batch_dim_idx: int = 0,
    ) -> Any:
        """States filled with `init_value`, for the batch along axis `batch_dim_idx` of `batch_ref`.

        `shape` (by default `state_shape`) nests one list of sizes for each state, without the
        batch. `dtype` is one type or one for each state; None stands for `state_dtype`.
        """
        like = require_variable("get_initial_states", "batch_ref", flatten(batch_ref)[0])
        shapes = _shapes(self.state_shape if shape is None else shape)
        try:
            types = flatten(self.state_dtype if dtype is None else dtype)
        except NotImplementedError:
            types = ["float32"]
        types = types * len(flatten(shapes)) if len(types) == 1 else types

        def state(shape: _Shape, dtype: VarTypeLike) -> Variable:
            return tensor.fill_constant_batch_size_like(
                like, shape.sizes, dtype, init_value, input_dim_idx=batch_dim_idx
            )

        return map_structure(state, shapes, types)

    @property
    def state_shape(self) -> Any:
        """The shape of each state without the batch, nested as the states are."""
        raise NotImplementedError(
            f"{type(self).__name__} has no state_shape: define it, or pass the initial states."
        )

    @property
    def state_dtype(self) -> Any:
        """The type of all states, or of each."""
        raise NotImplementedError(f"{type(self).__name__} has no state_dtype.")


class GRUCell(RNNCell):
    """A `BasicGRUUnit` as a cell. Its state and its output are the same [batch, hidden_size]."""

    @api
    def __init__(
        self,
        hidden_size: int,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        gate_activation: Callable[..., Any] | None = None,
        activation: Callable[..., Any] | None = None,
        dtype: str = "float32",
        name: str = "GRUCell",
    ) -> None:
        self.hidden_size = hidden_size
        self.gru_unit = BasicGRUUnit(
            name, hidden_size, param_attr, bias_attr, gate_activation, activation, dtype
        )

    @api
    def call(self, inputs: Variable, states: Variable) -> tuple[Any, Any]:  # type: ignore[override]
        hidden = self.gru_unit(inputs, states)
        return hidden, hidden

    @property
    def state_shape(self) -> list[int]:
        return [self.hidden_size]


class LSTMCell(RNNCell):
    """A `BasicLSTMUnit` as a cell. Its states are [hidden, cell], each [batch, hidden_size]."""

    @api
    def __init__(
        self,
        hidden_size: int,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        gate_activation: Callable[..., Any] | None = None,
        activation: Callable[..., Any] | None = None,
        forget_bias: float = 1.0,
        dtype: str = "float32",
        name: str = "LSTMCell",
    ) -> None:
        self.hidden_size = hidden_size
        self.lstm_unit = BasicLSTMUnit(
            *(name, hidden_size, param_attr, bias_attr),
            *(gate_activation, activation, forget_bias, dtype),
        )

    @api
    def call(self, inputs: Variable, states: Any) -> tuple[Any, Any]:  # type: ignore[override]
        if not (isinstance(states, list | tuple) and len(states) == 2):
            raise ArgumentTypeError(
                "LSTMCell: the states are not a pair.", fix="pass [hidden, cell]."
            )
        hidden, cell = self.lstm_unit(inputs, *states)
        return hidden, [hidden, cell]

    @property
    def state_shape(self) -> list[list[int]]:
        return [[self.hidden_size], [self.hidden_size]]


def swap_batch_and_time(x: Variable) -> Variable:
    return nn.transpose(x, [1, 0, *range(2, len(x.shape))])


def step_masks(sequence_length: Variable, steps_of: Variable, dtype: VarTypeLike) -> Variable:
    """[steps, batch]: 1 within each sequence, for the time-major variable `steps_of`."""
    mask = sequence_lod.sequence_mask(sequence_length, nn.shape(steps_of)[0], dtype)
    return nn.transpose(mask, [1, 0])


def chosen(mask: Variable, where_set: Variable, elsewhere: Variable) -> Variable:
    """Pick by `mask`, which covers the leading axes and is 0 or 1."""
    dtype = where_set.dtype
    if dtype not in FLOAT_TYPES:
        values = (tensor.cast(each, "float64") for each in (mask, where_set, elsewhere))
        return tensor.cast(chosen(*values), dtype)
    if mask.dtype != dtype:
        mask = tensor.cast(mask, dtype)
    kept = nn.elementwise_mul(where_set, mask, axis=0)
    return kept - nn.elementwise_mul(elsewhere, mask - 1, axis=0)


@api
def rnn(
    cell: RNNCell,
    inputs: Any,
    initial_states: Any = None,
    sequence_length: Variable | None = None,
    time_major: bool = False,
    is_reverse: bool = False,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """Run `cell` over `inputs` [batch, steps, ...], or [steps, batch, ...] if `time_major`.

    Returns the outputs in that layout, and the final states. Past `sequence_length` [batch] the
    states stay as they are, but the outputs are still the cell's. `kwargs` go to the cell.
    """
    if not callable(getattr(cell, "call", None)):
        raise ArgumentTypeError(
            f"rnn: the cell is a {type(cell).__name__}, which has no method call.",
            fix="pass a GRUCell, an LSTMCell or your own subclass of RNNCell.",
        )
    for x in flatten(inputs):
        if len(require_variable("rnn", "an input", x).shape) < 2:
            raise ArgumentError(
                f"rnn: the input {x.name!r} has the shape {list(x.shape)}, so it has no steps.",
                fix="give a padded batch [batch, steps, ...]; layers.sequence_pad makes one.",
            )
    time_major = flag("rnn", "time_major", False if time_major is None else time_major)
    if initial_states is None:
        initial_states = cell.get_initial_states(batch_ref=inputs, batch_dim_idx=int(time_major))
    for x in flatten(initial_states):
        require_variable("rnn", "an initial state", x)
    if not flatten(inputs):
        require_variable("rnn", "the input", inputs)
    if not time_major:
        inputs = map_structure(swap_batch_and_time, inputs)
    masks = None
    if sequence_length is not None:
        masks = step_masks(sequence_length, flatten(inputs)[0], flatten(initial_states)[0].dtype)

    def in_order(nest: Any) -> Any:
        return map_structure(lambda x: tensor.reverse(x, [0]), nest) if is_reverse else nest

    inputs, masks = in_order(inputs), None if masks is None else in_order(masks)
    loop = control_flow.StaticRNN()
    with loop.step():
        step_inputs = map_structure(loop.step_input, inputs)
        states = map_structure(loop.memory, initial_states)
        # The cell gets containers of its own, as it may change them.
        outputs, following = cell.call(step_inputs, map_structure(lambda x: x, states), **kwargs)
        require_same_nesting("rnn", "states", states, following)
        if masks is not None:
            mask = loop.step_input(masks)
            following = map_structure(lambda new, old: chosen(mask, new, old), following, states)
        for each in flatten([outputs, following]):
            loop.step_output(each)
        map_structure(loop.update_memory, states, following)
    results, count = flatten(loop()), len(flatten(outputs))
    finals = pack_sequence_as(following, [each[-1] for each in results[count:]])
    outputs = in_order(pack_sequence_as(outputs, results[:count]))
    return outputs if time_major else map_structure(swap_batch_and_time, outputs), finals
