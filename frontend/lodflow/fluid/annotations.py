"""Marks for a library's own functions."""

import functools
import sys
from collections.abc import Callable
from typing import Any

__all__ = ["deprecated"]


def deprecated(since: str, instead: str, extra_message: str = "") -> Callable[..., Any]:
    """A decorator whose function says on standard error, at each call, what replaces it."""

    def decorate(func: Callable[..., Any]) -> Callable[..., Any]:
        notice = f"{func.__name__} is deprecated since {since}: use {instead}. {extra_message}"

        @functools.wraps(func)
        def call(*args: Any, **kwargs: Any) -> Any:
            print(notice.strip(), file=sys.stderr)
            return func(*args, **kwargs)

        return call

    return decorate
