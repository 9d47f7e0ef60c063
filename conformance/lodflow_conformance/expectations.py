"""What cases and scenarios assert. These hold under `python -O` too."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np

from lodflow import LodflowError
from lodflow_core import errors

_MAX_MESSAGE_LINES = 7
_listeners: list[list[str]] = []


class Mismatch(AssertionError):
    """lodflow did something other than what the suite expects."""


def expect(condition: Any, complaint: str) -> None:
    if not condition:
        raise Mismatch(complaint)


def expect_equal(actual: Any, expected: Any) -> None:
    """Compare two arrays or plain Python values exactly."""
    is_array = isinstance(expected, np.ndarray)
    is_equal = np.array_equal(actual, expected) if is_array else actual == expected
    expect(is_equal, f"got {actual!r}, expected {expected!r}")


def _expect_mention(text: str, message: str) -> None:
    pattern = ".*".join(map(re.escape, message.split(" ... ")))
    expect(re.search(pattern, text, re.DOTALL), f"the message lacks {message!r}: {text}")


def expect_good_error(
    error: BaseException, kind: type[LodflowError], message: str, caller: CodeType
) -> None:
    """Require a short lodflow error with a fix, which points at a line of `caller`.

    `message` is a part of its text, in which " ... " stands for anything.
    """
    text = str(error)
    if not isinstance(error, LodflowError) or type(error) is not kind:
        raise Mismatch(f"got {type(error).__name__}, expected {kind.__name__}: {text}") from error
    _expect_mention(text, message)
    expect(error.fix, f"the message offers no fix: {text}")
    expect(len(text.splitlines()) <= _MAX_MESSAGE_LINES, f"the message is too long: {text}")
    places = {(caller.co_filename, line) for line in _lines_of(caller)}
    expect(error.site in places, f"the message does not point at the caller's line: {text}")
    _expect_printed_alone(error)


def _expect_printed_alone(error: BaseException) -> None:
    text = str(error)
    is_chained = error.__cause__ or (error.__context__ and not error.__suppress_context__)
    expect(not is_chained, f"a second exception would be printed with it: {text}")
    if os.environ.get("LODFLOW_TRACEBACK") != "full":
        for frame, _ in traceback.walk_tb(error.__traceback__):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            # a third-party backend may also be named lodflow_NAME
            is_ours = package in errors._OUR_PACKAGES
            expect(not is_ours, f"the traceback shows {frame.f_code.co_filename}: {text}")


def _lines_of(code: CodeType) -> set[int | None]:
    inner = (_lines_of(each) for each in code.co_consts if isinstance(each, CodeType))
    return {line for _, _, line in code.co_lines()}.union(*inner)


def refused(kind: type[LodflowError], message: str) -> contextlib.AbstractContextManager[None]:
    """The `with` block must raise a good error that blames a line of the function around it."""
    return _refused(kind, message, inspect.stack(0)[1].frame.f_code)


@contextlib.contextmanager
def _refused(kind: type[LodflowError], message: str, caller: CodeType) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _tell_listeners(error)
        expect_good_error(error, kind, message, caller)
    else:
        raise Mismatch(f"nothing was raised, expected {kind.__name__}: {message}")


@contextlib.contextmanager
def reaches_caller(kind: type[Exception], message: str) -> Iterator[None]:
    """The `with` block must raise the user's own exception, with its type and none of our frames.

    `message` is a part of its text and notes, in which " ... " stands for anything.
    """
    try:
        yield
    except Exception as error:
        _tell_listeners(error)
        if type(error) is not kind:
            raise Mismatch(f"got {type(error).__name__}, expected {kind.__name__}") from error
        _expect_mention(_printed(error), message)
        _expect_printed_alone(error)
    else:
        raise Mismatch(f"nothing was raised, expected {kind.__name__}: {message}")


def _printed(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).rstrip()


def _tell_listeners(error: BaseException) -> None:
    for messages in _listeners:
        messages.append(_printed(error))


@contextlib.contextmanager
def listening() -> Iterator[list[str]]:
    """Collect, as a user sees them, the errors that `refused` and `reaches_caller` meet."""
    messages: list[str] = []
    _listeners.append(messages)
    try:
        yield messages
    finally:
        _listeners.pop()
