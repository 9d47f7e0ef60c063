"""Write a set of files so that a reader gets all of the old ones or all of the new ones.

Each file is written as a hidden draft beside its target. Once all are on the disk, a journal that
lists them is renamed into place, and that commits the save. Then the drafts take their names. If
the process dies among those renames, the next save or load does the rest: see `settled`.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import json
import os
import platform
import re
import secrets
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from lodflow_core.errors import (
    DataError,
    ExistingFileError,
    FileAccessError,
    LodflowError,
    MissingFileError,
)

JOURNALS = ".lodflow-commits"  # a folder, so that a load finds them without listing its own

_VERSION = 1
_UNNAMED = "O_TMPFILE"  # a flag that only Linux has
_SAMPLE_BYTES = 1 << 16
_MAX_DRAFT_AGE = 7 * 24 * 3600  # seconds, for a draft whose process cannot be asked about
_DRAFT = re.compile(r"\..*\.(([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{8})-[0-9]+\.partial", re.DOTALL)
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EPERM, errno.EBADF, errno.EROFS)


@contextlib.contextmanager
def system_errors(path: object, verb: str) -> Iterator[None]:
    """Turn an OSError into a lodflow error that says "`path` cannot be `verb`"."""
    try:
        yield
    except OSError as error:
        if isinstance(error, LodflowError):
            raise
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        raise kind(f"{path} cannot be {verb}: {error.strerror or error}.") from None


def fingerprint(path: Path) -> str | None:
    """A file's size and a checksum of both its ends, which a copy keeps. None if there is none."""
    if not os.path.isfile(path):
        return None
    size, checksum = os.path.getsize(path), 0
    with contextlib.suppress(PermissionError), open(path, "rb") as file:
        checksum = zlib.crc32(file.read(_SAMPLE_BYTES))
        file.seek(max(0, size - _SAMPLE_BYTES))
        checksum = zlib.crc32(file.read(), checksum)
    return f"{size}:{checksum:08x}"


def _sync(path: Path, flags: int) -> None:
    number = os.open(path, flags)
    try:
        os.fsync(number)
        if sys.platform == "darwin":  # where fsync stops at the drive's cache
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.fcntl(number, fcntl.F_FULLFSYNC)
    finally:
        os.close(number)


def _sync_folders(folders: Iterable[Path]) -> None:
    for folder in dict.fromkeys(folders):
        try:
            _sync(folder, os.O_RDONLY)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:  # Windows and some network drives cannot
                raise


def _with_ancestors(folders: Iterable[Path]) -> Iterator[Path]:
    """Yield the folders and their parents, since a new folder is durable only once they sync."""
    for folder in dict.fromkeys(folders):
        for each in (folder, *folder.parents):
            yield each
            if os.path.ismount(each):
                break


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _draft_path(real: Path, token: str, number: int) -> Path:
    return real.with_name(f".{real.name[-48:]}.{token}-{number}.partial")


def _machine() -> str:
    """A hash of the host and the PID namespace, within which process ids can be compared."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition(":")[2]
    return f"{zlib.crc32(os.fsencode(platform.node() + namespace)):08x}"


class _Step(NamedTuple):
    """One file's change, between two fingerprints. Where `new` is None, the file is removed."""

    target: Path
    draft: Path
    old: str | None
    new: str | None

    def apply(self) -> None:
        try:
            if self.new is None:
                self.target.unlink()
            else:
                os.replace(self.draft, self.target)
        except FileNotFoundError:
            if fingerprint(self.target) != self.new:  # or else a load has just done it
                raise


def _read_steps(journal: Path) -> list[_Step]:
    folder, steps = journal.parent.parent, []
    try:
        content = json.loads(journal.read_bytes())
        if content["version"] != _VERSION:
            raise DataError(
                f"A save into {folder} was interrupted. Its journal has version "
                f"{content['version']!r:.20}, and this lodflow reads version {_VERSION}.",
                fix="upgrade lodflow.",
            )
        for number, (name, old, new) in enumerate(content["files"]):
            path = folder / name
            # A link is written through. That is safe, since its draft must be beside the real file.
            target = _real(path.parent) / path.name if new is None else _real(path)
            inside = target.parent if new is None else Path(os.path.normpath(path.parent))
            if not inside.is_relative_to(folder):
                raise ValueError("it names a file outside its folder")
            steps.append(_Step(target, _draft_path(target, journal.name, number), old, new))
    except DataError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DataError(
            f"A save into {folder} was interrupted, and its journal cannot be used: {error}.",
            fix=f"delete {journal.parent}, and save the files again.",
        ) from None
    return steps


def _remaining(journal: Path, steps: Sequence[_Step]) -> list[_Step]:
    """The steps still to do. What somebody has written or restored since then is left alone."""
    is_waiting = {step: step.new is None or step.draft.exists() for step in steps}
    is_old = {step: fingerprint(step.target) == step.old for step in steps}
    done = [step for step in steps if not is_waiting[step] and step.old != step.new]
    if done and all(is_old[step] for step in done):
        return []
    if lost := [step for step in done if is_old[step] and step.old is not None]:
        raise DataError(
            f"A save into {journal.parent.parent} was interrupted, and its draft of "
            f"{lost[0].target.name} is gone, so old and new files are mixed.",
            fix=f"save the files again; or delete {journal.parent}, to read them as they are.",
        )
    return [step for step in steps if is_waiting[step] and is_old[step]]


def _retire(journal: Path, steps: Sequence[_Step]) -> None:
    _sync_folders(step.target.parent for step in steps)
    journal.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        journal.parent.rmdir()
    _sync_folders([journal.parent.parent])


def _recover(folder: Path, *ignored: type[Exception]) -> list[_Step]:
    """Finish the interrupted saves in a folder, and return the steps that the system refused."""
    journals, refused = _real(folder) / JOURNALS, []
    if not os.path.isdir(journals):
        return []
    with contextlib.suppress(FileNotFoundError):  # here and below, another process was quicker
        for journal in sorted(journals.glob("[!.]*")):
            with contextlib.suppress(FileNotFoundError, *ignored):
                steps = _read_steps(journal)
                try:
                    for step in _remaining(journal, steps):
                        step.apply()
                    _retire(journal, steps)
                except OSError:
                    refused += _remaining(journal, steps)
    with contextlib.suppress(OSError):
        journals.rmdir()
    return refused


def _link(source: Path, link: Path) -> None:
    try:
        link.symlink_to(source)
    except OSError:  # Windows asks for a privilege
        if source.is_file():
            shutil.copyfile(source, link)


def _fill_view(folder: Path, view: Path, steps: Sequence[_Step]) -> None:
    """Fill `view` with links to what `folder` would hold after the steps."""
    by_target = {step.target: step for step in steps}
    for path in {*folder.iterdir(), *(x for x in by_target if x.parent == folder)}:
        real = _real(path)
        if step := by_target.get(path) or by_target.get(real):
            if step.new is not None:
                _link(step.draft, view / path.name)
        elif real.parent == folder and any(real in target.parents for target in by_target):
            (view / path.name).mkdir()
            _fill_view(real, view / path.name, steps)
        elif path.name != JOURNALS:
            _link(path, view / path.name)


def _remove_view(view: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(view, ignore_errors=True)


def _settled_folder(folder: Path) -> Path:
    if not (steps := _recover(folder)):
        return folder
    view = Path(tempfile.mkdtemp(prefix="lodflow-"))
    atexit.register(_remove_view, view, os.getpid())
    _fill_view(_real(folder), view, steps)
    return view


def settled(path: Path) -> Path:
    """Where to read a file or a folder, and the files beside it, so that saves appear whole.

    That is `path`, after any interrupted save has been finished. If the folder cannot be changed,
    it is a path in a temporary folder of links, which lasts as long as this process.
    """
    if "\0" in str(path):
        return path
    with system_errors(path, "read"):
        if os.path.isdir(path):
            return _settled_folder(path)
        return _settled_folder(path.parent) / path.name


def _is_abandoned(draft: Path, machine: str, process: int) -> bool:
    if sys.platform == "win32" or machine != _machine():
        return time.time() - draft.stat().st_mtime > _MAX_DRAFT_AGE
    try:
        os.kill(process, 0)  # sends nothing
    except ProcessLookupError:
        return True
    return False


def _sweep(folder: Path) -> None:
    """Delete the drafts of saves that were killed before they were committed."""
    with contextlib.suppress(OSError):
        for found in filter(None, map(_DRAFT.fullmatch, os.listdir(folder))):
            name, token, machine, process = found.group(0, 1, 2, 3)
            with contextlib.suppress(OSError):
                if _is_abandoned(folder / name, machine, int(process)) and not any(
                    (each / JOURNALS / token).exists() for each in (folder, *folder.parents)
                ):
                    (folder / name).unlink()


class Outputs:
    """Files that are written under hidden names, and take their own only when all are whole.

    The `obsolete` files are removed in the same step. `folder` is the one that a load is given, by
    default the first target's. If a target lies outside it, the files are renamed one by one.
    """

    def __init__(
        self,
        targets: Sequence[Path],
        overwrite: bool,
        obsolete: Sequence[Path] = (),
        folder: Path | None = None,
    ) -> None:
        # A link is written through, as open() would.
        self._real = {target: _real(target) for target in targets}
        self._overwrite, self._folder = overwrite, folder or targets[0].parent
        self._obsolete = [path for path in obsolete if path not in self._real]
        self._token = f"{_machine()}-{os.getpid()}-{secrets.token_hex(4)}"
        self._journal = _real(self._folder) / JOURNALS / self._token
        self._drafts = {
            target: _draft_path(real, self._token, number)
            for number, (target, real) in enumerate(self._real.items())
        }
        with system_errors(targets[0], "written"):
            self._check()

    def _check(self) -> None:
        for step in _recover(self._folder, DataError):  # this save replaces a broken set
            if step.target in self._real.values():
                step.apply()  # raises the error that kept the earlier save from finishing
        for target, real in self._real.items():
            if not real.parent.is_dir():
                raise MissingFileError(f"The folder of {target} does not exist.", fix="create it.")
            if real.exists() and not real.is_file():
                raise FileAccessError(f"{target} is a folder or a device, not a file.")
        for path in () if self._overwrite else (*self._real, *self._obsolete):
            if path.exists():
                raise ExistingFileError(
                    f"{path} exists already.",
                    fix="choose another name, or replace it with overwrite=True (--overwrite).",
                )

    def draft(self, target: Path) -> Path:
        """Where to write what will become `target`."""
        return self._drafts[target]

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
        # Not beside a link's real file, where a draft may belong to a journal that is elsewhere.
        for folder in dict.fromkeys(target.parent for target in self._real):
            _sweep(_real(folder))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                with system_errors(next(iter(self._real)), "written"):
                    self._publish()
        finally:
            with contextlib.suppress(OSError):  # so that other programs can read them after Ctrl-C
                _recover(self._folder, DataError)
            for draft in () if os.path.exists(self._journal) else self._drafts.values():
                with contextlib.suppress(OSError):
                    draft.unlink()

    def _publish(self) -> None:
        for target, real in self._real.items():
            _sync(self.draft(target), os.O_RDWR)
            if real.exists():
                os.chmod(self.draft(target), real.stat().st_mode & 0o777)
        self._check()  # writing may have taken hours
        paths = [Path(os.path.abspath(path)) for path in (*self._real, *self._obsolete)]
        folder = os.path.abspath(self._folder)
        folders = _with_ancestors(real.parent for real in self._real.values())
        if len(paths) > 1 and all(path.is_relative_to(folder) for path in paths):
            _sync_folders(folders)
            self._commit([path.relative_to(folder).as_posix() for path in paths])
            return
        for target, real in self._real.items():
            os.replace(self.draft(target), real)
        for path in self._obsolete:
            path.unlink(missing_ok=True)
        _sync_folders(folders)

    def _commit(self, names: Sequence[str]) -> None:
        steps = [
            _Step(real, self.draft(target), fingerprint(real), fingerprint(self.draft(target)))
            for target, real in self._real.items()
        ]
        steps += [_Step(path, path, fingerprint(path), None) for path in self._obsolete]
        self._write_journal([(n, s.old, s.new) for n, s in zip(names, steps, strict=True)])
        try:
            _sync_folders([self._journal.parent, self._journal.parent.parent])
            for step in steps:
                # A draft is gone if a load, or a later save, has finished this one for us.
                with contextlib.suppress(FileNotFoundError):
                    step.apply()
        except OSError:
            if steps[0].draft.exists():  # nothing has changed yet, so the old files can stay
                _retire(self._journal, steps)
            raise
        _retire(self._journal, steps)

    def _write_journal(self, entries: object) -> None:
        draft = _draft_path(self._journal.parent, self._token, len(self._real))
        try:
            draft.write_text(json.dumps({"version": _VERSION, "files": entries}), "utf-8")
            _sync(draft, os.O_RDWR)
            while draft.exists():
                # Another process removes the folder whenever it finds it empty.
                with contextlib.suppress(FileExistsError):
                    os.mkdir(self._journal.parent)
                try:
                    os.replace(draft, self._journal)
                    return
                except FileNotFoundError:
                    if os.path.islink(self._journal.parent):
                        break
            raise FileNotFoundError(errno.ENOENT, f"{self._journal.parent} is missing")
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
