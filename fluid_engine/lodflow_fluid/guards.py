"""Context managers that stay in force until they are exited, as Fluid's do.

Scripts write `guard().__enter__()` and keep no reference. One made by `contextlib.contextmanager`
would be collected at once, and so run its `finally`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_entered: set[Any] = set()


class Guard(contextlib.ContextDecorator):
    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def _recreate_cm(self) -> Guard:
        return Guard(self._make)  # a decorated function may be running several times

    def __enter__(self) -> Any:
        self._manager = self._make()
        value = self._manager.__enter__()
        _entered.add(self._manager)
        return value

    def __exit__(self, *error: Any) -> Any:
        _entered.discard(self._manager)
        return self._manager.__exit__(*error)


def guard_function(function: Callable[..., Iterator[Any]]) -> Callable[..., Guard]:
    """As `contextlib.contextmanager`, but for a `Guard`."""
    make = contextlib.contextmanager(function)

    @functools.wraps(function)
    def guard(*args: Any, **kwargs: Any) -> Guard:
        return Guard(lambda: make(*args, **kwargs))

    return guard
