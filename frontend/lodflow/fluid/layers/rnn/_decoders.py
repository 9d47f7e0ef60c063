"""`dynamic_decode`, and the decoder that follows one path, with its helpers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from lodflow.fluid._arguments import require_variable
from lodflow.fluid._nests import flatten, map_structure, require_same_nesting
from lodflow.fluid.layers import control_flow, nn, tensor
from lodflow.fluid.layers.rnn._cells import chosen, swap_batch_and_time
from lodflow_core.base import real_number, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_fluid.graph.default_programs import default_main_program
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike

__all__ = [
    "BasicDecoder",
    "DecodeHelper",
    "Decoder",
    "GreedyEmbeddingHelper",
    "SampleEmbeddingHelper",
    "TrainingHelper",
    "dynamic_decode",
]


class Decoder:
    """What `dynamic_decode` drives. Inputs, states and outputs are any nesting of variables."""

    def initialize(self, inits: Any) -> tuple[Any, Any, Variable]:
        """The first `(inputs, states, finished)`; `finished` is bool [batch, ...]."""
        raise NotImplementedError(f"{type(self).__name__} must define initialize(inits).")

    def step(self, time: Variable, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`(outputs, next_states, next_inputs, finished)` of the step `time`, an int64 [1]."""
        raise NotImplementedError(f"{type(self).__name__} must define step(time, inputs, states).")

    def finalize(self, outputs: Any, final_states: Any, sequence_lengths: Variable) -> Any:
        """Optionally turn the time-major outputs and the last states into the final pair."""
        raise NotImplementedError

    def _before_step(self, x: Variable, outputs: Any) -> Variable:
        """`x` from before a step, with its entries in the order that they have after it."""
        return x


def _array_outside_loop(dtype: VarTypeLike) -> Variable:
    program = default_main_program()
    inside = program.current_block_idx
    program.current_block_idx = program.current_block().parent_idx
    try:
        return control_flow.create_array(dtype)
    finally:
        program.current_block_idx = inside


class _Carried:
    """Values that pass from step to step. Fluid has gradients only for those kept in arrays."""

    def __init__(self, initial: Any, time: Variable, in_arrays: bool) -> None:
        self._time, self._in_arrays = time, in_arrays
        # Copied, as the caller may still use them, or may have given one variable twice.
        first = (lambda x: control_flow.array_write(x, time)) if in_arrays else tensor.assign
        self._places = map_structure(first, initial)

    def read(self) -> Any:
        read = (
            (lambda x: control_flow.array_read(x, self._time)) if self._in_arrays else tensor.assign
        )
        return map_structure(read, self._places)

    def write(self, values: Any) -> None:
        for value, place in zip(flatten(values), flatten(self._places), strict=True):
            if self._in_arrays:
                control_flow.array_write(value, self._time, place)
            else:
                tensor.assign(value, place)


@api
def dynamic_decode(
    decoder: Decoder,
    inits: Any = None,
    max_step_num: int | None = None,
    output_time_major: bool = False,
    impute_finished: bool = False,
    is_test: bool = False,
    return_length: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Call `decoder.step` until every entry has finished, or for `max_step_num + 1` steps.

    Returns the stacked outputs [batch, steps, ...] (steps first with `output_time_major`), the last
    states, and with `return_length` each entry's number of steps. With `impute_finished`, an entry
    keeps the states that it finished with. `kwargs` go to the decoder's `step`.
    """
    op_name = "dynamic_decode"
    if not all(callable(getattr(decoder, name, None)) for name in ("initialize", "step")):
        raise ArgumentTypeError(
            f"{op_name}: the decoder is a {type(decoder).__name__}, not a Decoder.",
            fix="wrap the cell in a BeamSearchDecoder or a BasicDecoder.",
        )
    inputs, states, finished = decoder.initialize(inits)
    for x in flatten([inputs, states]):
        require_variable(op_name, "an initial input or state", x)
    time, finished = tensor.fill_constant([1], "int64", 0), tensor.assign(finished)
    goes_on = nn.logical_not(nn.reduce_all(finished))
    limit: Variable | int | None = max_step_num
    if not (limit is None or isinstance(limit, Variable)):
        limit = tensor.fill_constant([1], "int64", whole_number(op_name, "max_step_num", limit))
    lengths = tensor.cast(tensor.zeros_like(finished), "int64")
    finished.stop_gradient = lengths.stop_gradient = True
    carried = _Carried([inputs, states], time, in_arrays=not is_test)
    with control_flow.While(goes_on, is_test=is_test).block():
        inputs, states = carried.read()
        given = map_structure(lambda x: x, states)  # the step may change its containers
        outputs, following, next_inputs, ends = decoder.step(time, inputs, given, **kwargs)
        require_same_nesting(op_name, "states", states, following)
        require_same_nesting(op_name, "inputs", inputs, next_inputs)

        def before(x: Variable) -> Variable:
            return decoder._before_step(x, outputs) if isinstance(decoder, Decoder) else x

        had_ended = before(finished)
        counted = before(lengths) + tensor.cast(nn.logical_not(had_ended), "int64")
        if impute_finished:
            following = map_structure(
                lambda new, old: chosen(had_ended, before(old), new), following, states
            )
        steps = map_structure(lambda x: _array_outside_loop(x.dtype), outputs)
        map_structure(lambda x, array: control_flow.array_write(x, time, array), outputs, steps)
        control_flow.increment(time)
        carried.write([next_inputs, following])
        tensor.assign(nn.logical_or(ends, had_ended), finished)
        tensor.assign(counted, lengths)
        if limit is None:
            nn.logical_not(nn.reduce_all(finished), out=goes_on)
        else:
            is_open = nn.logical_not(nn.reduce_all(finished))
            nn.logical_and(is_open, control_flow.less_equal(time, limit), out=goes_on)
    outputs = map_structure(lambda x: tensor.tensor_array_to_tensor(x, 0, use_stack=True)[0], steps)
    states = carried.read()[1]
    with contextlib.suppress(NotImplementedError):
        outputs, states = decoder.finalize(outputs, states, lengths)
    if not output_time_major:
        outputs = map_structure(swap_batch_and_time, outputs)
    return (outputs, states, lengths) if return_length else (outputs, states)


class DecodeHelper:
    """Tells a `BasicDecoder` how to pick ids, and what to feed its cell next."""

    def initialize(self) -> Any:
        """The first `(inputs, finished)`."""
        raise NotImplementedError(f"{type(self).__name__} must define initialize().")

    def sample(self, time: Variable, outputs: Any, states: Any) -> Any:
        """The ids [batch] that a step's outputs choose."""
        raise NotImplementedError(f"{type(self).__name__} must define sample().")

    def next_inputs(self, time: Variable, outputs: Any, states: Any, sample_ids: Any) -> Any:
        """`(finished, next_inputs, next_states)`."""
        raise NotImplementedError(f"{type(self).__name__} must define next_inputs().")


class TrainingHelper(DecodeHelper):
    """Feeds the steps of `inputs` [batch, steps, ...], up to `sequence_length` [batch]."""

    @api
    def __init__(self, inputs: Any, sequence_length: Variable, time_major: bool = False) -> None:
        self.inputs, self.time_major = inputs, time_major
        self.sequence_length = require_variable(
            "TrainingHelper", "sequence_length", sequence_length
        )
        self._axis = 0 if time_major else 1

        def lengthened(x: Variable) -> Variable:
            """The last step asks for inputs too."""
            paddings = [0, 0] * len(require_variable("TrainingHelper", "an input", x).shape)
            paddings[2 * self._axis + 1] = 1
            return nn.pad(x, paddings)

        self.inputs_ = map_structure(lengthened, inputs)

    def initialize(self) -> tuple[Any, Variable]:
        zero = tensor.fill_constant([1], self.sequence_length.dtype, 0)
        first = map_structure(lambda x: x[0] if self.time_major else x[:, 0], self.inputs)
        return first, control_flow.equal(self.sequence_length, zero)

    def sample(self, time: Variable, outputs: Any, states: Any) -> Variable:
        return tensor.argmax(outputs, axis=-1)

    def next_inputs(self, time: Variable, outputs: Any, states: Any, sample_ids: Any) -> Any:
        following = tensor.cast(time, "int32") + 1
        finished = control_flow.less_equal(tensor.cast(self.sequence_length, "int32"), following)

        def step_of(x: Variable) -> Variable:
            step = nn.slice(x, [self._axis], [following], [following + 1])
            return nn.squeeze(step, [self._axis])

        return finished, map_structure(step_of, self.inputs_), states


class GreedyEmbeddingHelper(DecodeHelper):
    """Feeds `embedding_fn` of the best id, from `start_tokens` [batch] until `end_token`."""

    @api
    def __init__(
        self, embedding_fn: Callable[..., Any], start_tokens: Variable, end_token: int
    ) -> None:
        op_name = type(self).__name__
        self.embedding_fn = embedding_fn
        self.start_tokens = require_variable(op_name, "start_tokens", start_tokens)
        self.end_token = tensor.fill_constant([1], "int64", end_token)

    def initialize(self) -> tuple[Any, Variable]:
        finished = tensor.fill_constant_batch_size_like(self.start_tokens, [-1], "bool", False)
        return self.embedding_fn(self.start_tokens), finished

    def sample(self, time: Variable, outputs: Any, states: Any) -> Variable:
        return tensor.argmax(outputs, axis=-1)

    def next_inputs(self, time: Variable, outputs: Any, states: Any, sample_ids: Any) -> Any:
        return control_flow.equal(sample_ids, self.end_token), self.embedding_fn(sample_ids), states


class SampleEmbeddingHelper(GreedyEmbeddingHelper):
    """The same, with ids drawn from the softmax of the outputs over `softmax_temperature`."""

    @api
    def __init__(
        self,
        embedding_fn: Callable[..., Any],
        start_tokens: Variable,
        end_token: int,
        softmax_temperature: float | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(embedding_fn, start_tokens, end_token)
        self.seed, self.softmax_temperature = seed, None
        if softmax_temperature is not None:
            if real_number("SampleEmbeddingHelper", "the temperature", softmax_temperature, 0) == 0:
                raise ArgumentError(
                    "SampleEmbeddingHelper: softmax_temperature is 0.",
                    fix="give more than 0, or use GreedyEmbeddingHelper.",
                )
            self.softmax_temperature = tensor.fill_constant([1], "float32", softmax_temperature)

    def sample(self, time: Variable, outputs: Any, states: Any) -> Variable:
        temperature = self.softmax_temperature
        shares = nn.softmax(outputs if temperature is None else outputs / temperature)
        shares.stop_gradient = True
        return nn.sampling_id(shares, seed=self.seed or 0, dtype=self.start_tokens.dtype)


class BasicDecoder(Decoder):
    """Runs `cell`, then `output_fn`, and lets `helper` choose the ids and the next inputs."""

    class OutputWrapper(NamedTuple):
        cell_outputs: Any
        sample_ids: Any

    def __init__(
        self, cell: Any, helper: DecodeHelper, output_fn: Callable[..., Any] | None = None
    ) -> None:
        self.cell, self.helper, self.output_fn = cell, helper, output_fn

    def initialize(self, initial_cell_states: Any) -> tuple[Any, Any, Variable]:
        inputs, finished = self.helper.initialize()
        return inputs, initial_cell_states, finished

    def step(self, time: Variable, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, ...]:
        outputs, states = self.cell(inputs, states, **kwargs)
        if self.output_fn is not None:
            outputs = self.output_fn(outputs)
        ids = self.helper.sample(time=time, outputs=outputs, states=states)
        ids.stop_gradient = True
        finished, inputs, states = self.helper.next_inputs(
            time=time, outputs=outputs, states=states, sample_ids=ids
        )
        return self.OutputWrapper(outputs, ids), states, inputs, finished
