"""Checks of static arguments. Each error starts with `op_name` and names the argument."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.errors import ArgumentError, ArgumentTypeError

_REAL = (int, float, np.integer, np.floating)


def whole_number(op_name: str, name: str, value: Any, least: int | None = 0) -> int:
    """Check a static integer argument."""
    if type(value) is int and (-(2**63) if least is None else least) <= value < 2**63:
        return value
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_whole or (least is not None and int(value) < least):
        bound = "" if least is None else f" of {least} or more"
        raise ArgumentError(f"{op_name}: {name} is {shown(value)}.", fix=f"give an int{bound}.")
    if not -(2**63) <= int(value) < 2**63:
        raise ArgumentError(
            f"{op_name}: {name} does not fit in 64 bits.", fix="give a smaller int."
        )
    return int(value)


def real_number(
    op_name: str, name: str, value: Any, least: float = -math.inf, most: float = math.inf
) -> float:
    """Check a static, finite number."""
    is_real = isinstance(value, _REAL) and not isinstance(value, bool)
    if not (is_real and abs(value) < 2**63 and least <= value <= most):
        bounds = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"
        raise ArgumentError(
            f"{op_name}: {name} is {shown(value)}.",
            fix="give a finite number." if least == -math.inf else f"give a number {bounds}.",
        )
    return float(value)


def flag(op_name: str, name: str, value: object) -> bool:
    """Check a static truth value."""
    if not isinstance(value, (int, np.integer, np.bool_)) or value not in (0, 1):
        raise ArgumentError(f"{op_name}: {name} is {shown(value)}.", fix="give True or False.")
    return bool(value)


def shown(value: Any) -> str:
    """Format a wrong argument for an error message, on one line."""
    if hasattr(type(value), "describe") and hasattr(value, "block"):  # a tensor or a symbol
        return value.describe()
    return (
        f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else reprlib.repr(value)
    )


def one_of(op_name: str, name: str, value: object, choices: Sequence[str]) -> str:
    """Check that a static argument is one of the strings `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(
            f"{op_name}: {name} is {shown(value)}.",
            fix=f"use one of {', '.join(map(repr, choices))}.",
        )
    return value


def require_callable(op_name: str, **functions: object) -> None:
    """Check that each keyword argument is callable."""
    for name, function in functions.items():
        if not callable(function):
            raise ArgumentTypeError(
                f"{op_name}: {name} is a {type(function).__name__}, not a function.",
                fix="pass the function itself, or a lambda, without calling it.",
            )
