"""Decorators that keep the signature of what they wrap."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

__all__ = ["signature_safe_contextmanager", "wrap_decorator"]

_Function = Callable[..., Any]


def wrap_decorator(decorator_func: Callable[[_Function], _Function]) -> _Function:
    """A decorator like the one given, whose result has the function's name, doc and signature."""

    def decorate(func: _Function) -> _Function:
        @functools.wraps(func)
        def call(*args: Any, **kwargs: Any) -> Any:
            return decorator_func(func)(*args, **kwargs)

        return call

    return decorate


signature_safe_contextmanager = contextlib.contextmanager
