"""Checking the paths that users give, and opening them for reading."""

from __future__ import annotations

import contextlib
import mmap
import os
from pathlib import Path
from typing import IO, Any

from lodflow_core.base.messages import nearest, shorten
from lodflow_core.errors import ArgumentTypeError, DataError, FileAccessError, MissingFileError
from lodflow_core.files.atomic import system_errors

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
    """Refuse a file that has shrunk since it was mapped. Reading it would crash the process."""
    if mapped.size() < len(mapped):
        raise damaged(path, "it was cut short while it was open")
