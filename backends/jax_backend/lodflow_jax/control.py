"""`scan` as `lax.scan` and `cond` as `lax.cond`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import jax.numpy as jnp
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
    Layout,
    Op,
    Tensor,
)
from lodflow_core.errors import LodflowError
from lodflow_jax.blocks import KernelStep, Staged, StagedBlock, Step, lookup
from lodflow_jax.calls import Call
from lodflow_jax.padding import Array, places, resize, resize_axis
from lodflow_jax.tables import Table, stacked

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
        kind = {SCAN: ScanStep, COND: CondStep}.get(op.definition, KernelStep)
        return kind(op, backend, checks)

    return StagedBlock(
        block, [step_for(op) for op in block.ops if op.definition.kind is not Kind.HOST]
    )


class ScanStep(Step):
    """A `lax.scan`. All steps are padded to the largest, and padding steps change nothing."""

    def __init__(self, op: Op, backend: Backend, checks: Iterator[int]) -> None:
        super().__init__(op)
        self.layout: Layout = op.attrs["layout"]
        first = next(checks)
        self.body = staged_block(op.attrs["body"], backend, checks)
        self.checks = range(first, next(checks))
        steps = f"the steps of the scan at {op.site.place}" if op.site else "the steps of a scan"
        self.forms = [
            Table(steps),  # the active sequences
            *[Table(steps, fill=0)] * self.layout.sliced,  # where each slice starts
            *[Table(f"the rows of {steps}", fill=0)] * (2 * self.layout.gathered),
            *(form._replace(label=steps, rank=form.rank + 1) for form in self.body.forms),
        ]
        self.size_labels, self.depth = self.body.size_labels, self.body.depth + 1

    def stage(self, staged: Staged) -> None:
        inputs = [lookup(staged.host, value) for value in self.op.inputs]
        batch, input_steps, output_steps, carried, sliced, captured = self.layout.split(inputs)
        sizes = zip(*(steps.lengths().tolist() for steps in (batch, *input_steps)), strict=True)
        steps = staged.inner[self] = [
            self.body.stage([step, *each, *carried, *sliced, *captured])
            for step, each in enumerate(sizes)
        ]
        staged.tables += [batch.lengths(), *(each.offsets[0][:-1] for each in input_steps)]
        staged.tables += [
            table for each in output_steps for table in (each.row_ids(), each.positions())
        ]
        for at, form in enumerate(self.body.forms):
            staged.tables.append(stacked([step.tables[at] for step in steps], form))
        staged.sizes += map(
            max, zip(self.body.blank().sizes, *(step.sizes for step in steps), strict=True)
        )

    def trace(self, call: Call, inputs: list[Any], padded_sizes: Iterator[int]) -> Sequence[Any]:
        layout, body, outer = self.layout, self.body, call.frame
        *_, initial, sliced, captured = layout.split(inputs)
        inner_padded_sizes = list(islice(padded_sizes, len(self.size_labels)))
        lead = 2 + layout.sliced  # the body's host params
        params = body.block.inputs[lead:]
        first_output, first_inner = 1 + layout.sliced, 1 + layout.sliced + 2 * layout.gathered

        def rows_of(param: Tensor) -> int:
            return dict(zip(body.dims, inner_padded_sizes, strict=False))[param.shape[0]]

        start = list(initial)
        for at, typed in enumerate(layout.split(self.op.inputs)[3][: layout.rowwise]):
            x = call.masked(start[at], typed.shape, [0])
            start[at] = resize_axis(x, 0, max(x.shape[0], rows_of(params[at])))
        windows = [rows_of(param) for param in params[layout.carried :][: layout.sliced]]
        # Pad after the last row, since XLA shifts a dynamic slice that does not fit.
        sliced = [
            resize_axis(x, 0, x.shape[0] + rows) for x, rows in zip(sliced, windows, strict=True)
        ]

        def run_step(state: Any, given: Any) -> Any:
            (carried, failure), (step, active, starts, tables) = state, given
            slices = map(lax.dynamic_slice_in_dim, sliced, starts, windows)
            frame = body.frame(outer, tables, inner_padded_sizes)
            frame.failure, frame.steps = failure, (*outer.steps, step)
            results = body.trace(
                frame, [*[None] * lead, *carried, *slices, *captured], tables, inner_padded_sizes
            )
            following = []
            for at, (old, new) in enumerate(zip(carried, results, strict=False)):
                new = resize(new, old.shape)
                if at < layout.rowwise:
                    new = jnp.where(places(new.shape, 0) < active, new, jnp.zeros((), new.dtype))
                following.append(jnp.where(active < 0, old, new))
            return (following, jnp.where(active < 0, failure, frame.failure)), results[
                layout.carried :
            ]

        count, tables = call.tables[0].shape[0], call.tables
        given = jnp.arange(count), tables[0], tables[1:first_output], tables[first_inner:]
        (finals, outer.failure), stacks = lax.scan(
            run_step, (start, outer.failure), given, reverse=self.op.attrs["reverse"]
        )
        steps, positions = (
            tables[first_output:first_inner:2],
            tables[first_output + 1 : first_inner : 2],
        )
        return [*finals, *map(_at, stacks, steps, positions)]

    def error(self, number: int, facts: Sequence[int], staged: Staged) -> LodflowError | None:
        if number not in self.checks:
            return None
        return self.body.error(number, [*facts[:2], *facts[3:]], staged.inner[self][facts[2]])


def _at(stack: Array, steps: Array, positions: Array) -> Array:
    return stack.at[steps, positions].get(mode="clip")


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
