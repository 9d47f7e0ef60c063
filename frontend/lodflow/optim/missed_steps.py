"""How many steps one parameter has missed, which Adam's bias correction depends on."""

from __future__ import annotations

from typing import Any

from lodflow_core.base import guard
from lodflow_core.plugins import Device
from lodflow_core.tensor import Tensor, Variable


class MissedSteps(Variable):
    """A count of skipped updates. Programs read it only once the parameter has missed a step."""

    __slots__ = ("is_used",)
    is_used: bool
    default = 0  # the value to load from a checkpoint that lacks it

    def adopt(self, data: Any, device: Device | None, changed: bool = True) -> None:
        super().adopt(data, device, changed)
        if not getattr(self, "is_used", False):
            self.is_used = bool(data if device is None else device.to_host(data))

    def add(self, missed: Any) -> None:
        """Add `missed`, an int64 scalar, to the count."""
        self.is_used = True
        self.assign(self + missed)

    def own_step(self, step: Tensor) -> Tensor:
        """The number of this parameter's update, given that of the optimizer's."""
        guard(self, "is_used")
        return step - self if self.is_used else step
