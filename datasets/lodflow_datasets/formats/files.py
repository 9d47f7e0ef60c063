"""Find files, report what the system refuses, and write several files all or not at all."""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DataError,
    ExistingFileError,
    FileAccessError,
    LodflowError,
    MissingFileError,
)
from lodflow_datasets.arguments import nearest, shorten

_UNNAMED = "O_TMPFILE"  # a flag that only Linux has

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


def existing_files(name: str, value: Any) -> list[Path]:
    """Read one file's name or a list of them."""
    values = value if isinstance(value, list | tuple) else [value]
    if not values:
        raise ArgumentError(f"{name} is an empty list.", fix="name at least one file.")
    return [existing_file(name, item) for item in values]


@contextlib.contextmanager
def system_errors(path: object, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, LodflowError):
            raise
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        raise kind(f"{path} cannot be {verb}: {error.strerror or error}.") from None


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


class Outputs:
    """Files that are written under hidden names, and take their own only when all are whole."""

    def __init__(self, targets: Sequence[Path], overwrite: bool) -> None:
        # A link is written through, as open() would.
        self._real = {target: Path(os.path.realpath(target)) for target in targets}
        self._overwrite = overwrite
        # A draft's name keeps only the end of its target's, which several targets may share.
        self._tokens = {target: secrets.token_hex(4) for target in targets}
        with system_errors(targets[0], "written"):
            self._check()

    def _check(self) -> None:
        for target, real in self._real.items():
            if not real.parent.is_dir():
                raise MissingFileError(f"The folder of {target} does not exist.", fix="create it.")
            if real.exists() and not real.is_file():
                raise FileAccessError(f"{target} is a folder or a device, not a file.")
            if real.exists() and not self._overwrite:
                raise ExistingFileError(
                    f"{target} exists already.",
                    fix="choose another name, or replace it with overwrite=True (--overwrite).",
                )

    def draft(self, target: Path, purpose: str = "partial") -> Path:
        """Where to write what will become `target`."""
        real = self._real[target]
        return real.with_name(f".{real.name[-48:]}.{self._tokens[target]}.{purpose}")

    def open_draft(self, target: Path) -> IO[bytes]:
        """Open a draft that has no name before `name_draft`, where the system allows that, so
        that a killed process leaves nothing."""
        draft = self.draft(target)
        with contextlib.suppress(AttributeError, OSError):
            return open(os.open(draft.parent, getattr(os, _UNNAMED) | os.O_RDWR, 0o666), "rb+")
        return open(draft, "wb")

    def name_draft(self, target: Path, file: IO[bytes]) -> None:
        """Give a flushed file from `open_draft` the draft's name."""
        draft, number = self.draft(target), file.fileno()
        if draft.exists():
            return
        try:
            # Only with a src_dir_fd, which the absolute path overrides, is the link followed.
            os.link(f"/proc/self/fd/{number}", draft, src_dir_fd=number)
        except OSError:
            file.seek(0)
            with open(draft, "wb") as copy:
                shutil.copyfileobj(file, copy)

    def __enter__(self) -> Outputs:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                with system_errors(next(iter(self._real)), "written"):
                    self._publish()
        finally:
            for target in self._real:
                with contextlib.suppress(OSError):
                    self.draft(target).unlink()

    def _publish(self) -> None:
        for target, real in self._real.items():
            with open(self.draft(target), "rb+") as file:
                os.fsync(file.fileno())
            if real.exists():
                os.chmod(self.draft(target), real.stat().st_mode & 0o777)
        self._check()  # writing may have taken hours
        *others, (last, last_real) = self._real.items()
        with contextlib.ExitStack() as undo:
            for target, real in others:
                if real.exists():
                    os.replace(real, self.draft(target, "earlier"))
                    undo.callback(os.replace, self.draft(target, "earlier"), real)
                os.replace(self.draft(target), real)
                undo.callback(real.unlink)
            os.replace(self.draft(last), last_real)
            undo.pop_all()
        for target, _ in others:
            self.draft(target, "earlier").unlink(missing_ok=True)
