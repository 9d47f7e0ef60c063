"""Which ops XLA runs and as what steps, with `cond` as `lax.cond`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from jax import lax

from lodflow_core.backend import Backend
from lodflow_core.compiler import (
    COND,
    CONSTANT,
    SCAN,
    STOP_GRADIENT,
    VIEW,
    Block,
    Kind,
    Op,
    Tensor,
)
from lodflow_core.errors import LodflowError
from lodflow_jax.blocks import KernelStep, Staged, StagedBlock, Step, lookup
from lodflow_jax.calls import Call
from lodflow_jax.padding import resize
from lodflow_jax.scans import ScanStep
from lodflow_jax.tables import Table

_TRIVIAL = (CONSTANT, STOP_GRADIENT, VIEW)


def can_compile(op: Op) -> bool:
    """Whether XLA can run the op and all ops in its sub-blocks.

    A `while` stays on the host, where sizes may change and Ctrl-C can interrupt it.
    """
    if op.definition.kind is not Kind.RUNTIME:
        return True
    return (
        op.definition in (SCAN, COND, *_TRIVIAL)
        and all(isinstance(output, Tensor) for output in op.outputs)
        and all(can_compile(inner) for block in op.blocks() for inner in block.ops)
    )


def staged_block(block: Block, backend: Backend, checks: Iterator[int]) -> StagedBlock:
    """`checks` numbers the checks of a whole region."""

    def step_for(op: Op) -> Step:
        if op.definition in _TRIVIAL:
            return Step(op)
        if op.definition is SCAN:
            return ScanStep(op, lambda body: staged_block(body, backend, checks), checks)
        return (CondStep if op.definition is COND else KernelStep)(op, backend, checks)

    return StagedBlock(
        block, [step_for(op) for op in block.ops if op.definition.kind is not Kind.HOST]
    )


class CondStep(Step):
    """A `lax.cond`. Both branches are staged, and a staging error is raised only if taken."""

    def __init__(self, op: Op, backend: Backend, checks: Iterator[int]) -> None:
        super().__init__(op)
        self.first_checks, self.branches = [], []
        for block in op.blocks():
            self.first_checks.append(next(checks))  # the check number of an error from staging
            self.branches.append(staged_block(block, backend, checks))
        self.last_check = next(checks)
        self.forms = [
            Table("flags", fill=0),
            *(form for each in self.branches for form in each.forms),
        ]
        self.size_labels = [label for each in self.branches for label in each.size_labels]
        self.depth = max(each.depth for each in self.branches)

    def _arguments(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        edge = 1 + len(self.branches[0].block.inputs)
        return inputs[1:edge], inputs[edge:]

    def stage(self, staged: Staged) -> None:
        inputs = [lookup(staged.host, value) for value in self.op.inputs]
        outcomes: list[Staged | LodflowError] = []
        for branch, arguments in zip(self.branches, self._arguments(inputs), strict=True):
            try:
                outcomes.append(branch.stage(arguments))
            except LodflowError as error:
                outcomes.append(error)
        staged.inner[self] = outcomes
        staged.tables.append(np.array([isinstance(each, LodflowError) for each in outcomes]))
        for branch, outcome in zip(self.branches, outcomes, strict=True):
            inner = outcome if isinstance(outcome, Staged) else branch.blank()
            staged.tables += inner.tables
            staged.sizes += inner.sizes

    def trace(self, call: Call, inputs: list[Any], padded_sizes: Iterator[int]) -> Sequence[Any]:
        remaining = iter(call.tables[1:])

        def traced(which: int) -> Any:
            branch = self.branches[which]
            tables = list(islice(remaining, len(branch.forms)))
            own_padded_sizes = list(islice(padded_sizes, len(branch.size_labels)))

            def run() -> Any:
                frame = branch.frame(call.frame, tables, own_padded_sizes)
                own = dataclasses.replace(call, frame=frame, check_number=self.first_checks[which])
                own.fail_if(call.tables[0][which] != 0)
                results = branch.trace(
                    frame, self._arguments(inputs)[which], tables, own_padded_sizes
                )
                shapes = [call.padded_shape(output.shape) for output in self.op.outputs]
                return list(map(resize, results, shapes)), frame.failure

            return run

        results, call.frame.failure = lax.cond(inputs[0] != 0, traced(0), traced(1))
        return results

    def error(self, number: int, facts: Sequence[int], staged: Staged) -> LodflowError | None:
        if not self.first_checks[0] <= number < self.last_check:
            return None
        which = int(number >= self.first_checks[1])
        outcome = staged.inner[self][which]
        return (
            self.branches[which].error(number, facts, outcome)
            if isinstance(outcome, Staged)
            else outcome
        )
