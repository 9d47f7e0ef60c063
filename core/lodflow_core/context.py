"""What the current thread is doing: tracing or running, with or without gradients."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` spends 15 µs a step on enums
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lodflow_core.errors import Site, user_site

if TYPE_CHECKING:
    from lodflow_core.backend import Backend
    from lodflow_core.tracing import Scope


class _Context(threading.local):
    scope: Scope | None = None  # the block being traced; None when ops run at once
    grad_enabled: bool = True
    backend: Backend | None = None  # overrides the process-wide choice
    site: Site | None = None  # stands in for the user's line while ops are replayed
    pending: list[Any] | None = None  # state updates waiting for their commit
    quoted: list[Any] | None = None  # symbols met while an error message is templated
    inside_op: bool = False  # the ops made now are parts of one that the NaN check judges whole
    derived: dict[Any, Any] | None = None  # what the running plan's loops keep between steps


class _Updates:
    """`latest` becomes another object after every update of state in place, in any thread."""

    latest = object()


context, updates = _Context(), _Updates()


class override:
    """Set fields of the context inside a `with` block."""

    __slots__ = ("_fields", "_saved")

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __enter__(self) -> None:
        self._saved = [(name, getattr(context, name)) for name in self._fields]
        context.__dict__.update(self._fields)

    def __exit__(self, *exception: object) -> None:
        context.__dict__.update(self._saved)


@contextmanager
def _without_gradients() -> Iterator[None]:
    with override(grad_enabled=False):
        yield


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Record nothing for gradients inside a `with no_grad():` block, or a decorated function."""
    return _without_gradients() if function is None else _without_gradients()(function)


def current_site() -> Site | None:
    """The user's line that an op made now belongs to."""
    return context.site or user_site()


class uninterrupted:
    """Hold Ctrl-C back until the block ends, so that state is never half written."""

    __slots__ = ("_caught", "_handler")

    def __enter__(self) -> None:
        self._caught: tuple[Any, ...] | None = None
        self._handler: Any = None
        if callable(handler := _signal.getsignal(_signal.SIGINT)):
            try:
                _signal.signal(_signal.SIGINT, self._hold)
            except ValueError:  # only the main thread may, and only it is interrupted
                return
            self._handler = handler

    def _hold(self, *arguments: Any) -> None:
        self._caught = arguments

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._caught is not None:
                self._handler(*self._caught)
