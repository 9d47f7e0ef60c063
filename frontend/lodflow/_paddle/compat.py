"""Paddle's helpers for code that had to run on Python 2 as well."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

__all__ = ["floor_division", "get_exception_message", "long_type", "round", "to_bytes", "to_text"]

int_type = long_type = int


def _converted(value: Any, convert: Callable[[Any], Any], inplace: bool) -> Any:
    new: Any
    if isinstance(value, dict):
        new = {convert(key): convert(item) for key, item in value.items()}
    elif isinstance(value, list | set):
        new = type(value)(map(convert, value))
    else:
        return convert(value)
    if not inplace:
        return new
    value.clear()
    (value.extend if isinstance(value, list) else value.update)(new)
    return value


def to_text(obj: Any, encoding: str = "utf-8", inplace: bool = False) -> Any:
    """Bytes as a string, also inside a list, a set or a dict."""
    return _converted(obj, lambda x: x.decode(encoding) if isinstance(x, bytes) else x, inplace)


def to_bytes(obj: Any, encoding: str = "utf-8", inplace: bool = False) -> Any:
    """A string as bytes, also inside a list, a set or a dict."""
    return _converted(obj, lambda x: x.encode(encoding) if isinstance(x, str) else x, inplace)


def round(x: float, d: int = 0) -> float:
    """`x` rounded to `d` decimals, with halves away from zero."""
    return math.copysign(math.floor(abs(x) * 10**d + 0.5) / 10**d, x)


def floor_division(x: Any, y: Any) -> Any:
    return x // y


def get_exception_message(exc: BaseException) -> str:
    return str(exc)
