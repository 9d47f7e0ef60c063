"""A running weighted mean, on the host."""

from __future__ import annotations

from typing import Any

from lodflow.fluid.metrics import as_number, as_numbers
from lodflow_core.errors import ArgumentError, api

__all__ = ["WeightedAverage"]


class WeightedAverage:
    """The mean of the numbers or arrays that were added, each counted `weight` times."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.numerator: Any = None
        self.denominator: Any = None

    @api
    def add(self, value: Any, weight: Any) -> None:
        op_name = "WeightedAverage.add"
        value, weight = as_numbers(op_name, "value", value), as_number(op_name, "weight", weight)
        if self.numerator is None:
            self.numerator, self.denominator = value * weight, weight
        else:
            self.numerator = self.numerator + value * weight
            self.denominator = self.denominator + weight

    @api
    def eval(self) -> Any:
        if self.numerator is None or self.denominator == 0:
            raise ArgumentError("This WeightedAverage holds nothing yet.", fix="call add first.")
        return self.numerator / self.denominator
