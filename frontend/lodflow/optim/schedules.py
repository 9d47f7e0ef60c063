"""Learning-rate schedules.

A schedule is any function from the number of steps taken so far to the rate. Optimizers call it
with a float64 scalar tensor, so one written in `ops` works inside a compiled step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from lodflow.optim.settings import listed, setting
from lodflow_core import dtypes
from lodflow_core.base import flag, whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_core.tensor import Tensor
from lodflow_ops import functional as ops

Schedule = Callable[[Any], Any]


@dataclass(frozen=True)
class _Schedule:
    """A function of the step with its settings. Unlike a closure, it can be pickled."""

    rate_at: Callable[..., Tensor]
    settings: tuple[Any, ...]

    @api
    def __call__(self, step: Any) -> Tensor:
        return self.rate_at(ops.cast(step, dtypes.FLOAT64), *self.settings)

    def __repr__(self) -> str:
        return f"{self.rate_at.__name__.lstrip('_')}({', '.join(map(repr, self.settings))})"


def _decay_settings(caller: str, lr: float, steps: int, final: float) -> tuple[float, int, float]:
    steps = whole_number(caller, "steps", steps, 1)
    return setting(caller, "lr", lr), steps, setting(caller, "final", final)


def _linear_decay(step: Tensor, lr: float, steps: int, final: float) -> Tensor:
    return final + (lr - final) * (1 - ops.minimum(step / steps, 1))


@api
def linear_decay(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """From `lr` to `final` in a straight line over `steps`, then `final`."""
    return _Schedule(_linear_decay, _decay_settings("linear_decay", lr, steps, final))


def _cosine_decay(step: Tensor, lr: float, steps: int, final: float) -> Tensor:
    return final + (lr - final) * (1 + ops.cos(math.pi * ops.minimum(step / steps, 1))) / 2


@api
def cosine_decay(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """From `lr` to `final` along half a cosine over `steps`, then `final`."""
    return _Schedule(_cosine_decay, _decay_settings("cosine_decay", lr, steps, final))


def _exponential_decay(
    step: Tensor, lr: float, steps: int, factor: float, staircase: bool
) -> Tensor:
    return lr * factor ** (step // steps if staircase else step / steps)


@api
def exponential_decay(lr: float, steps: int, factor: float, *, staircase: bool = False) -> Schedule:
    """`lr * factor ** (step / steps)`; with `staircase`, the exponent is rounded down."""
    caller = "exponential_decay"
    lr, factor = setting(caller, "lr", lr), setting(caller, "factor", factor, positive=True)
    steps, staircase = whole_number(caller, "steps", steps, 1), flag(caller, "staircase", staircase)
    return _Schedule(_exponential_decay, (lr, steps, factor, staircase))


def _inverse_sqrt_decay(step: Tensor, lr: float, steps: int) -> Tensor:
    return lr * ops.sqrt(steps / ops.maximum(step, steps))


@api
def inverse_sqrt_decay(lr: float, steps: int) -> Schedule:
    """`lr` for `steps` steps, then falling with the root of the step."""
    lr = setting("inverse_sqrt_decay", "lr", lr)
    steps = whole_number("inverse_sqrt_decay", "steps", steps, 1)
    return _Schedule(_inverse_sqrt_decay, (lr, steps))


def _piecewise_constant(step: Tensor, boundaries: list[int], rates: list[float]) -> Tensor:
    rate = ops.full((), rates[0], dtypes.FLOAT64)
    for boundary, following in zip(boundaries, rates[1:], strict=True):
        rate = ops.where(step < boundary, rate, following)
    return rate


@api
def piecewise_constant(boundaries: Sequence[int], rates: Sequence[float]) -> Schedule:
    """`rates[0]` at first, and `rates[i + 1]` from step `boundaries[i]` on."""
    caller = "piecewise_constant"
    boundaries, rates = listed(caller, "boundaries", boundaries), listed(caller, "rates", rates)
    boundaries = [whole_number(caller, "a boundary", boundary) for boundary in boundaries]
    rates = [setting(caller, "a rate", rate) for rate in rates]
    if len(rates) != len(boundaries) + 1 or any(a >= b for a, b in pairwise(boundaries)):
        raise ArgumentError(
            f"{caller}: the boundaries {boundaries} do not fit {len(rates)} rates.",
            fix="give rising boundaries, and one rate more than boundaries.",
        )
    return _Schedule(_piecewise_constant, (boundaries, rates))


def _warmup(step: Tensor, base: float | Schedule, steps: int) -> Tensor:
    return ops.minimum((step + 1) / steps, 1) * (base(step) if callable(base) else base)


@api
def warmup(schedule: float | Schedule, steps: int) -> Schedule:
    """A rate or a schedule, scaled by `(step + 1) / steps` during the first `steps` steps."""
    base = schedule if callable(schedule) else setting("warmup", "the rate", schedule)
    return _Schedule(_warmup, (base, whole_number("warmup", "steps", steps, 1)))
