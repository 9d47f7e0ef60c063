"""A program's whole state as `.pdparams`, `.pdopt` and `.pdmodel`, or as a dict of arrays."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lodflow.fluid.executor import Executor
from lodflow.fluid.io import _values
from lodflow.fluid.io._variables import refuse_other_names
from lodflow_core import files
from lodflow_core.base import listed, nearest, shorten
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    MissingFileError,
    api,
)
from lodflow_core.files import warn
from lodflow_fluid.formats import folders, models, pickles
from lodflow_fluid.formats.models import OPTIMIZER, PARAMETERS, PROGRAM, PathLike
from lodflow_fluid.formats.programs import VariableRecord
from lodflow_fluid.formats.tensors import StoredTensor, describe
from lodflow_fluid.graph import serialization
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable


def prefix_of(op_name: str, model_path: Any, *, saving: bool) -> str:
    """The path that the suffixes are added to. For loading, it may have one of them already."""
    files.as_path(f"{op_name}: model_path", model_path)
    spelled: str = os.fspath(model_path)
    if saving and not os.path.basename(spelled):
        raise ArgumentError(
            f"{op_name}: {spelled!r} names a folder, but the start of a file's name is needed.",
            fix=f"pass {os.path.join(spelled, 'model')!r}; the suffixes are added.",
        )
    if saving:
        return spelled
    start, suffix = os.path.splitext(spelled)
    prefix = start if suffix in (PARAMETERS, OPTIMIZER, PROGRAM) else spelled
    return str(files.settled(Path(prefix + PARAMETERS))).removesuffix(PARAMETERS)


def state_writer(path: str, state: Mapping[str, Any]) -> tuple[Path, folders.Writer]:
    return Path(path), functools.partial(pickles.write_state, state=state)


def _persistables(program: Program) -> list[Variable]:
    chosen = (x for x in program.list_vars() if x.persistable and not x.need_check_feed)
    return _values.tensor_variables(chosen)


@api
def save(program: Program, model_path: PathLike) -> None:
    """Write the parameters to `.pdparams`, other state to `.pdopt` and the program to `.pdmodel`.

    The suffixes are added to `model_path`. The `.pdmodel` holds the forward ops only.
    """
    program, prefix = (
        _values.as_program("save", program),
        prefix_of("save", model_path, saving=True),
    )
    variables = _persistables(program)
    tensors = _values.current_values("save", [variable.name for variable in variables])
    parameters = {x.name: tensors[x.name].array for x in variables if _values.is_parameter(x)}
    others = {name: tensor.array for name, tensor in tensors.items() if name not in parameters}
    description = serialization.serialize(program)
    folders.write_files(
        [
            (Path(prefix + PROGRAM), lambda stream: stream.write(description)),
            state_writer(prefix + OPTIMIZER, others),
            state_writer(prefix + PARAMETERS, parameters),
        ]
    )


def _checked(variable: VariableRecord, value: Any, source: object) -> StoredTensor:
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise CheckpointError(
            f"{variable.name!r} is {shorten(value)} in {source}, not an array of numbers.",
            fix=f"give it an array of {describe(variable.dtype, variable.shape)}.",
        )
    folders.check_fit(variable, StoredTensor(array), source)
    return StoredTensor(array)


def _read_pickles(prefix: str) -> dict[Path, dict[str, Any]]:
    paths = [Path(prefix + suffix) for suffix in (PARAMETERS, OPTIMIZER)]
    return {path: models.read_state(path) for path in paths if path.exists()}


def _from_pickles(prefix: str, variables: list[Variable]) -> dict[str, StoredTensor]:
    states = _read_pickles(prefix)
    homes = {name: path for path, state in reversed(states.items()) for name in state}
    if missing := [variable for variable in variables if variable.name not in homes]:
        first = serialization.variable_record(missing[0])
        is_parameter = _values.is_parameter(missing[0])
        path = Path(prefix + (PARAMETERS if is_parameter else OPTIMIZER))
        kind = CheckpointError if path in states else MissingFileError
        raise kind(
            f"{path} {'lacks' if path in states else 'does not exist, and should hold'} "
            f"{first.name!r}, which is {describe(first.dtype, first.shape)} in the program.",
            f"Also missing: {listed([x.name for x in missing[1:]], 6)}." if missing[1:] else "",
            f"The saved names are {listed(homes, 6)}." if is_parameter and homes else "",
            fix=folders.SAME_NETWORK
            if is_parameter
            else "to load the parameters alone, use "
            "fluid.set_program_state(program, fluid.load_program_state(path)).",
        )
    return {
        each.name: _checked(each, states[homes[each.name]][each.name], homes[each.name])
        for each in _values.expectations(variables)
    }


def _from_folder(folder: Path, variables: list[Variable]) -> dict[str, StoredTensor]:
    present = set(folders.files_below(folder)) - {models.MODEL_FILE}
    found = [variable for variable in variables if variable.name in present]
    # With no file at all, reading them anyway gives the error that lists what is missing.
    tensors = folders.read_separate(folder, _values.expectations(found or variables))
    if absent := [x.name for x in variables if _values.is_parameter(x) and x.name not in present]:
        warn(
            f"{folder} has no file for these parameters, which stay as they are: {listed(absent)}."
        )
    if unused := sorted(present - set(tensors)):
        warn(f"These files in {folder} belong to no variable of the program: {listed(unused)}.")
    return tensors


def _listed_variables(op_name: str, var_list: Any, program: Program | None) -> list[VariableRecord]:
    given = _values.as_variables(
        f"{op_name}: var_list", var_list, _values.as_program(op_name, program)
    )
    return _values.expectations(_values.tensor_variables(given))


def _from_combined(
    op_name: str, path: Path, var_list: Any, program: Program | None
) -> dict[str, StoredTensor]:
    if not path.exists():
        stems = [x.stem for x in path.parent.glob(f"*{PARAMETERS}")]
        raise MissingFileError(
            f"Neither {path} nor a {PARAMETERS} file of that name exists.",
            nearest(path.name, stems),
            fix="pass the path that was given to fluid.save, or a folder of parameter files.",
        )
    if var_list is None:
        raise ArgumentError(
            f"{op_name}: {path} is not a {PARAMETERS} file or a folder, and a combined file holds "
            "no names.",
            fix="pass the variables that it was saved from, as var_list.",
        )
    return folders.read_combined(path, _listed_variables(op_name, var_list, program))


@api
def load(
    program: Program,
    model_path: PathLike,
    executor: Executor | None = None,
    var_list: Iterable[Variable] | None = None,
) -> None:
    """Load the state of `program` into the current scope, after checking all of it.

    `model_path` is what `save` was given, a folder of parameter files, or a combined file. Only the
    last holds no names, and `var_list` gives the variables that it was saved from.
    """
    program, prefix = (
        _values.as_program("load", program),
        prefix_of("load", model_path, saving=False),
    )
    _values.check_executor("load", executor)
    if folders.is_file(Path(prefix + PARAMETERS)):
        tensors = _from_pickles(prefix, _persistables(program))
    elif os.path.isdir(model_path):
        tensors = _from_folder(files.settled(Path(model_path)), _persistables(program))
    else:
        tensors = _from_combined("load", files.settled(Path(model_path)), var_list, program)
    _values.set_values(tensors)


@api
def load_program_state(
    model_path: PathLike, var_list: Iterable[Variable] | None = None
) -> dict[str, Any]:
    """Read what `load` reads, as a dict of arrays.

    `var_list` chooses among the files of a folder, or names the contents of a combined file.
    """
    op_name = "load_program_state"
    prefix, path = prefix_of(op_name, model_path, saving=False), files.settled(Path(model_path))
    if folders.is_file(Path(prefix + PARAMETERS)):
        return {k: v for state in _read_pickles(prefix).values() for k, v in state.items()}
    if not os.path.isdir(path):
        tensors = _from_combined(op_name, path, var_list, None)
    elif var_list is None:
        return models.read_weights(path)
    else:
        tensors = folders.read_separate(path, _listed_variables(op_name, var_list, None))
    return {name: tensor.array for name, tensor in tensors.items()}


@api
def set_program_state(program: Program, state_dict: Mapping[str, Any]) -> None:
    """Set the persistable variables that `state_dict` names, after checking all of them."""
    op_name = "set_program_state"
    variables = _persistables(_values.as_program(op_name, program))
    if not isinstance(state_dict, Mapping):
        raise ArgumentTypeError(
            f"{op_name}: state_dict is {shorten(state_dict)}, not a dict of arrays.",
            fix="read it with fluid.load_program_state(path).",
        )
    wanted = _values.expectations([each for each in variables if each.name in state_dict])
    tensors = {each.name: _checked(each, state_dict[each.name], "the dict") for each in wanted}
    saved = [str(name) for name in state_dict if name != pickles.NAME_TABLE]
    refuse_other_names(op_name, "the dict", saved, variables, tensors)
    if unused := [
        name for name in state_dict if name not in tensors and name != pickles.NAME_TABLE
    ]:
        warn(f"{op_name}: the program has no variables for {listed(unused)}.")
    _values.set_values(tensors)
