"""Folders of parameter files: where a variable's file lies, and reading or writing many at once."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import IO

from lodflow_core import files
from lodflow_core.base import listed, nearest, shorten
from lodflow_core.errors import (
    CheckpointError,
    DataError,
    FileAccessError,
    MissingFileError,
    plural,
)
from lodflow_fluid.formats.programs import VariableRecord
from lodflow_fluid.formats.schema import MalformedError
from lodflow_fluid.formats.tensors import StoredTensor, TensorReader, describe, write_tensor

Writer = Callable[[IO[bytes]], object]

_MAX_READS = 5

SAME_NETWORK = (
    "build the network as it was saved, in the same order and under fluid.unique_name.guard(), "
    "or load only the variables that fit, with load_vars(predicate=...)."
)


def variable_path(folder: Path, name: str) -> Path:
    """The file of a variable. A slash in its name makes a sub-folder, as in Fluid."""
    spelled = PureWindowsPath(name)  # which knows the separators and roots of every system
    if not spelled.parts or spelled.anchor or ".." in spelled.parts or "\0" in name:
        raise CheckpointError(
            f"The variable name {shorten(name)} names no file inside the folder {folder}.",
            fix="rename the variable, or keep all variables in one file.",
        )
    return folder / name


def existing_folder(name: str, value: object) -> Path:
    """Where to read the folder that `value` names, with any interrupted save made whole."""
    folder = files.settled(Path() if value == "" else files.as_path(name, value))
    with files.system_errors(folder, "read"):
        if folder.is_dir():
            return folder
        if folder.exists():
            raise FileAccessError(
                f"{folder} is a file, but {name} must be a folder.",
                fix=f"pass {str(folder.parent)!r}, and {folder.name!r} as the file's name.",
            )
        neighbours = os.listdir(folder.parent)[:2000] if folder.parent.is_dir() else []
    raise MissingFileError(
        f"The folder {folder} does not exist.",
        nearest(folder.name, neighbours),
        fix="give the folder that was saved to; a relative path starts at the working folder.",
    )


@contextlib.contextmanager
def opened(source: Path | bytes) -> Iterator[IO[bytes]]:
    if isinstance(source, bytes):
        yield io.BytesIO(source)
        return
    if not files.existing_file("The file", source).is_file():  # a pipe would block for ever
        raise FileAccessError(f"{source} is a device or a pipe, not a file.")
    with files.system_errors(source, "read"), open(source, "rb") as stream:
        yield stream


def label(source: Path | bytes) -> str:
    return "The data given" if isinstance(source, bytes) else str(source)


def _wanted(variable: VariableRecord) -> str:
    known = variable.dtype is not None and variable.shape
    shape = f" ({describe(variable.dtype, variable.shape)} in the program)" if known else ""
    return f"{shorten(variable.name, 120)}{shape}"


def _read_next(reader: TensorReader, source: str, variable: VariableRecord) -> StoredTensor:
    try:
        return reader.read()
    except MalformedError as error:
        raise CheckpointError(
            f"{source} is truncated, damaged or not the file for {_wanted(variable)}: {error}.",
            fix="copy or save it again, and load it with the variables that it was saved from.",
        ) from None


def check_fit(variable: VariableRecord, tensor: StoredTensor, source: object) -> None:
    """Check a tensor against its declaration. An empty shape fits all, and -1 fits any size."""
    array, declared = tensor.array, variable.shape
    fits = not declared or (
        len(declared) == array.ndim
        and all(
            size < 0 or size == found for size, found in zip(declared, array.shape, strict=True)
        )
    )
    if not fits or (variable.dtype is not None and variable.dtype != array.dtype):
        raise CheckpointError(
            f"{shorten(variable.name, 120)} is {describe(array.dtype, array.shape)} in {source}, "
            f"but {describe(variable.dtype, declared)} in the program.",
            "Nothing was loaded.",
            fix=f"cast the saved array to {variable.dtype}." if fits else SAME_NETWORK,
        )


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # unlike Path.is_file, false for a name that is too long


def _require_files(folder: Path, variables: Sequence[VariableRecord]) -> None:
    missing = [each for each in variables if not is_file(variable_path(folder, each.name))]
    if not missing:
        return
    others = [each.name for each in missing[1:]]
    with files.system_errors(folder, "read"):
        present = sorted(os.listdir(folder))
    raise MissingFileError(
        f"{folder / missing[0].name[:200]}, the file for {_wanted(missing[0])}, does not exist.",
        f"Also missing: {listed(others, 6)}." if others else "",
        f"The folder holds {listed(present, 6) or 'nothing'}.",
        fix="if the variables were saved in one file, name it (filename= or params_filename=); "
        f"otherwise {SAME_NETWORK}"
        if len(missing) == len(variables)
        else f"copy the missing files; or {SAME_NETWORK}",
    )


def read_separate(folder: Path, variables: Sequence[VariableRecord]) -> dict[str, StoredTensor]:
    """Read and check the file of each variable."""
    _require_files(folder, variables)
    paths = [variable_path(folder, variable.name) for variable in variables]
    for _ in range(_MAX_READS):
        stamps, tensors = _stamps(paths), dict[str, StoredTensor]()
        for path, variable in zip(paths, variables, strict=True):
            tensors |= read_combined(path, [variable])
        # Another process may have saved meanwhile, or be half way through its renames.
        if (place := files.settled(folder)) != folder:
            return read_separate(place, variables)
        if _stamps(paths) == stamps:
            return tensors
    raise CheckpointError(
        f"The files in {folder} were replaced each of the {_MAX_READS} times that they were read.",
        fix="save each checkpoint to a folder of its own.",
    )


def _stamps(paths: Sequence[Path]) -> list[tuple[int, int]]:
    with files.system_errors(paths[0] if paths else "", "read"):
        return [(found.st_ino, found.st_mtime_ns) for found in map(os.stat, paths)]


def read_combined(
    source: Path | bytes, variables: Sequence[VariableRecord]
) -> dict[str, StoredTensor]:
    """Read and check a file that holds exactly these variables, in the order of their names."""
    by_name = {variable.name: variable for variable in variables}
    tensors = {}
    with opened(source) as stream:
        reader = TensorReader(stream)
        for name in sorted(by_name):
            tensors[name] = _read_next(reader, label(source), by_name[name])
            check_fit(by_name[name], tensors[name], "the data" if type(source) is bytes else source)
    if reader.bytes_left:
        raise CheckpointError(
            f"{label(source)} has {plural(reader.bytes_left, 'byte')} left over after "
            f"{listed(sorted(by_name), 4) or 'no variable'}.",
            "The file holds no names, so it can be read only as a whole.",
            fix="load it with exactly the variables that it was saved from.",
        )
    return tensors


def is_tensor_file(path: Path) -> bool:
    """Whether a file begins as a parameter file does."""
    head = files.first_bytes(path, 12) if is_file(path) else b""
    return len(head) == 12 and not any(head[:4]) and not any(head[5:])


def files_below(folder: Path) -> list[str]:
    """The names of the visible files in a folder and below it, as variables would spell them."""
    found = []
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(root, name) for name in names if not name.startswith(".")]
    return sorted(path.relative_to(folder).as_posix() for path in found)


def combined_writer(tensors: Mapping[str, StoredTensor]) -> Writer:
    def write(stream: IO[bytes]) -> None:
        for name in sorted(tensors):
            write_tensor(stream, tensors[name])

    return write


def tensor_writers(
    folder: Path, tensors: Mapping[str, StoredTensor], filename: str | None
) -> list[tuple[Path, Writer]]:
    """What `write_files` needs for one file per tensor, or for one in all."""
    if filename is not None:
        return [(folder / filename, combined_writer(tensors))]
    return [
        (variable_path(folder, name), combined_writer({name: tensor}))
        for name, tensor in tensors.items()
    ]


def holds(path: Path, tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether a file is exactly what saving these tensors would write."""
    stream = io.BytesIO()
    combined_writer(tensors)(stream)
    return files.first_bytes(path, stream.tell() + 1) == stream.getbuffer()


def outdated_files(
    folder: Path, tensors: Mapping[str, StoredTensor], filename: str | None
) -> list[Path]:
    """The variables' own files, if they differ from a combined file that is saved beside them."""
    if filename is None or (folder / filename).parent != folder:
        return []
    found = {}
    for name in tensors:
        with contextlib.suppress(CheckpointError):  # such a name never had a file
            if is_tensor_file(path := variable_path(folder, name)):
                found[name] = path
    is_current = all(holds(path, {name: tensors[name]}) for name, path in found.items())
    return [] if is_current else list(found.values())


def before_saving(folder: Path) -> None:
    """Finish an interrupted save first, so that the folder's contents are consistent."""
    with contextlib.suppress(DataError):  # the save that follows repairs it
        files.settled(folder)


def _make_folder(folder: Path, undo: contextlib.ExitStack) -> None:
    def remove(path: Path) -> None:
        with contextlib.suppress(OSError):
            path.rmdir()

    for each in (*reversed(folder.parents), folder):
        with files.system_errors(each, "made a folder"):
            if not each.is_dir():
                each.mkdir(exist_ok=True)
                undo.callback(remove, each)


def write_files(
    writers: Sequence[tuple[Path, Writer]],
    folder: Path | None = None,
    obsolete: Sequence[Path] = (),
) -> None:
    """Write all of the files and remove the obsolete ones, or leave everything as it was.

    `folder` is the one that they are loaded from, if not that of the first file.
    """
    targets = [path for path, _ in writers]
    if len(set(targets)) < len(targets):
        twice = next(path for path in targets if targets.count(path) > 1)
        raise CheckpointError(
            f"Two parts of the model would both be written to {twice}.",
            fix="give the program, the weights and each variable different names.",
        )
    with contextlib.ExitStack() as undo:
        for parent in dict.fromkeys(path.parent for path in targets):
            _make_folder(parent, undo)
        with files.Outputs(targets, True, obsolete, folder) as outputs:
            for path, write in writers:
                with (
                    files.system_errors(path, "written"),
                    open(outputs.draft(path), "wb") as stream,
                ):
                    write(stream)
        undo.pop_all()
