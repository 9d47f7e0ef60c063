"""Find and map files, and report what the system refuses."""

from __future__ import annotations

import contextlib
import mmap
import os
from pathlib import Path
from typing import IO, Any

from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DataError,
    FileAccessError,
    MissingFileError,
)
from lodflow_datasets.arguments import nearest, shorten
from lodflow_datasets.formats.atomic import Outputs as Outputs
from lodflow_datasets.formats.atomic import settled as settled
from lodflow_datasets.formats.atomic import system_errors as system_errors
from lodflow_datasets.formats.shards import saved_with

CHECK_PATH = "check the path; a relative one starts at the working folder."


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ArgumentTypeError(f"{name} is {shorten(value)}, not a file's name.")
    return Path(value)


def existing_file(name: str, value: Any) -> Path:
    path = as_path(name, value)
    with system_errors(path, "read"):
        if path.is_dir():
            raise FileAccessError(f"{path} is a folder, not a file.", fix="name the files in it.")
        if not path.exists():
            neighbours = os.listdir(path.parent) if path.parent.is_dir() else []
            raise MissingFileError(
                f"{path} does not exist.", nearest(path.name, neighbours[:2000]), fix=CHECK_PATH
            )
    return path


def first_of_set(name: Any) -> Path:
    """`save("x", num_files=2)` writes x0 and x1, which "x" then stands for."""
    path = settled(as_path("dataset_files", name))
    first = Path(f"{path}0")
    return first if not os.path.exists(path) and os.path.isfile(first) else path


def missing_shard(path: Path, opened: Path) -> MissingFileError:
    return MissingFileError(
        f"{path} does not exist, and {opened.name} was saved together with it.",
        fix="restore it, or give a list of the files to read.",
    )


def existing_files(name: str, value: Any) -> list[Path]:
    """Read a list of data files, or one name, which stands for all that were saved together."""
    if not isinstance(value, list | tuple):
        path = existing_file(name, first_of_set(as_path(name, value)))
        with system_errors(path, "read"):
            paths = saved_with(path)
        for each in paths:
            if not os.path.exists(each):
                raise missing_shard(each, path)
        return paths
    if not value:
        raise ArgumentError(f"{name} is an empty list.", fix="name at least one file.")
    paths = [as_path(name, item) for item in value]
    places = {folder: settled(folder) for folder in {path.parent for path in paths}}
    return [existing_file(name, places[path.parent] / path.name) for path in paths]


def damaged(path: object, reason: str) -> DataError:
    return DataError(
        f"{path} is damaged or truncated: {reason.rstrip('.')}.", fix="copy or save it again."
    )


def first_bytes(path: Path, count: int) -> bytes:
    with system_errors(path, "read"), open(path, "rb") as file:
        return file.read(count)


def map_file(path: Path, file: IO[bytes] | None = None) -> mmap.mmap:
    """Map the file at `path`, or an open one that stands for it."""
    with system_errors(path, "read"), contextlib.ExitStack() as stack:
        file = file or stack.enter_context(open(path, "rb"))
        if os.fstat(file.fileno()).st_size == 0:
            raise damaged(path, "it is empty")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def check_still_whole(path: Path, mapped: mmap.mmap) -> None:
    """Touching a mapped page that was cut off the file would kill the process."""
    if mapped.size() < len(mapped):
        raise damaged(path, "it was cut short while it was open")
