"""Find and read a saved model or its weights, without building a Program."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lodflow_core import files
from lodflow_core.base import listed
from lodflow_core.errors import CheckpointError, LodflowError, MissingFileError
from lodflow_core.files import warn
from lodflow_fluid.formats import folders, pickles, programs
from lodflow_fluid.formats.programs import OpRecord, ProgramRecord, VariableRecord
from lodflow_fluid.formats.tensors import StoredTensor

MODEL_FILE = "__model__"
PARAMETERS, OPTIMIZER, PROGRAM = ".pdparams", ".pdopt", ".pdmodel"

PathLike = str | os.PathLike[str]


def read_program(source: Path | bytes) -> ProgramRecord:
    with folders.opened(source) as stream:
        programs.check_program_size(folders.label(source), stream.seek(0, io.SEEK_END))
        stream.seek(0)
        return programs.parse_program(stream.read(), folders.label(source))


def read_state(path: Path) -> dict[str, Any]:
    with folders.opened(path) as stream:
        return pickles.parse_state(stream.read(), path)


def arrays_of(state: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: value for name, value in state.items() if isinstance(value, np.ndarray)}


def expectations(
    variables: Iterable[VariableRecord], ops: Iterable[OpRecord]
) -> list[VariableRecord]:
    """What the files of `variables` must hold.

    A result that was made persistable may differ from its declaration, so any value will do.
    """
    computing = (op for op in ops if op.reads and not op.sub_blocks)
    results = {name for op in computing for name in set(op.writes) - set(op.reads)}
    return [VariableRecord(x.name) if x.name in results else x for x in variables]


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """A program's file, and where its weights are."""

    program: ProgramRecord
    path: Path
    weights_path: Path  # a folder of files, a combined file or a .pdparams

    @property
    def feeds(self) -> list[str]:
        return self.program.feeds

    @property
    def fetches(self) -> list[str]:
        return self.program.fetches

    @property
    def parameters(self) -> list[VariableRecord]:
        return self.program.stored_variables()

    def read_tensors(self) -> dict[str, StoredTensor]:
        wanted = expectations(self.parameters, self.program.all_ops())
        if self.weights_path.is_dir():
            return folders.read_separate(self.weights_path, wanted)
        if self.weights_path.suffix != PARAMETERS or folders.is_tensor_file(self.weights_path):
            return folders.read_combined(self.weights_path, wanted)
        arrays = arrays_of(read_state(self.weights_path))
        if self.weights_path.with_suffix(OPTIMIZER).is_file():
            arrays |= arrays_of(read_state(self.weights_path.with_suffix(OPTIMIZER)))
        tensors = {name: StoredTensor(array) for name, array in arrays.items()}
        for variable in wanted:
            if variable.name in tensors:
                folders.check_fit(variable, tensors[variable.name], self.weights_path)
        return tensors

    def read_weights(self) -> dict[str, np.ndarray]:
        return {name: tensor.array for name, tensor in self.read_tensors().items()}


def _plain_files(folder: Path) -> list[Path]:
    with files.system_errors(folder, "read"):
        return sorted(x for x in folder.iterdir() if x.is_file() and not x.name.startswith("."))


def _program_files(folder: Path) -> list[Path]:
    if (folder / MODEL_FILE).exists():
        return [folder / MODEL_FILE]
    return [x for x in _plain_files(folder) if x.name == "model" or x.suffix == PROGRAM]


def no_program(folder: Path) -> MissingFileError:
    return MissingFileError(
        f"{folder / MODEL_FILE} does not exist.",
        f"The folder holds {listed([x.name for x in _plain_files(folder)], 6) or 'no files'}.",
        fix="name the folder that save_inference_model wrote, and the program's file if it has "
        "another name (model_filename=). Weights alone are read by fluid.io.load_persistables.",
    )


def _find_weights(program: ProgramRecord, path: Path) -> Path:
    folder, names = path.parent, [each.name for each in program.stored_variables()]
    if path.suffix == PROGRAM:
        for suffix in (PARAMETERS, ".pdiparams"):
            if path.with_suffix(suffix).is_file():
                return path.with_suffix(suffix)
    if not names or any(folders.is_file(folders.variable_path(folder, name)) for name in names):
        return folder
    combined = [each for each in _plain_files(folder) if folders.is_tensor_file(each)]
    return combined[0] if len(combined) == 1 else folder


def read_model(
    path: PathLike, model_filename: str | None = None, params_filename: str | None = None
) -> SavedModel:
    """Read the program in a model's folder, or a program's file. The weights are read on demand.

    A combined file need not be named if it is the only parameter file in the folder.
    """
    source = files.settled(files.as_path("The model's path", path))
    if model_filename is not None:
        source = folders.existing_folder("The model's path", source) / model_filename
    elif source.is_dir():
        found = _program_files(source)
        if len(found) != 1:
            raise no_program(source)
        source = found[0]
    program = read_program(source)
    if params_filename is not None:
        return SavedModel(program, source, source.parent / params_filename)
    return SavedModel(program, source, _find_weights(program, source))


def outdated_combined_file(path: Path, tensors: Mapping[str, StoredTensor]) -> list[Path]:
    """The combined file of the model at `path`, if it differs from the weights that replace it."""
    with contextlib.suppress(LodflowError):  # there is no such model
        old = read_model(path)
        is_combined = old.weights_path.is_file() and folders.is_tensor_file(old.weights_path)
        if is_combined and not folders.holds(old.weights_path, tensors):
            old.read_tensors()  # or else it is some other file of the user's
            return [old.weights_path]
    return []


def read_folder(folder: Path) -> dict[str, StoredTensor]:
    """Every parameter file in a folder, under its own name."""
    present = [name for name in folders.files_below(folder) if name != MODEL_FILE]
    names = [name for name in present if folders.is_tensor_file(folder / name)]
    if not names:
        raise CheckpointError(
            f"{folder} holds no parameter files.",
            fix="name a folder that save_params, save_persistables or save_inference_model wrote.",
        )
    if others := sorted(set(present) - set(names)):
        warn(f"These files in {folder} are not whole parameter files: {listed(others, 6)}.")
    return folders.read_separate(folder, [VariableRecord(name) for name in names])


def has_program(path: PathLike) -> bool:
    """Whether `path` is a program's file, or a folder with one."""
    source = files.settled(Path(path))
    if source.is_dir():
        return len(_program_files(source)) == 1
    return source.name.startswith(MODEL_FILE) or source.suffix == PROGRAM


def is_fluid_path(path: PathLike) -> bool:
    """Whether `path` looks like a model, a program or weights that Fluid wrote."""
    source = files.settled(Path(path))
    if has_program(source):
        return True
    if source.is_dir():
        return any(map(folders.is_tensor_file, _plain_files(source)))
    return source.suffix in (PARAMETERS, OPTIMIZER) or folders.is_tensor_file(source)


def read_weights(
    path: PathLike, model_filename: str | None = None, params_filename: str | None = None
) -> dict[str, np.ndarray]:
    """The arrays of a model, a parameter file or a folder of them, a .pdparams or a .pdopt."""
    source = files.settled(files.as_path("The weights' path", path))
    if model_filename is not None or params_filename is not None or has_program(source):
        return read_model(source, model_filename, params_filename).read_weights()
    if source.is_dir():
        return {name: tensor.array for name, tensor in read_folder(source).items()}
    if not folders.is_tensor_file(source):
        return arrays_of(read_state(source))
    if has_program(source.parent) and (model := read_model(source.parent)).weights_path == source:
        return model.read_weights()
    return {
        source.name: folders.read_combined(source, [VariableRecord(source.name)])[source.name][0]
    }
