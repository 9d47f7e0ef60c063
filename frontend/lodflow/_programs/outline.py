"""What a model's file holds, in one form for saved programs, Fluid's models and bare weights."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lodflow._programs import opening
from lodflow._programs.contents import Contents, Slot, leaves_of
from lodflow._programs.loaded import describe
from lodflow._tensor_files import CHECKPOINT, PROGRAM, read_arrays
from lodflow_core.errors import LodflowError, plural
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
class Outline:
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


def _of_program(contents: Contents) -> Outline:
    fresh = (f"\0{number}" for number in itertools.count())
    params = iter(contents.block.inputs)
    names: dict[Value, str] = {}
    for each in contents.inputs:
        names.update((next(params), next(fresh)) for _ in each.parts[:-1])  # its sizes and LoD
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
    return Outline(
        f"lodflow program, version {PROGRAM.version}",
        {name: x.numpy() for name, x in contents.variables.items() if x is not random_state.STATE},
        {str(each.tensor.name): describe(each.known) for each in contents.inputs},
        outputs,
        steps,
    )


def _of_fluid_model(model: Any) -> Outline:
    from lodflow.fluid import op_table

    program = model.program

    def declared(name: str) -> str:
        found = program.blocks[0].variables.get(name)
        if found is None:
            return "not declared"
        sizes = ", ".join("?" if size < 0 else str(size) for size in found.shape)
        levels = f", {plural(found.lod_level, 'LoD level')}" if found.lod_level else ""
        return f"{found.dtype or found.kind}[{sizes}]{levels}"

    seen = set()

    def steps(index: int) -> list[Step]:
        if index in seen:  # a block that several ops run is shown once
            return []
        seen.add(index)
        return [
            Step(op.type, list(op.reads), list(op.writes), [*map(steps, op.sub_blocks)])
            for op in program.blocks[index].ops
            if op.type not in ("feed", "fetch")
        ]

    try:
        weights, problem = model.read_weights(), None
    except LodflowError as error:
        weights, problem = {each.name: each for each in model.parameters}, error
    types = {op.type for op in program.all_ops()} - {"feed", "fetch"}
    return Outline(
        f"Fluid model, written by {program.writer}",
        weights,
        {name: declared(name) for name in model.feeds},
        {name: declared(name) for name in model.fetches},
        steps(0),
        frozenset(itertools.filterfalse(op_table.is_known, types)),
        problem,
    )


def outline_of(path: Path, model_filename: str | None, params_filename: str | None) -> Outline:
    """Read and verify the whole model at `path`."""
    has_names = model_filename is not None or params_filename is not None
    if opening.is_safetensors(path) and not has_names:
        arrays, about = read_arrays(path, PROGRAM)
        if about.get("format") == PROGRAM.name:
            return _of_program(opening.read_contents(path))
        if about.get("format") == CHECKPOINT.name:
            kind = f"lodflow checkpoint, version {CHECKPOINT.version}"
            return Outline(kind, CHECKPOINT.read(path)[0])
        return Outline("safetensors weights", arrays)
    from lodflow.fluid import formats

    if has_names or formats.has_program(path):
        return _of_fluid_model(formats.read_model(path, model_filename, params_filename))
    return Outline("Fluid weights", formats.read_weights(path))
