"""Fluid's files as a `ModelFormat`, for `lodflow.io.load_program` and the command line."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lodflow._programs.summary import Step, Summary
from lodflow.fluid._inference.models import LoadedModel
from lodflow_core.base import context
from lodflow_core.errors import CheckpointError, LodflowError, TraceError, api, plural
from lodflow_core.tensor import Tensor
from lodflow_fluid import formats, op_table

_WEIGHT_SUFFIXES = (".pdparams", ".pdopt")


class LoadedFluidModel(LoadedModel):
    """Call it with its inputs, in order or by name. It returns a list of tensors."""

    @api
    def __call__(self, /, *inputs: Any, **named: Any) -> list[Tensor]:
        if context.builder is not None:
            raise TraceError(
                "A Fluid model cannot be part of a compiled function or a saved program.",
                fix="call it outside and pass its results in; it is compiled already.",
            )
        return super().__call__(*inputs, **named)

    @property
    def input_names(self) -> list[str]:
        return list(self.feed_names)

    @property
    def output_names(self) -> list[str]:
        return list(self.fetch_names)

    @property
    def weights(self) -> dict[str, Tensor]:
        holders = {name: self.scope.var(name).get_tensor() for name in self.scope.local_var_names()}
        return {name: each.tensor() for name, each in holders.items() if each._is_initialized()}


def recognizes(path: Path) -> bool:
    return path.suffix in _WEIGHT_SUFFIXES or formats.is_fluid_path(path)


def load(path: Path, model_filename: str | None, params_filename: str | None) -> LoadedFluidModel:
    if path.suffix in _WEIGHT_SUFFIXES:
        raise CheckpointError(
            f"{path} holds weights only, and no program.",
            fix="build the model, and load them with fluid.load or fluid.load_dygraph.",
        )
    return LoadedFluidModel(path, model_filename, params_filename)


def summarize(path: Path, model_filename: str | None, params_filename: str | None) -> Summary:
    if model_filename is not None or params_filename is not None or formats.has_program(path):
        return _summary_of(formats.read_model(path, model_filename, params_filename))
    return Summary("Fluid weights", formats.read_weights(path))


def _summary_of(model: formats.SavedModel) -> Summary:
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

    weights: Mapping[str, Any]
    try:
        weights, problem = model.read_weights(), None
    except LodflowError as error:
        weights, problem = {each.name: each for each in model.parameters}, error
    types = {op.type for op in program.all_ops()} - {"feed", "fetch"}
    return Summary(
        f"Fluid model, written by {program.writer}",
        weights,
        {name: declared(name) for name in model.feeds},
        {name: declared(name) for name in model.fetches},
        steps(0),
        frozenset(itertools.filterfalse(op_table.is_known, types)),
        problem,
    )
