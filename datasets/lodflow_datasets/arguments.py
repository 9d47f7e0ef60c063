"""Checks of the arguments that many calls share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodflow_core.base import listed, nearest, shorten, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError


def whole_numbers(op_name: str, name: str, values: Any) -> list[int]:
    if not isinstance(values, list | tuple | range | np.ndarray):
        raise ArgumentTypeError(f"{name} is {shorten(values)}, not a list of whole numbers.")
    return [whole_number(op_name, f"an item of {name}", value, 1) for value in values]


def count_or_all(op_name: str, name: str, value: Any, least: int = 0) -> int | None:
    """Read a count for which None and -1 mean no limit."""
    unlimited = value is None or (isinstance(value, int) and value == -1)
    return None if unlimited else whole_number(op_name, name, value, least)


def worker_count(op_name: str, value: Any) -> int:
    return 1 if value is None else whole_number(op_name, "num_parallel_workers", value, 1)


def function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise ArgumentTypeError(f"{name} is {shorten(value)}, not a function.")
    return value


def unsupported(op_name: str, **given: Any) -> None:
    """Refuse the arguments that MindSpore has and lodflow cannot honour."""
    for name, value in given.items():
        if value is not None:
            raise ArgumentError(f"{op_name}: {name}= is not supported.", fix="leave it out.")


def element_dtype(name: str, value: Any) -> np.dtype[Any]:
    """Read a NumPy dtype, or an object that prints as one, such as `mindspore.int32`."""
    for candidate in (value, str(value).lower().replace("string", "str")):
        try:
            dtype = np.dtype(candidate)
        except (TypeError, ValueError):
            continue
        if value is not None and dtype.kind in "biufUS":
            return dtype
    raise ArgumentTypeError(f"{name} holds {shorten(value)}, not a type such as 'int32' or 'str'.")


def column_list(name: str, value: Any) -> tuple[str, ...]:
    """Read one column name, or a list of different ones."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(n, str) and n for n in names):
        raise ArgumentTypeError(f"{name} is {shorten(value)}, not a column name or a list of them.")
    if not names:
        raise ArgumentError(f"{name} names no column.")
    if len(set(names)) < len(names):
        twice = next(n for n in names if names.count(n) > 1)
        raise ArgumentError(
            f"{name} would hold the column {twice!r} twice.", fix="give each its own name."
        )
    return tuple(names)


def column_places(name: str, value: Any, columns: Sequence[str]) -> list[int]:
    """Return where each named column stands among `columns`."""
    names = column_list(name, value)
    for wanted in names:
        if wanted not in columns:
            raise ArgumentError(
                f"{name}: there is no column {wanted!r}.",
                f"The columns are {listed(columns)}.",
                nearest(wanted, columns),
            )
    return [columns.index(wanted) for wanted in names]
