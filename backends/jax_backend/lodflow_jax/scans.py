"""`scan` as `lax.scan`, in phases so that a few long sequences do not keep a whole batch busy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lodflow_core.compiler import Block, Layout, Op, Tensor
from lodflow_core.errors import LodflowError
from lodflow_jax.blocks import Staged, StagedBlock, Step, lookup
from lodflow_jax.buckets import ALWAYS_ACCEPTED, SMALLEST
from lodflow_jax.calls import Call
from lodflow_jax.padding import Array, places, resize, resize_axis
from lodflow_jax.tables import Table, stacked

_PHASES = 3
_LEAST_GAIN = 3  # a phase is compiled by itself, so it must divide the work by this much
# A later phase has more steps than this or none. So its padded size tells whether it is needed.
_UNUSED = ALWAYS_ACCEPTED


def _edges(rows: np.ndarray) -> list[int]:
    """The step at which each phase starts, and the end, for steps with this many `rows`."""
    edges, count = [0], len(rows)
    for phase in range(_PHASES - 1):
        rest = np.maximum(rows[edges[-1] :], SMALLEST)
        cuts = np.arange(1 + _UNUSED * bool(phase), len(rest) - _UNUSED)
        before, after = np.maximum.accumulate(rest), np.maximum.accumulate(rest[::-1])[::-1]
        costs = cuts * before[cuts - 1] + (len(rest) - cuts) * after[cuts]
        pays = len(cuts) and costs.min() * _LEAST_GAIN <= len(rest) * after[0]
        edges.append(edges[-1] + int(cuts[costs.argmin()]) if pays else count)
    return [*edges, count]


class ScanStep(Step):
    """A `lax.scan` for each phase, whose steps are padded to its largest.

    Steps that are themselves padding change nothing.
    """

    def __init__(
        self, op: Op, stage: Callable[[Block], StagedBlock], checks: Iterator[int]
    ) -> None:
        super().__init__(op)
        self.layout: Layout = op.attrs["layout"]
        first = next(checks)
        self.body = stage(op.attrs["body"])
        self.checks = range(first, next(checks))
        steps = f"the steps of the scan at {op.site.place}" if op.site else "the steps of a scan"
        self.phase_forms = [
            Table(steps),  # their numbers
            Table(steps),  # the active sequences
            *[Table(steps, fill=0)] * self.layout.sliced,  # where each slice starts
            *(form._replace(label=steps, rank=form.rank + 1) for form in self.body.forms),
        ]
        self.forms = [Table(f"the rows of {steps}", fill=0)] * (2 * self.layout.gathered)
        self.forms += self.phase_forms * _PHASES
        self.size_labels, self.depth = self.body.size_labels * _PHASES, self.body.depth + 1

    def stage(self, staged: Staged) -> None:
        inputs = [lookup(staged.host, value) for value in self.op.inputs]
        batch, input_steps, output_steps, carried, sliced, captured = self.layout.split(inputs)
        sizes = np.stack([steps.lengths() for steps in (batch, *input_steps)], 1)
        steps = staged.inner[self] = [
            self.body.stage([step, *each, *carried, *sliced, *captured])
            for step, each in enumerate(sizes.tolist())
        ]
        staged.tables += [
            table for each in output_steps for table in (each.row_ids(), each.positions())
        ]
        least = self.body.blank().sizes
        for start, end in pairwise(_edges(sizes.max(1))):
            own = steps[start:end]
            staged.tables += [np.arange(start, end), sizes[start:end, 0]]
            staged.tables += [each.offsets[0][start:end] for each in input_steps]
            for at, form in enumerate(self.body.forms):
                staged.tables.append(stacked([step.tables[at] for step in own], form))
            staged.sizes += map(max, zip(least, *(step.sizes for step in own), strict=True))

    def trace(self, call: Call, inputs: list[Any], padded_sizes: Iterator[int]) -> Sequence[Any]:
        layout, remaining = self.layout, iter(call.tables)
        *_, initial, sliced, captured = layout.split(inputs)
        places_of_rows = [(next(remaining), next(remaining)) for _ in range(layout.gathered)]
        phases = [
            (
                list(islice(remaining, len(self.phase_forms))),
                list(islice(padded_sizes, len(self.body.size_labels))),
            )
            for _ in range(_PHASES)
        ]
        phases[1:] = [phase for phase in phases[1:] if len(phase[0][0]) > _UNUSED]
        carried = list(initial)
        for at, typed in enumerate(layout.split(self.op.inputs)[3][: layout.rowwise]):
            carried[at] = call.masked(carried[at], typed.shape, [0])
        gathered: list[Any] = [None] * layout.gathered
        for tables, sizes in phases[::-1] if self.op.attrs["reverse"] else phases:
            finals, stacks = self._trace_phase(call, tables, sizes, carried, sliced, captured)
            first, last = tables[0][0], tables[0].max()
            for at, (old, new) in enumerate(zip(carried, finals, strict=True)):
                shape = tuple(map(max, old.shape, new.shape))
                carried[at] = jnp.where(first < 0, resize(old, shape), resize(new, shape))
            for at, (steps, positions) in enumerate(places_of_rows):
                rows = stacks[at].at[steps - first, positions].get(mode="clip")
                shape = call.padded_shape(self.op.outputs[layout.carried + at].shape)
                rows = resize(rows, (len(rows), *shape[1:]))
                is_own = ((first <= steps) & (steps <= last)).reshape(-1, *[1] * (rows.ndim - 1))
                gathered[at] = (
                    rows if gathered[at] is None else jnp.where(is_own, rows, gathered[at])
                )
        return [*carried, *gathered]

    def _trace_phase(
        self,
        call: Call,
        tables: Sequence[Array],
        sizes: Sequence[int],
        initial: Sequence[Array],
        sliced: Sequence[Array],
        captured: Sequence[Any],
    ) -> tuple[list[Array], list[Array]]:
        """The carried values after one phase, and its steps' outputs as [steps, rows, ...]."""
        layout, body, outer = self.layout, self.body, call.frame
        lead = 2 + layout.sliced  # the body's host params
        params = body.block.inputs[lead:]

        def rows_of(param: Tensor) -> int:
            return dict(zip(body.dims, sizes, strict=False))[param.shape[0]]

        start = [
            resize_axis(x, 0, rows_of(params[at])) if at < layout.rowwise else x
            for at, x in enumerate(initial)
        ]
        windows = [rows_of(param) for param in params[layout.carried :][: layout.sliced]]
        # Pad after the last row, since XLA shifts a dynamic slice that does not fit.
        sliced = [
            resize_axis(x, 0, x.shape[0] + rows) for x, rows in zip(sliced, windows, strict=True)
        ]

        def run_step(state: Any, given: Any) -> Any:
            (carried, failure), (step, active, starts, tables) = state, given
            slices = map(lax.dynamic_slice_in_dim, sliced, starts, windows)
            frame = body.frame(outer, tables, sizes)
            frame.failure, frame.steps = failure, (*outer.steps, step)
            results = body.trace(
                frame, [*[None] * lead, *carried, *slices, *captured], tables, sizes
            )
            following = []
            for at, (old, new) in enumerate(zip(carried, results, strict=False)):
                new = resize(new, old.shape)
                if at < layout.rowwise:
                    new = jnp.where(places(new.shape, 0) < active, new, jnp.zeros((), new.dtype))
                following.append(jnp.where(active < 0, old, new))
            failure = jnp.where(active < 0, failure, frame.failure)
            return (following, failure), results[layout.carried :]

        given = tables[0], tables[1], tables[2:lead], tables[lead:]
        (finals, outer.failure), stacks = lax.scan(
            run_step, (start, outer.failure), given, reverse=self.op.attrs["reverse"]
        )
        return finals, stacks

    def error(self, number: int, facts: Sequence[int], staged: Staged) -> LodflowError | None:
        if number not in self.checks:
            return None
        return self.body.error(number, [*facts[:2], *facts[3:]], staged.inner[self][facts[2]])
