"""Per-thread state (the trace, gradient mode, the backend), and the lock on variables."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` spends 15 µs a step on enums
import functools
import io
import os
import threading
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol

from lodflow_core.errors import ArgumentError, Site, user_site

if TYPE_CHECKING:
    from lodflow_core.plugins.kernels import Backend
    from lodflow_core.tracing.builder import BlockBuilder


class GuardRecorder(Protocol):
    """What core tells whoever collects the guards of a trace."""

    def note_read(self, owner: Any, name: str) -> None: ...
    def note_store(self, owner: Any, name: str) -> None: ...
    def refuse_reuse(self, reason: str) -> None: ...


class _Context(threading.local):
    builder: BlockBuilder | None = None  # the block being traced; None when ops run at once
    recorder: GuardRecorder | None = None  # collects the guards of the function being traced
    grad_enabled: bool = True
    backend: Backend | None = None  # overrides the process-wide choice
    site: Site | None = None  # the user's line of the op that is being replayed
    pending: list[Any] | None = None  # state updates waiting for their commit
    quoted: list[Any] | None = None  # symbols formatted into an error template so far
    inside_op: bool = False  # inside an op that the NaN check treats as one unit
    seeds: Callable[[], int] | None = None  # another library's generator, in place of ours
    derived: dict[Any, Any] | None = None  # prepacked inputs of the running plan's loops


class _Updates:
    """What all threads share about writes to state."""

    latest = object()  # replaced after every in-place update, to invalidate prepacked weights
    lock = threading.RLock()  # held from reading state to writing what was computed from it


class _Interceptors:
    """Hooks that replace `apply` and every VJP. The NaN check sets them."""

    op: Callable[..., Any] | None = None
    gradient: Callable[..., Any] | None = None


context, updates, interceptors = _Context(), _Updates(), _Interceptors()
if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a child
    os.register_at_fork(after_in_child=lambda: setattr(updates, "lock", threading.RLock()))


class override(io.IOBase):
    """Set fields of the context inside a `with` block, or in each call of a decorated function.

    Ctrl-C can strike on entering any Python function, an `__exit__` too, and the fields would then
    stay set. IOBase's `__exit__` is written in C and only calls `close`, which here is C as well.
    """

    closed = True  # or `close` would be called again when this is freed

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __enter__(self) -> Any:
        if "close" in self.__dict__:
            raise ArgumentError(
                "This block has been entered before.", fix="make a new one for each `with`."
            )
        saved = [(name, getattr(context, name)) for name in self._fields]
        self.close = functools.partial(context.__dict__.update, saved)  # type: ignore[method-assign]
        try:
            context.__dict__.update(self._fields)
        except BaseException:
            self.close()
            raise
        return self._fields.get("backend")

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def decorated(*args: Any, **kwargs: Any) -> Any:
            with override(**self._fields):
                return function(*args, **kwargs)

        return decorated


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Switch gradients off inside a `with no_grad():` block, or in a decorated function."""
    block = override(grad_enabled=False)
    return block if function is None else block(function)


def guard(owner: object, attribute: str) -> None:
    """Make the current trace, if any, valid only while `owner.attribute` keeps its value."""
    if context.recorder is not None:
        context.recorder.note_read(owner, attribute)


def set_guarded(owner: object, attribute: str, value: object) -> None:
    """Set an attribute that traces guard. A compiled function sets it again at each call."""
    if context.recorder is not None:
        context.recorder.note_store(owner, attribute)
    object.__setattr__(owner, attribute, value)


def current_site() -> Site | None:
    """The user's line to which an op created now is attributed."""
    return context.site or user_site()


class uninterrupted:
    """Delay Ctrl-C until the `with` block ends, so that state is never half written."""

    __slots__ = ("_caught", "_handler")

    def __enter__(self) -> None:
        self._caught: tuple[Any, ...] | None = None
        self._handler: Any = None
        handler = _signal.getsignal(_signal.SIGINT)
        is_held = type(handler) is MethodType and type(handler.__self__) is uninterrupted
        if callable(handler) and not is_held:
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
