"""Saving and loading variables as parameter files: one each, or one for all."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from lodflow.fluid.executor import Executor
from lodflow.fluid.io import _values
from lodflow_core import files
from lodflow_core.base import listed
from lodflow_core.errors import ArgumentError, CheckpointError, MissingFileError, api
from lodflow_core.files import warn
from lodflow_datasets import arguments
from lodflow_fluid.formats import folders
from lodflow_fluid.formats.models import PathLike
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.scope import global_scope

Predicate = Callable[[Variable], Any]


def as_folder(op_name: str, dirname: Any) -> Path:
    return Path() if dirname == "" else files.as_path(f"{op_name}: dirname", dirname)


def as_filename(label: str, filename: Any) -> str | None:
    return None if filename is None else os.fspath(files.as_path(label, filename))


def _chosen(op_name: str, program: Any, given: Any, predicate: Predicate | None) -> list[Variable]:
    program = _values.as_program(op_name, program)
    if given is not None:
        return _values.tensor_variables(_values.as_variables(f"{op_name}: vars", given, program))
    if predicate is not None:
        arguments.function(f"{op_name}: predicate", predicate)
    return _values.tensor_variables(filter(predicate, program.list_vars()))


def _refuse_empty_program(op_name: str, program: Any) -> None:
    """Refuse a program without any ops or variables. One that only lacks weights is fine."""
    if not _values.as_program(op_name, program).global_block().vars:
        raise CheckpointError(
            f"{op_name} found no variable, because the program is empty.",
            fix="pass the program that the network was built in, as main_program.",
        )


def _save(
    op_name: str,
    executor: Executor | None,
    dirname: Any,
    program: Any,
    variables: list[Variable],
    filename: Any,
) -> bytes | None:
    _values.check_executor(op_name, executor)
    in_memory = dirname is None and filename is None
    folder = Path() if in_memory else as_folder(op_name, dirname)
    filename = as_filename(f"{op_name}: filename", filename)
    if not variables:
        if global_scope().local_var_names():
            _refuse_empty_program(op_name, program)
        warn(f"{op_name} found no variable to save. Is main_program the program that has them?")
        return None
    tensors = _values.current_values(op_name, [variable.name for variable in variables])
    if in_memory:
        stream = io.BytesIO()
        folders.combined_writer(tensors)(stream)
        return stream.getvalue()
    folders.before_saving(folder)
    obsolete = folders.outdated_files(folder, tensors, filename)
    folders.write_files(folders.tensor_writers(folder, tensors, filename), folder, obsolete)
    return None


def refuse_other_names(
    op_name: str, source: object, saved: list[str], own: list[Variable], chosen: Collection[str]
) -> None:
    """Refuse a load that finds weights, but under none of the program's names."""
    names = [each.name for each in own if _values.is_parameter(each)] or [x.name for x in own]
    if not saved or not names or not set(saved).isdisjoint(names):
        return
    # A step counter keeps its name when the weights' names move on, and is then all that loads.
    patterns = {re.sub(r"\d+", "", name) for name in names}
    if not chosen or any(re.sub(r"\d+", "", name) in patterns for name in saved):
        raise CheckpointError(
            f"{op_name} would load nothing: no parameter of the program is in {source}.",
            f"The program has {listed(names, 4)}, and the saved names are {listed(saved, 4)}.",
            fix="build the network as it was saved, in the same order and under "
            "fluid.unique_name.guard().",
        )


def _refuse_other_files(op_name: str, folder: Path, program: Program, chosen: list[str]) -> None:
    saved = [name for name in folders.files_below(folder) if folders.is_tensor_file(folder / name)]
    if saved and not chosen:
        _refuse_empty_program(op_name, program)
    own = list(filter(_values.is_persistable, program.list_vars()))
    refuse_other_names(op_name, folder, saved, own, chosen)


def _refuse_missing_training_state(op_name: str, folder: Path, variables: list[Variable]) -> None:
    absent = [each for each in variables if not (folder / each.name).exists()]
    has_weights = any(map(_values.is_parameter, variables))
    if absent and has_weights and all(each.belong_to_optimizer for each in absent):
        raise MissingFileError(
            f"{op_name}: {folder} has the parameters, but lacks the optimizer's state "
            f"{listed([each.name for each in absent], 4)}.",
            fix="load the parameters alone with fluid.io.load_params. To resume training, save "
            "with save_persistables, from a program with the same optimizer.",
        )


def _load(
    op_name: str,
    executor: Executor | None,
    dirname: Any,
    program: Any,
    variables: list[Variable],
    filename: Any,
) -> None:
    _values.check_executor(op_name, executor)
    wanted = _values.expectations(variables)
    if dirname is None:
        if not isinstance(filename, bytes):
            raise ArgumentError(
                f"{op_name}: dirname is None, so filename must be the saved bytes themselves.",
                fix="name the folder, or pass what save_vars returned.",
            )
        _values.set_values(folders.read_combined(filename, wanted))
        return
    folder = folders.existing_folder(f"{op_name}: dirname", dirname)
    filename = as_filename(f"{op_name}: filename", filename)
    names = [each.name for each in variables]
    if not any(map(_values.is_parameter, variables)) and all((folder / x).exists() for x in names):
        _refuse_other_files(op_name, folder, _values.as_program(op_name, program), names)
    if not variables:
        warn(f"{op_name} found no variable to load from {folder}.")
    elif filename is None:
        _refuse_missing_training_state(op_name, folder, variables)
        _values.set_values(folders.read_separate(folder, wanted))
    else:
        _values.set_values(folders.read_combined(folder / filename, wanted))


@api
def save_vars(
    executor: Executor | None,
    dirname: PathLike | None,
    main_program: Program | None = None,
    vars: Iterable[Variable] | None = None,
    predicate: Predicate | None = None,
    filename: str | None = None,
) -> bytes | None:
    """Save `vars`, or else the variables of `main_program` that `predicate` accepts.

    Each gets a file of its name in `dirname`, or all go into `filename` there. With neither, the
    combined bytes are returned. Either every file is replaced or none is. A combined file
    also replaces the separate files of its variables, if they hold other values.
    """
    chosen = _chosen("save_vars", main_program, vars, predicate)
    return _save("save_vars", executor, dirname, main_program, chosen, filename)


@api
def save_params(
    executor: Executor | None,
    dirname: PathLike | None,
    main_program: Program | None = None,
    filename: str | None = None,
) -> bytes | None:
    """`save_vars` of the parameters, without the optimizer's state."""
    chosen = _chosen("save_params", main_program, None, _values.is_parameter)
    return _save("save_params", executor, dirname, main_program, chosen, filename)


@api
def save_persistables(
    executor: Executor | None,
    dirname: PathLike | None,
    main_program: Program | None = None,
    filename: str | None = None,
) -> bytes | None:
    """`save_vars` of all that training needs to go on: parameters, moments and counters."""
    chosen = _chosen("save_persistables", main_program, None, _values.is_persistable)
    return _save("save_persistables", executor, dirname, main_program, chosen, filename)


@api
def load_vars(
    executor: Executor | None,
    dirname: PathLike | None,
    main_program: Program | None = None,
    vars: Iterable[Variable] | None = None,
    predicate: Predicate | None = None,
    filename: str | bytes | None = None,
) -> None:
    """Load what `save_vars` saved into the current scope, after checking all of it.

    A combined file holds no names, so it must be loaded with the variables that it was saved from.
    """
    if dirname is not None:  # the predicate may ask which files exist
        folders.existing_folder("load_vars: dirname", dirname)
    chosen = _chosen("load_vars", main_program, vars, predicate)
    _load("load_vars", executor, dirname, main_program, chosen, filename)


@api
def load_params(
    executor: Executor | None,
    dirname: PathLike | None,
    main_program: Program | None = None,
    filename: str | bytes | None = None,
) -> None:
    """`load_vars` of the parameters."""
    chosen = _chosen("load_params", main_program, None, _values.is_parameter)
    _load("load_params", executor, dirname, main_program, chosen, filename)


@api
def load_persistables(
    executor: Executor | None,
    dirname: PathLike | None,
    main_program: Program | None = None,
    filename: str | bytes | None = None,
) -> None:
    """`load_vars` of the parameters, the optimizer's state and other persistable variables."""
    chosen = _chosen("load_persistables", main_program, None, _values.is_persistable)
    _load("load_persistables", executor, dirname, main_program, chosen, filename)
