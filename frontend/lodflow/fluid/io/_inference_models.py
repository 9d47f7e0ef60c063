"""Inference models: a pruned program with feed and fetch ops, and its weights."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lodflow.fluid.executor import Executor
from lodflow.fluid.io import _values
from lodflow.fluid.io._variables import as_filename, as_folder
from lodflow_core.base import flag, listed
from lodflow_core.errors import ArgumentError, CheckpointError, api
from lodflow_datasets import arguments
from lodflow_fluid import unique_name
from lodflow_fluid.execution import shared_names
from lodflow_fluid.formats import folders, models, programs
from lodflow_fluid.formats.models import MODEL_FILE, PathLike
from lodflow_fluid.formats.programs import OpRecord, ProgramRecord, VariableRecord
from lodflow_fluid.formats.tensors import StoredTensor
from lodflow_fluid.graph import serialization
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.scope import Scope, global_scope
from lodflow_fluid.var_types import VarType

_ENDS = {"feed": "FEED_MINIBATCH", "fetch": "FETCH_LIST"}


def _unset_reads(record: ProgramRecord) -> list[str]:
    """The tensors of block 0 that are read, but that no op, feed or file gives a value."""
    written = {name for op in record.all_ops() for name in op.writes}
    read = dict.fromkeys(name for op in record.all_ops() for name in op.reads)
    outer = record.blocks[0].variables
    unset = [outer[name] for name in read if name in outer and name not in written]
    return [each.name for each in unset if each.kind == "LOD_TENSOR" and not each.persistable]


def _refuse_gradients(subject: object, names: Sequence[str]) -> None:
    if gradients := [name for name in names if serialization.GRADIENT_MARK in name]:
        raise CheckpointError(
            f"{subject} needs the gradient {listed(gradients, 3)}, but gradient ops are neither "
            "written to files nor run from them.",
            fix="save the forward part, and call fluid.gradients on the loaded program.",
        )


def _result_name(record: ProgramRecord, column: int, target: VariableRecord) -> str:
    """Pass a target through the identity op whose output Fluid's users know by name."""
    block = record.blocks[0]
    if target.kind != "LOD_TENSOR" or target.dtype in ("bool", "float16"):
        return target.name  # Fluid cannot scale it
    name = target.name
    while name in block.variables:
        name = unique_name.generate(f"save_infer_model/scale_{column}.tmp")
    block.variables[name] = VariableRecord(
        name, dtype=target.dtype, shape=target.shape, lod_level=target.lod_level
    )
    block.ops.append(OpRecord("scale", {"X": [target.name]}, {"Out": [name]}))
    return name


def _exported(program: Program, feeds: list[Variable], targets: list[Variable]) -> ProgramRecord:
    forward = program.clone(for_test=True)
    kept = forward.global_block()
    _refuse_gradients("The model", [target.name for target in targets])
    for index in reversed(range(len(kept.ops))):
        if kept.ops[index].type in _ENDS:
            kept._remove_op(index)
    pruned = forward._prune_with_input([x.name for x in feeds], [kept.var(x.name) for x in targets])
    record = serialization.to_record(pruned._inference_optimize(prune_read_op=True))
    record = serialization.without_training(record)
    block = record.blocks[0]
    for variable in (*feeds, *targets):
        block.variables.setdefault(variable.name, serialization.variable_record(variable))
    for holder, kind in _ENDS.items():
        if holder in block.variables and block.variables[holder].kind != kind:
            raise ArgumentError(
                f"A variable is named {holder!r}, which Fluid's files reserve.", fix="rename it."
            )
        block.variables[holder] = VariableRecord(holder, kind, persistable=True)
    for column, variable in enumerate(feeds):
        block.variables[variable.name].persistable = False
        feed = OpRecord("feed", {"X": ["feed"]}, {"Out": [variable.name]}, {"col": column})
        block.ops.insert(0, feed)
    results = [_result_name(record, at, block.variables[x.name]) for at, x in enumerate(targets)]
    for column, name in enumerate(results):
        block.ops.append(OpRecord("fetch", {"X": [name]}, {"Out": ["fetch"]}, {"col": column}))
    _drop_unused_variables(record)
    if unset := _unset_reads(record):
        _refuse_gradients("The model", unset)
        raise ArgumentError(
            f"save_inference_model: the targets depend on {listed(unset, 6)}, which "
            "feeded_var_names lacks.",
            fix="add those names, or save a target that does not need them, such as the "
            "prediction instead of the loss.",
        )
    return record


def _drop_unused_variables(record: ProgramRecord) -> None:
    used = {name for op in record.all_ops() for name in op.reads + op.writes}
    for block in record.blocks:
        kept = block.variables.items()
        block.variables = {name: x for name, x in kept if name in used or not x.has_file}


def _weights(record: ProgramRecord) -> dict[str, StoredTensor]:
    """The current values of the persistable variables, whose declarations are made to match."""
    for loose in models.expectations(record.stored_variables(), record.all_ops()):
        if loose.dtype is None and not _values.has_value(loose.name):  # a result, not yet computed
            for block in record.blocks:
                block.variables.get(loose.name, loose).persistable = False
    variables = record.stored_variables()
    tensors = _values.current_values("save_inference_model", [each.name for each in variables])
    for variable in variables:
        array = tensors[variable.name].array
        if -1 not in variable.shape:
            variable.dtype, variable.shape = array.dtype, array.shape
    return tensors


def _own_variables(label: str, given: Any, program: Program) -> list[Variable]:
    """Look the variables up by name in `program`, since those given may belong to a clone."""
    return _values.as_variables(
        label, [each.name for each in _values.as_variables(label, given, program)], program
    )


def _base_name(label: str, filename: Any) -> str | None:
    name = as_filename(label, filename)
    return None if name is None else os.path.basename(name)


@api
def save_inference_model(
    dirname: PathLike,
    feeded_var_names: Sequence[str] | str,
    target_vars: Sequence[Variable] | Variable,
    executor: Executor | None,
    main_program: Program | None = None,
    model_filename: str | None = None,
    params_filename: str | None = None,
    export_for_deployment: bool = True,
    program_only: bool = False,
) -> list[str]:
    """Save the part of the program that computes `target_vars` from the feeds, with its weights.

    Returns the names of the saved model's outputs. Without `export_for_deployment` the program is
    not pruned, and its file gets the suffix `.main_program`.
    """
    op_name = "save_inference_model"
    folder, program = as_folder(op_name, dirname), _values.as_program(op_name, main_program)
    _values.check_executor(op_name, executor)
    model_name = _base_name(f"{op_name}: model_filename", model_filename) or MODEL_FILE
    params_name = _base_name(f"{op_name}: params_filename", params_filename)
    feeds = _own_variables(f"{op_name}: feeded_var_names", feeded_var_names, program)
    targets = _own_variables(f"{op_name}: target_vars", target_vars, program)
    if not targets:
        raise ArgumentError(f"{op_name}: target_vars is empty.", fix="name the model's outputs.")
    if flag(op_name, "export_for_deployment", export_for_deployment):
        record = _exported(program, feeds, targets)
        results = record.fetches
    else:
        record = serialization.without_training(serialization.to_record(program))
        outer = record.blocks[0].variables
        results = [_result_name(record, at, outer[x.name]) for at, x in enumerate(targets)]
        model_name += ".main_program"
    writers, obsolete = [], []
    if not flag(op_name, "program_only", program_only) and (tensors := _weights(record)):
        writers = folders.tensor_writers(folder, tensors, params_name)
        folders.before_saving(folder)
        if params_name is None:
            obsolete = models.outdated_combined_file(folder / model_name, tensors)
        else:
            obsolete = folders.outdated_files(folder, tensors, params_name)
    description = programs.serialize_program(record)
    writers.append((folder / model_name, lambda stream: stream.write(description)))
    folders.write_files(writers, folder, obsolete)
    return results


def _source_name(model: Path | bytes, weights: Path | bytes | None) -> str:
    """Tells models apart. Loading one again from the same place is an update of it."""
    place = model if weights is None else weights
    return os.path.abspath(place) if isinstance(place, Path) else f"bytes {zlib.crc32(place):08x}"


def load_model(
    model: Path | bytes, weights: Path | bytes | None, scope: Scope | None = None
) -> tuple[Program, ProgramRecord]:
    """Build a saved program and put its weights in `scope`, once everything has been checked.

    `weights` is a combined file or its bytes, or None for one file each beside the program.
    """
    record = models.read_program(model)
    program = runnable(record, folders.label(model))
    wanted = models.expectations(record.stored_variables(), record.all_ops())
    tensors: Mapping[str, StoredTensor] = {}
    if wanted and weights is not None:
        tensors = folders.read_combined(weights, wanted)
    elif wanted and isinstance(model, Path):
        tensors = folders.read_separate(model.parent, wanted)
    elif wanted:
        raise ArgumentError(
            "The program was given as bytes, but its weights were not.",
            fix="pass the bytes of the combined parameter file too.",
        )
    scope = global_scope() if scope is None else scope
    program._source = source = _source_name(model, weights)
    with shared_names.writing(scope, tensors, f"the model from {source}", source):
        _values.set_values(tensors, scope, is_model=True)
    scope._models[source] = frozenset(tensors)
    scope._overwritten.pop(source, None)
    return program, record


def runnable(record: ProgramRecord, source: object) -> Program:
    _refuse_gradients(source, _unset_reads(serialization.without_training(record)))
    return serialization.from_record(Program(), record, source)


def program_file(folder: Path, name: str | None) -> Path:
    if name is None and not (folder / MODEL_FILE).exists():
        raise models.no_program(folder)
    return folder / (name or MODEL_FILE)


@api
def load_inference_model(
    dirname: PathLike | None,
    executor: Executor | None,
    model_filename: str | bytes | None = None,
    params_filename: str | bytes | None = None,
    pserver_endpoints: Sequence[str] | None = None,
) -> list[Any]:
    """Return `[program, feed names, fetch variables]`, and load the weights into the scope.

    With `dirname=None`, the two filenames are the files' contents.
    """
    op_name = "load_inference_model"
    _values.check_executor(op_name, executor)
    arguments.unsupported(op_name, pserver_endpoints=pserver_endpoints or None)
    if dirname is None:
        if not isinstance(model_filename, bytes) or not isinstance(params_filename, bytes | None):
            raise ArgumentError(
                f"{op_name}: dirname is None, so the filenames must be the files' bytes.",
                fix="name the model's folder.",
            )
        program, record = load_model(model_filename, params_filename)
    else:
        folder = folders.existing_folder(f"{op_name}: dirname", dirname)
        model = program_file(folder, _base_name(f"{op_name}: model_filename", model_filename))
        params_name = _base_name(f"{op_name}: params_filename", params_filename)
        program, record = load_model(model, None if params_name is None else folder / params_name)
    return [program, record.feeds, [program.global_block().var(name) for name in record.fetches]]


@api
def prepend_feed_ops(
    inference_program: Program, feed_target_names: Sequence[str], feed_holder_name: str = "feed"
) -> None:
    """Put a `feed` op for each name at the start of a program."""
    block = inference_program.global_block()
    fed = _values.as_variables("prepend_feed_ops", feed_target_names, inference_program)
    holder = block.create_var(name=feed_holder_name, type=VarType.FEED_MINIBATCH, persistable=True)
    for column, variable in enumerate(fed):
        block._prepend_op("feed", {"X": [holder]}, {"Out": [variable]}, {"col": column})


@api
def append_fetch_ops(
    inference_program: Program, fetch_target_names: Sequence[str], fetch_holder_name: str = "fetch"
) -> None:
    """Put a `fetch` op for each name at the end of a program."""
    block = inference_program.global_block()
    fetched = _values.as_variables("append_fetch_ops", fetch_target_names, inference_program)
    holder = block.create_var(name=fetch_holder_name, type=VarType.FETCH_LIST, persistable=True)
    for column, variable in enumerate(fetched):
        block.append_op("fetch", {"X": [variable]}, {"Out": [holder]}, {"col": column})
