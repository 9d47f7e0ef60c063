"""What a model's file holds, in one form for saved programs, Fluid's models and bare weights."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lodflow._programs.contents import Contents, Slot, leaves_of
from lodflow._programs.loaded_program import describe
from lodflow._tensor_files import PROGRAM
from lodflow_core.errors import LodflowError
from lodflow_core.ir import Block, Kind, Value
from lodflow_core.primitives import random_state


@dataclass
class Step:
    """One op. `reads` and `writes` are names; a later write to a name replaces the earlier one."""

    op: str
    reads: list[str]
    writes: list[str]
    blocks: list[list[Step]] = field(default_factory=list)
    is_bookkeeping: bool = False  # it computes sizes, checks or relabels, and is not drawn


@dataclass
class Summary:
    format: str
    weights: Mapping[str, Any]  # arrays; only their declarations if there is a `problem`
    inputs: dict[str, str] = field(default_factory=dict)  # a name and its type
    outputs: dict[str, str] = field(default_factory=dict)
    steps: list[Step] | None = None
    unknown_ops: frozenset[str] = frozenset()
    problem: LodflowError | None = None  # why the weights cannot be read


def all_steps(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks:
            yield from all_steps(block)


def _steps(block: Block, names: dict[Value, str], fresh: Iterator[str]) -> list[Step]:
    steps = []
    for op in block.ops:
        names.update(zip(op.outputs, fresh, strict=False))
        reads = [names[x] for x in op.inputs if isinstance(x, Value)]
        step = Step(op.definition.name, reads, [names[x] for x in op.outputs])
        step.is_bookkeeping = op.definition.kind is Kind.HOST or not op.outputs
        step.is_bookkeeping |= step.op in ("view", "stop_gradient", "constant", "from_host")
        outer = op.inputs[len(op.inputs) - sum(len(each.captured) for each in op.blocks()) :]
        captured = iter(outer)
        for inner in op.blocks():
            names.update(zip(inner.params, fresh, strict=False))
            for value, source in zip(inner.captured, captured, strict=False):
                names[value] = names[source] if isinstance(source, Value) else next(fresh)
            step.blocks.append(_steps(inner, names, fresh))
        steps.append(step)
    return steps


def of_program(contents: Contents) -> Summary:
    fresh = (f"\0{number}" for number in itertools.count())
    params = iter(contents.block.inputs)
    names: dict[Value, str] = {}
    for each in contents.inputs:
        names.update((next(params), next(fresh)) for _ in each.flat_args[:-1])  # its sizes and LoD
        names[next(params)] = str(each.tensor.name)
    names.update(zip(params, contents.variables, strict=True))
    steps = _steps(contents.block, names, fresh)
    outputs = {}
    for path, slot in leaves_of(contents.returned, "result"):
        if isinstance(slot, Slot):
            result = contents.results[slot.index]
            outputs[path] = describe(result)
            source = [names[result]] if isinstance(result, Value) else []
            steps.append(Step("", source, [path], is_bookkeeping=True))
    return Summary(
        f"lodflow program, version {PROGRAM.version}",
        {name: x.numpy() for name, x in contents.variables.items() if x is not random_state.STATE},
        {str(each.tensor.name): describe(each.spec) for each in contents.inputs},
        outputs,
        steps,
    )
