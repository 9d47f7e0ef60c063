"""lodflow's errors: one short message with the cause, the user's line and the fix."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])

_OUR_PACKAGES = frozenset(
    {"lodflow", "lodflow_core", "lodflow_datasets", "lodflow_numpy", "lodflow_jax", "lodflow_cupy"}
    | {"lodflow_mpi", "lodflow_ops", "lodflow_fluid"}
)
# Standard modules whose frames may lie between the user's code and ours.
_GLUE = frozenset({"contextlib", "functools"})
# PyTorch calls a layer or an operator of ours through these, and through its private modules.
_CALLERS = ("torch.nn.modules.module", "torch.nn.modules.container", "torch.autograd", "torch._")
_hidden_modules: dict[str, bool] = {}


class Site(NamedTuple):
    """A line of the user's code, kept raw and formatted only on failure."""

    filename: str
    line: int

    @property
    def place(self) -> str:
        """The file's base name and the line number, such as `train.py:31`."""
        return f"{os.path.basename(self.filename)}:{self.line}"

    def __str__(self) -> str:
        source = linecache.getline(self.filename, self.line).strip()
        return f"{self.place}: {source}" if source else self.place


def is_own_module(name: str) -> bool:
    """Whether a module is lodflow's, or stands between it and the user's code."""
    package = name.partition(".")[0]
    return package in _OUR_PACKAGES or package in _GLUE


def _is_hidden(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    hidden = _hidden_modules.get(module)
    if hidden is None:
        name = str(module)
        hidden = _hidden_modules[module] = is_own_module(name) or name.startswith(_CALLERS)
    return hidden


def user_site(own_frames: int = 0) -> Site | None:
    """Return the innermost line on the stack that is not lodflow's, past `own_frames` that are."""
    try:
        frame: FrameType | None = sys._getframe(1 + own_frames)
    except ValueError:  # no Python code has called them
        return None
    # Every op that is recorded pays for this, so `_is_hidden` and `Site` are not called as a rule.
    while frame is not None:
        is_hidden = _hidden_modules.get(frame.f_globals.get("__name__", ""))
        if is_hidden is False or (is_hidden is None and not _is_hidden(frame)):
            return tuple.__new__(Site, (frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return None


def warn(message: str) -> None:
    """Show a RuntimeWarning at the user's line."""
    frame, level = sys._getframe(1), 2
    while frame.f_back is not None and _is_hidden(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


class LodflowError(Exception):
    """Base of every error that lodflow raises on purpose.

    `cause` is one sentence, `details` are further facts, one to a line, and `fix` says what to
    do. `site` is the user's line that built what failed.
    """

    __module__ = "lodflow.errors"
    _site_label = "At"

    def __init__(
        self, cause: str, *details: str, fix: str | None = None, site: Site | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.details = [line for line in details if line]
        self.fix = fix
        self.site = site

    def __init_subclass__(cls, stored_as: str | None = None) -> None:
        if stored_as is not None:
            STORED_ERRORS[stored_as] = cls
        # Tracebacks show the name that users import.
        if cls.__module__ == __name__:
            cls.__module__ = "lodflow.errors"

    def built_at(self, site: Site | None) -> None:
        """Blame the line that built a failing op, unless an inner op was blamed already."""
        if self.site is None:
            self.site, self._site_label = site, "Built at"

    def __str__(self) -> str:
        lines = [self.cause, *self.details]
        if self.site is not None:
            lines.append(f"{self._site_label} {self.site}")
        if self.fix:
            lines.append(f"Fix: {self.fix}")
        return "\n  ".join(lines)


# Error classes by the names under which saved programs store them.
STORED_ERRORS: dict[str, type[LodflowError]] = {"LodflowError": LodflowError}


class ArgumentError(LodflowError, ValueError, stored_as="ArgumentError"):
    """An argument has a value that the call cannot use."""


class ArgumentTypeError(LodflowError, TypeError, stored_as="ArgumentTypeError"):
    """An argument is the wrong kind of object."""


class UnknownAttributeError(LodflowError, AttributeError, stored_as="UnknownAttributeError"):
    """An attribute that another framework has was read or set."""


class LoDError(LodflowError, ValueError, stored_as="LoDError"):
    """A LoD is malformed, missing, too shallow, or differs from another input's."""


class ShapeError(LodflowError, ValueError, stored_as="ShapeError"):
    """Shapes do not fit together."""


class SizeError(LodflowError, MemoryError, ValueError, stored_as="SizeError"):
    """An array would be too large for the memory, or for any memory."""


class DTypeError(LodflowError, TypeError, stored_as="DTypeError"):
    """An element type is unsupported, or does not fit another input's."""


class IndexRangeError(LodflowError, IndexError, stored_as="IndexRangeError"):
    """An id, label or index is out of range."""


class FeedError(LodflowError, ValueError, stored_as="FeedError"):
    """A program's input is missing, unknown, or was given data that does not fit."""


class TraceError(LodflowError, RuntimeError, stored_as="TraceError"):
    """A value of a program was used where it does not exist, or before it is known."""


class GradientError(LodflowError, RuntimeError, stored_as="GradientError"):
    """A gradient was asked for that cannot be computed."""


class NonFiniteError(LodflowError, FloatingPointError, stored_as="NonFiniteError"):
    """An op made a NaN or an infinity, and LODFLOW_CHECK_NAN is set."""


class BackendError(LodflowError, RuntimeError, stored_as="BackendError"):
    """A backend is unknown, cannot run, or lacks a kernel."""


class UnsupportedError(LodflowError, NotImplementedError, stored_as="UnsupportedError"):
    """Another framework has this function, op or option, and lodflow does not."""


class MissingModuleError(LodflowError, ModuleNotFoundError, stored_as="MissingModuleError"):
    """A module that another framework has was imported."""


class CheckpointError(LodflowError, ValueError, stored_as="CheckpointError"):
    """A checkpoint is damaged, or does not fit what it is loaded into."""


class DataError(LodflowError, ValueError, stored_as="DataError"):
    """A data file or a row is damaged, or does not fit its column."""


class WorkerError(LodflowError, RuntimeError, stored_as="WorkerError"):
    """A worker that loads data died or could not start."""


class DistributedError(LodflowError, RuntimeError, stored_as="DistributedError"):
    """The ranks of a job cannot be reached or do not agree, or another one failed."""


class MissingFileError(LodflowError, FileNotFoundError, stored_as="MissingFileError"):
    """A file or folder does not exist."""


class ExistingFileError(LodflowError, FileExistsError, stored_as="ExistingFileError"):
    """A file would be overwritten."""


class FileAccessError(LodflowError, OSError, stored_as="FileAccessError"):
    """The system refused to read or write a file."""


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback is not None:
        if not _is_hidden(traceback.tb_frame):
            kept.append(traceback)
        traceback = traceback.tb_next
    result = None
    for entry in reversed(kept):
        result = TracebackType(result, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return result


def hide_frames(error: BaseException) -> None:
    """Drop lodflow's frames from the traceback. Follow it with a bare `raise`."""
    if os.environ.get("LODFLOW_TRACEBACK") != "full":
        error.__traceback__ = _without_our_frames(error.__traceback__)


def _wrong_call(
    function: Callable[..., Any], args: tuple[Any, ...], error: TypeError
) -> ArgumentTypeError:
    """Reword Python's TypeError for wrong arguments, and show the function's signature."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters]
    name = function.__name__
    if args and bare and bare[0].name == "self":
        owner, bare = type(args[0]).__name__, bare[1:]
        name = owner if name == "__init__" else f"{owner}.{name}"
    problem = str(error).partition("() ")[2]
    if problem.startswith("takes"):  # Python's counts include `self`
        problem = "got too many positional arguments"
    return ArgumentTypeError(f"{name} {problem}.", fix=f"call {name}{inspect.Signature(bare)}.")


_TOO_LARGE = ("array is too big", "iterator is too large", "Maximum allowed ")
SMALLER = "check the sizes that the call is given, or use a smaller batch."


def _require_memory(error: Exception) -> None:
    """Reword NumPy's refusal to allocate, unless the user's own code asked for the array."""
    is_refusal = isinstance(error, MemoryError) or str(error).startswith(_TOO_LARGE)
    if isinstance(error, LodflowError) or not is_refusal:
        return
    packages = (type(error).__module__, *_foreign_modules(error.__traceback__))
    if all(each.partition(".")[0] in ("builtins", "numpy", "") for each in packages):
        cause = str(error) if str(error).startswith("Unable") else "An array would be too large"
        raise SizeError(f"{cause}.", *getattr(error, "__notes__", ()), fix=SMALLER) from None


def _foreign_modules(traceback: TracebackType | None) -> list[str]:
    found = []
    while (traceback := _without_our_frames(traceback)) is not None:
        found.append(str(traceback.tb_frame.f_globals.get("__name__", "")))
        traceback = traceback.tb_next
    return found


def api(function: _F) -> _F:
    """Mark an entry point: a lodflow error that leaves it shows the user's frames only."""

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        try:
            try:
                return function(*args, **kwargs)
            except TypeError as error:
                was_entered = error.__traceback__ is None or error.__traceback__.tb_next
                if was_entered or isinstance(error, LodflowError):
                    raise
                if not str(error).startswith(f"{getattr(function, '__qualname__', '')}() "):
                    raise
                raise _wrong_call(function, args, error) from None
            except (MemoryError, ValueError) as error:
                _require_memory(error)
                raise
        except LodflowError as error:
            if error.site is None:
                error.site = user_site()
            hide_frames(error)
            raise  # a bare raise adds no frame of its own

    return cast(_F, entry)


def runs_user_code(function: _F) -> _F:
    """Like `api`, but an error of any type leaves with the user's frames only."""

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        try:
            try:
                return function(*args, **kwargs)
            except (MemoryError, ValueError) as error:
                _require_memory(error)
                raise
        except Exception as error:
            if isinstance(error, LodflowError) and error.site is None:
                error.site = user_site()
            hide_frames(error)
            raise

    return cast(_F, entry)


def plural(count: object, noun: str) -> str:
    """Return '1 row' or '3 rows'."""
    return f"{count} {noun}" if isinstance(count, int) and count == 1 else f"{count} {noun}s"
