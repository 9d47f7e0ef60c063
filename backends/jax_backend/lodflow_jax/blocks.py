"""A block in two phases: staging on the host for every call, and tracing for every compilation.

Staging turns sizes and LoDs into a flat list of tables, and measures the sizes to be padded. For a
scan it does so for every step, and stacks the steps' tables.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np

from lodflow_core.backend import Backend
from lodflow_core.compiler import (
    CONSTANT,
    Block,
    Kind,
    Op,
    Scalar,
    Symbol,
    Tensor,
    Value,
    as_tuple,
    blame,
    split_gradient_inputs,
)
from lodflow_core.errors import LodflowError
from lodflow_jax.calls import Call, Frame
from lodflow_jax.padding import Array, resize
from lodflow_jax.tables import Table

HostValues = dict[Value, Any]


@dataclass
class Staged:
    """The result of staging one call of a block."""

    tables: list[np.ndarray] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    host: HostValues = field(default_factory=dict)
    inner: dict[Any, Any] = field(default_factory=dict)  # by step: what its sub-blocks staged


def lookup(values: dict[Value, Any], value: Any) -> Any:
    """The entry for `value`, or None if it has none. A literal is returned as it is."""
    return values.get(value) if isinstance(value, Value) else value


class Step:
    """One op of a block that XLA runs."""

    forms: Sequence[Table] = ()
    size_labels: Sequence[str] = ()
    depth = 0  # how deep scans nest in it

    def __init__(self, op: Op) -> None:
        self.op = op
        self.check_number = -1

    def stage(self, staged: Staged) -> None:
        """Append one table for each of `forms`, and one size for each of `size_labels`."""

    def trace(self, call: Call, inputs: list[Any], padded_sizes: Iterator[int]) -> Sequence[Any]:
        """Trace the op and return its outputs. This default handles constants and views."""
        return [self.op.attrs["value"] if self.op.definition is CONSTANT else inputs[0]]

    def error(self, number: int, facts: Sequence[int], staged: Staged) -> LodflowError | None:
        """The error of check `number`, if it is this op's. `facts` are the rest of a failure."""
        return None


class KernelStep(Step):
    def __init__(self, op: Op, backend: Backend, checks: Iterator[int]) -> None:
        super().__init__(op)
        kernel = backend.find(op.definition, op.inputs, op.attrs)
        assert kernel is not None
        self.kernel, self.attrs = kernel, dict(op.attrs)
        self.needs = self.attrs.pop("needs") if op.definition.forward_op else None
        self.maker = getattr(kernel.run, "tables", None)
        self.forms = self.maker.forms(op) if self.maker else ()
        self.check_number = -1 if op.outputs else next(checks)

    def stage(self, staged: Staged) -> None:
        if self.maker and self.forms:
            inputs = [lookup(staged.host, value) for value in self.op.inputs]
            inputs = (
                inputs if self.needs is None else split_gradient_inputs(inputs, len(self.needs))[1]
            )
            staged.tables += self.maker.make(*inputs, **self.attrs)

    def trace(self, call: Call, inputs: list[Any], padded_sizes: Iterator[int]) -> Sequence[Any]:
        if self.needs is not None:
            assert self.kernel.gradient is not None
            groups = split_gradient_inputs(inputs, len(self.needs))
            found = self.kernel.gradient(call, *groups, self.needs, **self.attrs)
            return [each for each, needed in zip(found, self.needs, strict=False) if needed]
        # XLA itself drops what was saved for a gradient that is never taken.
        saving = {"save": True} if self.op.definition.gradient_op else {}
        return as_tuple(self.kernel.run(call, *inputs, **self.attrs, **saving))

    def error(self, number: int, facts: Sequence[int], staged: Staged) -> LodflowError | None:
        if number != self.check_number:
            return None
        ids, _, limit, lod = self.op.inputs
        shape = tuple(lookup(staged.host, size) for size in ids.shape)
        limit, lod = lookup(staged.host, limit), lookup(staged.host, lod)
        error = self.attrs["report"].error(facts[0], facts[1], shape, limit, lod)
        error.built_at(self.op.site)
        return error


def _size_labels(block: Block, tensors: Sequence[Tensor]) -> dict[Scalar, str]:
    made_by = {output: op for op in block.ops for output in op.outputs}
    labels: dict[Scalar, str] = {}
    for x in tensors:
        op = made_by.get(x)
        owner = f"the input {x.name!r}" if x.name else "an input"
        if op is not None:
            owner = f"a tensor made at {op.site.place}" if op.site else "the result"
        for axis, size in enumerate(x.shape):
            if isinstance(size, Scalar):
                labels.setdefault(size, f"axis {axis} of {owner}")
    return labels


class StagedBlock:
    """A block that can be staged and traced."""

    def __init__(self, block: Block, steps: Sequence[Step]) -> None:
        self.block, self.steps = block, steps
        self.host_ops = [op for op in block.ops if op.definition.kind is Kind.HOST]
        values = [*block.inputs, *(output for step in steps for output in step.op.outputs)]
        labels = _size_labels(block, [x for x in values if isinstance(x, Tensor)])
        self.dims = list(labels)
        used = [*labels, *(x for step in steps for x in step.op.inputs if isinstance(x, Scalar))]
        scalars = dict.fromkeys(used)
        self.whole = [x for x in scalars if x.kind is not float]
        self.fractions = [x for x in scalars if x.kind is float]
        self.forms = [Table("integers", 1, 0, np.int64), Table("numbers", 1, 0, np.float64)]
        self.forms += [form for step in steps for form in step.forms]
        self.size_labels = [
            *labels.values(),
            *(label for step in steps for label in step.size_labels),
        ]
        self.depth = max((step.depth for step in steps), default=0)

    def stage(self, arguments: Sequence[Any]) -> Staged:
        pairs = zip(self.block.inputs, arguments, strict=True)
        host: HostValues = {param: value for param, value in pairs if isinstance(param, Symbol)}
        for op in self.host_ops:
            try:
                result = op.definition.rule(*(lookup(host, value) for value in op.inputs))
            except Exception as error:
                blame(error, op)
                raise
            host.update(
                zip(
                    op.outputs, (result,) if len(op.outputs) == 1 else as_tuple(result), strict=True
                )
            )
        tables = [
            np.array([host[x] for x in self.whole], np.int64),
            np.array([host[x] for x in self.fractions]),
        ]
        staged = Staged(tables, [host[dim] for dim in self.dims], host)
        for step in self.steps:
            step.stage(staged)
        return staged

    def blank(self) -> Staged:
        """Empty tables and zero sizes, for a call that never happens."""
        tables = [np.zeros((0,) * form.rank, form.dtype) for form in self.forms]
        return Staged(tables, [0] * len(self.size_labels))

    def frame(self, outer: Frame, tables: Sequence[Array], padded_sizes: Sequence[int]) -> Frame:
        numbers = {}
        for scalars, table in ((self.whole, tables[0]), (self.fractions, tables[1])):
            table = resize(table, (len(scalars),))
            numbers.update({scalar: table[at] for at, scalar in enumerate(scalars)})
        return Frame(
            dict(zip(self.dims, padded_sizes, strict=False)),
            numbers,
            outer.failure,
            outer.steps,
            outer.precision,
        )

    def trace(
        self,
        frame: Frame,
        arguments: Sequence[Any],
        tables: Sequence[Array],
        padded_sizes: Sequence[int],
        gated: Sequence[Op] = (),
    ) -> list[Any]:
        """The block's results. The `gated` ops are told whether a check has failed."""
        values: dict[Value, Any] = dict(frame.numbers)  # type: ignore[arg-type]

        def store(value: Any, data: Any) -> None:
            if isinstance(value, Tensor):
                values[value] = resize(
                    jnp.asarray(data, value.dtype), frame.padded_shape(value.shape)
                )
            elif not isinstance(value, Symbol):
                values[value] = data

        for param, data in zip(self.block.inputs, arguments, strict=True):
            store(param, data)
        remaining_tables, remaining_padded_sizes = (
            iter(tables[2:]),
            iter(padded_sizes[len(self.dims) :]),
        )
        for step in self.steps:
            call = Call(
                step.op, frame, list(islice(remaining_tables, len(step.forms))), step.check_number
            )
            if step.op in gated:
                call.failed = frame.failure[0] >= 0
            outputs = step.trace(
                call, [lookup(values, x) for x in step.op.inputs], remaining_padded_sizes
            )
            for output, data in zip(step.op.outputs, outputs, strict=True):
                store(output, data)
        return [values[result] for result in self.block.results]

    def error(self, number: int, facts: Sequence[int], staged: Staged) -> LodflowError | None:
        errors = (step.error(number, facts, staged) for step in self.steps)
        return next((error for error in errors if error is not None), None)
