"""Carry an exception out of a worker process, with its own type, frames and causes."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from types import MemberDescriptorType, TracebackType
from typing import Any

import cloudpickle
import tblib

_MAX_CHAIN_LENGTH = 16


def _dump(value: Any) -> bytes:
    # Plain pickle first: it names a class, where cloudpickle may make a copy of it.
    for dumps in (pickle.dumps, cloudpickle.dumps):
        with contextlib.suppress(Exception):
            return dumps(value)
    return pickle.dumps(repr(value))  # a lock or an open file, say


def _load(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        return f"<a value that could not leave the worker: {error}>"


def _subclasses(base: type) -> Iterator[type]:
    yield base
    subclass: type
    for subclass in type.__subclasses__(base):
        yield from _subclasses(subclass)


def _full_name(kind: type) -> tuple[str, str]:
    return kind.__module__.replace("__mp_main__", "__main__"), kind.__qualname__


def _built_in_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _fields(error: BaseException) -> Iterator[tuple[str, Any]]:
    """Yield its attributes, with those in slots: NumPy's AxisError cannot print without them."""
    yield from vars(error).items()
    for kind in type(error).__mro__:
        for name, slot in vars(kind).items():
            # AttributeError's `obj` may be of any size.
            if type(slot) is MemberDescriptorType and name != "obj":
                value = getattr(error, name, slot)
                if value is not slot and (value is not None or kind.__module__ != "builtins"):
                    yield name, value


def _without_columns(entry: TracebackType | None) -> TracebackType | None:
    """The columns of tblib's frames are those of its stub, and would underline the wrong text."""
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    for each in reversed(entries):
        entry = TracebackType(entry, each.tb_frame, -1, each.tb_lineno)
    return entry


class PortableError:
    """An exception as data that always pickles."""

    def __init__(self, error: BaseException, depth: int = 0) -> None:
        kind = type(error)
        self._kind, self._kind_id, self._kind_name = _dump(kind), id(kind), _full_name(kind)
        # The built-in base knows the arguments that restore fields such as OSError's filename.
        self._arguments = [_dump(value) for value in _built_in_base(kind).__reduce__(error)[1]]
        self._attributes = {name: _dump(value) for name, value in _fields(error)}
        self._frames = error.__traceback__ and tblib.Traceback(error.__traceback__)
        self._hides_context = error.__suppress_context__
        self._cause, self._context = (
            PortableError(link, depth + 1)
            if link is not None and depth < _MAX_CHAIN_LENGTH
            else None
            for link in (error.__cause__, None if self._hides_context else error.__context__)
        )

    def _find_kind(self) -> Any:
        # After a fork a class is at the same address here, even one defined inside a function.
        namesakes = {k for k in _subclasses(BaseException) if _full_name(k) == self._kind_name}
        for kind in namesakes:
            if id(kind) == self._kind_id or len(namesakes) == 1:
                return kind
        kind = _load(self._kind)
        return kind if isinstance(kind, type) else type(self._kind_name[1], (Exception,), {})

    def rebuild(self) -> BaseException:
        kind, arguments = self._find_kind(), [_load(value) for value in self._arguments]
        base = _built_in_base(kind)
        # The class's own __init__ may want other arguments than those it stored.
        error: BaseException = base.__new__(kind, *arguments)
        with contextlib.suppress(TypeError):
            base.__init__(error, *arguments)
        for name, value in self._attributes.items():
            with contextlib.suppress(AttributeError, TypeError):  # read-only, and set by __init__
                BaseException.__setattr__(error, name, _load(value))
        error.__cause__ = self._cause.rebuild() if self._cause else None
        error.__context__ = self._context.rebuild() if self._context else None
        error.__suppress_context__ = self._hides_context
        return error.with_traceback(_without_columns(self._frames and self._frames.as_traceback()))
