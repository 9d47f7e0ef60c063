"""Metrics that are added up inside the program, in persistable variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow.fluid import layers
from lodflow.fluid._unsupported import unsupported
from lodflow.fluid.executor import Executor
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.metrics import chunk_scores
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid import unique_name
from lodflow_fluid.graph.default_programs import default_startup_program, program_guard
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.results import as_result
from lodflow_fluid.var_types import VarTypeLike

__all__ = ["ChunkEvaluator", "DetectionMAP", "EditDistance"]

DetectionMAP = unsupported("evaluator.DetectionMAP", "it needs the detection ops")


def _as_results(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(as_result(np.array(value, np.float32).reshape(1)) for value in values)


def _add_clearing(program: Program, state: Variable) -> None:
    with program_guard(program):
        own = program.global_block()._clone_variable(state)
        layers.fill_constant(own.shape, own.dtype, 0.0, out=own)


class Evaluator:
    """A base class. `metrics` are a batch's own results, and `states` add up until `reset`."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        self.states: list[Variable] = []
        self.metrics: list[Variable] = []
        self.helper = LayerHelper(name, **kwargs)
        if self.helper.main_program.current_block().idx:
            raise ArgumentError(
                f"{type(self).__name__} cannot be made inside a loop or a branch.",
                fix="make it after the block, from the block's results.",
            )

    def _create_state(self, suffix: str, dtype: VarTypeLike, shape: Sequence[int]) -> Variable:
        name = f"{unique_name.generate(self.helper.name)}_{suffix}"
        state = self.helper.create_variable(name=name, persistable=True, dtype=dtype, shape=shape)
        _add_clearing(default_startup_program(), state)
        self.states.append(state)
        return state

    def _add_to_states(self, *values: Variable) -> None:
        for state, value in zip(self.states, values, strict=True):
            layers.sums([state, value], out=state)

    def _totals(self, executor: Executor, program: Program | None) -> list[float]:
        program = Program() if program is None else program
        fetches = [program.global_block()._clone_variable(state) for state in self.states]
        return [total.item() for total in executor.run(program, fetch_list=fetches)]

    @api
    def reset(self, executor: Executor, reset_program: Program | None = None) -> None:
        """Set the states to zero."""
        program = Program() if reset_program is None else reset_program
        for state in self.states:
            _add_clearing(program, state)
        executor.run(program)

    def eval(self, executor: Executor, eval_program: Program | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define eval.")


class ChunkEvaluator(Evaluator):
    """Precision, recall and F1 of the chunks in tags `input`, as in `layers.chunk_eval`."""

    @api
    def __init__(
        self,
        input: Variable,
        label: Variable,
        chunk_scheme: str,
        num_chunk_types: int,
        excluded_chunk_types: Sequence[int] | None = None,
    ) -> None:
        super().__init__("chunk_eval")
        self.num_infer_chunks, self.num_label_chunks, self.num_correct_chunks = (
            self._create_state(f"num_{kind}_chunks", "int64", [1])
            for kind in ("infer", "label", "correct")
        )
        found = layers.chunk_eval(input, label, chunk_scheme, num_chunk_types, excluded_chunk_types)
        self.metrics += found[:3]
        self._add_to_states(*found[3:])

    @api
    def eval(self, executor: Executor, eval_program: Program | None = None) -> tuple[Any, ...]:
        """Precision, recall and F1 since the last reset, each float32 [1]."""
        return _as_results(chunk_scores(*self._totals(executor, eval_program)))


class EditDistance(Evaluator):
    """The normalised edit distance between sequences, as in `layers.edit_distance`."""

    @api
    def __init__(
        self,
        input: Variable,
        label: Variable,
        ignored_tokens: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__("edit_distance", **kwargs)
        self.total_distance = self._create_state("total_distance", "float32", [1])
        self.seq_num = self._create_state("seq_num", "int64", [1])
        self.instance_error = self._create_state("instance_error", "int64", [1])
        distances, count = layers.edit_distance(input, label, ignored_tokens=ignored_tokens)
        is_right = layers.equal(distances, layers.fill_constant([1], "float32", 0.0))
        wrong = layers.elementwise_sub(count, layers.reduce_sum(layers.cast(is_right, "int64")))
        total = layers.reduce_sum(distances)
        self.metrics += total, wrong
        self._add_to_states(total, count, wrong)

    @api
    def eval(self, executor: Executor, eval_program: Program | None = None) -> tuple[Any, ...]:
        """The mean distance and the share of wrong sequences, each float32 [1]; NaN for none."""
        total, count, wrong = self._totals(executor, eval_program)
        return _as_results([part / count if count else np.nan for part in (total, wrong)])
