"""Beam search for `dynamic_decode`, over variables of [batch, beams, ...]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lodflow.fluid._arguments import require_variable, width_of
from lodflow.fluid._nests import flatten, map_structure
from lodflow.fluid.layers import control_flow, nn, tensor
from lodflow.fluid.layers.rnn._decoders import Decoder
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import numpy_dtype

__all__ = ["BeamSearchDecoder"]


_OP_NAME = "BeamSearchDecoder"


def _beside_copies(x: Variable, copies: int) -> Variable:
    """[batch, ...] to [batch, copies, ...]."""
    return nn.expand(nn.unsqueeze(x, [1]), [1, copies, *[1] * (len(x.shape) - 1)])


class BeamSearchDecoder(Decoder):
    """Keeps the `beam_size` likeliest sequences of `cell`, from `start_token` to `end_token`.

    `embedding_fn` turns ids [batch, beams] into the cell's inputs, and `output_fn` its outputs into
    logits [batch, beams, vocabulary]. The cell sees [batch * beams, ...], so whatever else it reads
    must go through `tile_beam_merge_with_batch`. Decoding gives ids [batch, steps, beams].
    """

    class OutputWrapper(NamedTuple):
        scores: Any
        predicted_ids: Any
        parent_ids: Any

    class StateWrapper(NamedTuple):
        cell_states: Any
        log_probs: Any
        finished: Any
        lengths: Any

    kinf = 1e9  # stands for infinity in scores, which are also multiplied by 0

    @api
    def __init__(
        self,
        cell: Any,
        start_token: int,
        end_token: int,
        beam_size: int,
        embedding_fn: Callable[..., Any] | None = None,
        output_fn: Callable[..., Any] | None = None,
    ) -> None:
        self.cell, self.embedding_fn, self.output_fn = cell, embedding_fn, output_fn
        self.start_token = whole_number(_OP_NAME, "start_token", start_token, None)
        self.end_token = whole_number(_OP_NAME, "end_token", end_token)
        self.beam_size = whole_number(_OP_NAME, "beam_size", beam_size, 1)

    @staticmethod
    @api
    def tile_beam_merge_with_batch(x: Variable, beam_size: int) -> Variable:
        """Repeat each entry of `x` [batch, ...] for its beams: [batch * beam_size, ...]."""
        rank = len(require_variable("tile_beam_merge_with_batch", "x", x).shape)
        # The other sizes may be unknown, and reshape can copy only those that keep their axis.
        last = nn.transpose(_beside_copies(x, beam_size), [*range(2, rank + 1), 0, 1])
        merged = nn.reshape(last, [*[0] * (rank - 1), -1])
        return nn.transpose(merged, [rank - 1, *range(rank - 1)])

    def _split_batch_beams(self, x: Variable) -> Variable:
        return nn.reshape(x, [-1, self.beam_size, *x.shape[1:]])

    def _merge_batch_beams(self, x: Variable) -> Variable:
        return nn.reshape(x, [-1, *x.shape[2:]])

    def _expand_to_beam_size(self, x: Variable) -> Variable:
        return _beside_copies(x, self.beam_size)

    def _mask_probs(self, probs: Variable, finished: Variable) -> Variable:
        """A finished beam goes on with the end token alone, at no cost."""
        finished = tensor.cast(finished, probs.dtype)
        only_end = nn.expand(nn.unsqueeze(finished, [2]), [1, 1, self.vocab_size])
        only_end = nn.elementwise_mul(only_end, self.noend_mask_tensor, axis=-1)
        return only_end - nn.elementwise_mul(probs, finished - 1, axis=0)

    def _gather(self, x: Variable, indices: Variable, batch_size: Variable) -> Variable:
        """For each entry of the batch, `x` [batch, n, ...] at `indices` [batch, beams]."""
        entries = tensor.range(0, tensor.cast(batch_size, indices.dtype), 1, indices.dtype)
        places = nn.stack([self._expand_to_beam_size(entries), indices], axis=2)
        places.stop_gradient = True
        return nn.gather_nd(x, places)

    def _before_step(self, x: Variable, outputs: Any) -> Variable:
        return self._gather(x, outputs.parent_ids, self.batch_size)

    def _inputs_for(self, ids: Variable) -> Any:
        return ids if self.embedding_fn is None else self.embedding_fn(ids)

    def initialize(self, initial_cell_states: Any) -> tuple[Any, Any, Variable]:
        like = require_variable(
            _OP_NAME, "the initial state (inits)", flatten(initial_cell_states)[0]
        )
        self.batch_size = nn.shape(like)[0]
        self.batch_size.stop_gradient = True
        self.start_token_tensor = tensor.fill_constant([1], "int64", self.start_token)
        self.end_token_tensor = tensor.fill_constant([1], "int64", self.end_token)
        states = map_structure(self._expand_to_beam_size, initial_cell_states)
        ids = self._expand_to_beam_size(nn.expand(self.start_token_tensor, [self.batch_size]))
        # All beams start alike, so only the first may be continued.
        first_only = np.array([[0, *[-self.kinf] * (self.beam_size - 1)]], "float32")
        log_probs = nn.expand(tensor.assign(first_only), [self.batch_size, 1])
        finished = tensor.fill_constant_batch_size_like(like, [-1, self.beam_size], "bool", False)
        states = self.StateWrapper(states, log_probs, finished, tensor.zeros_like(ids))
        return self._inputs_for(ids), states, finished

    def _beam_search_step(
        self, time: Variable, logits: Variable, next_cell_states: Any, beam_state: Any
    ) -> tuple[Any, Any]:
        self.vocab_size = size = width_of(_OP_NAME, logits, "the array of logits")
        if self.end_token >= size:
            raise ArgumentError(
                f"{_OP_NAME}: end_token is {self.end_token}, but the logits score only {size} ids.",
                fix="give an output_fn that projects the cell's output onto the vocabulary.",
            )
        self.vocab_size_tensor = tensor.fill_constant([1], "int64", size)
        only_end = np.where(np.arange(size) == self.end_token, 0, -self.kinf)
        self.noend_mask_tensor = tensor.assign(only_end.astype(numpy_dtype(logits.dtype)))
        steps = nn.clip(nn.log(nn.softmax(logits)), -self.kinf, 0.0)
        steps = self._mask_probs(steps, beam_state.finished)
        totals = nn.elementwise_add(steps, beam_state.log_probs, axis=0)
        totals = nn.reshape(totals, [-1, self.beam_size * size])
        best, places = nn.topk(totals, self.beam_size)
        parents = nn.elementwise_floordiv(places, self.vocab_size_tensor)
        ids = nn.elementwise_mod(places, self.vocab_size_tensor)
        states, finished, lengths = map_structure(
            lambda x: self._gather(x, parents, self.batch_size),
            [next_cell_states, beam_state.finished, beam_state.lengths],
        )
        return self.OutputWrapper(best, ids, parents), self.StateWrapper(
            states,
            self._gather(totals, places, self.batch_size),
            nn.logical_or(finished, control_flow.equal(ids, self.end_token_tensor)),
            lengths + tensor.cast(nn.logical_not(finished), lengths.dtype),
        )

    def step(self, time: Variable, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, ...]:
        merged = map_structure(self._merge_batch_beams, [inputs, states.cell_states])
        results = list(self.cell(*merged, **kwargs))
        logits, cell_states = map_structure(self._split_batch_beams, results)
        if self.output_fn is not None:
            logits = self.output_fn(logits)
        outputs, states = self._beam_search_step(time, logits, cell_states, states)
        outputs.predicted_ids.stop_gradient = True
        return outputs, states, self._inputs_for(outputs.predicted_ids), states.finished

    def finalize(self, outputs: Any, final_states: Any, sequence_lengths: Variable) -> Any:
        return nn.gather_tree(outputs.predicted_ids, outputs.parent_ids), final_states
