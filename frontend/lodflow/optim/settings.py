"""Checks of the arguments that optimizers and schedules are given."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from lodflow_core.errors import ArgumentError, ArgumentTypeError
from lodflow_core.tensor import Tensor


def setting(
    caller: str, name: str, value: Any, below: float = math.inf, positive: bool = False
) -> float:
    """A number from 0 (or above 0, if `positive`) up to, but not including, `below`."""
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < below or (positive and value == 0):
        low = "above 0" if positive else "of 0 or more"
        high = "" if below == math.inf else f", below {below:g}"
        raise ArgumentError(
            f"{caller}: {name} is {value!r:.60}.", fix=f"give a number {low}{high}."
        )
    return float(value)


def listed(caller: str, name: str, items: object) -> list[Any]:
    """`items` as a list. A tensor or a dict can be iterated too, but is never what was meant."""
    if not isinstance(items, Iterable) or isinstance(items, Tensor | Mapping | str):
        raise ArgumentTypeError(
            f"{caller}: {name} must be a list, not a {type(items).__name__}.",
            fix="put them in a list, even if there is only one.",
        )
    return list(items)
