"""Checks of the numbers that optimizers and schedules are given."""

from __future__ import annotations

import math
import numbers
from typing import Any

from lodflow_core.errors import ArgumentError


def setting(
    what: str, name: str, value: Any, below: float = math.inf, positive: bool = False
) -> float:
    """A number from 0 (or above 0, if `positive`) up to, but not including, `below`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < below or (positive and value == 0):
        low = "above 0" if positive else "of 0 or more"
        high = "" if below == math.inf else f", below {below:g}"
        raise ArgumentError(f"{what}: {name} is {value!r}.", fix=f"give a number {low}{high}.")
    return float(value)
