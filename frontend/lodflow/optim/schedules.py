"""Learning-rate schedules.

A schedule is any function from the number of steps taken so far to the rate. Optimizers call it
with a float64 scalar tensor, so one written in `ops` works inside a compiled step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from lodflow.optim.settings import setting
from lodflow_core import dtypes, ops
from lodflow_core.errors import ArgumentError, api
from lodflow_core.ops.inputs import whole_number
from lodflow_core.tensor import Tensor

Schedule = Callable[[Any], Tensor]


def _schedule(rate_at: Schedule) -> Schedule:
    return api(lambda step: rate_at(ops.cast(step, dtypes.FLOAT64)))


def _decay(what: str, lr: float, steps: int, final: float, remaining: Schedule) -> Schedule:
    lr, final = setting(what, "lr", lr), setting(what, "final", final)
    steps = whole_number(what, "steps", steps, 1)
    return _schedule(lambda step: final + (lr - final) * remaining(ops.minimum(step / steps, 1)))


@api
def linear_decay(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """From `lr` to `final` in a straight line over `steps`, then `final`."""
    return _decay("linear_decay", lr, steps, final, lambda done: 1 - done)


@api
def cosine_decay(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """From `lr` to `final` along half a cosine over `steps`, then `final`."""
    return _decay("cosine_decay", lr, steps, final, lambda done: (1 + ops.cos(math.pi * done)) / 2)


@api
def exponential_decay(lr: float, steps: int, factor: float, *, staircase: bool = False) -> Schedule:
    """`lr * factor ** (step / steps)`; with `staircase`, the exponent is rounded down."""
    what = "exponential_decay"
    lr, factor = setting(what, "lr", lr), setting(what, "factor", factor, positive=True)
    steps = whole_number(what, "steps", steps, 1)
    return _schedule(lambda step: lr * factor ** (step // steps if staircase else step / steps))


@api
def inverse_sqrt_decay(lr: float, steps: int) -> Schedule:
    """`lr` for `steps` steps, then falling with the root of the step."""
    lr = setting("inverse_sqrt_decay", "lr", lr)
    steps = whole_number("inverse_sqrt_decay", "steps", steps, 1)
    return _schedule(lambda step: lr * ops.sqrt(steps / ops.maximum(step, steps)))


@api
def piecewise_constant(boundaries: Sequence[int], rates: Sequence[float]) -> Schedule:
    """`rates[0]` at first, and `rates[i + 1]` from step `boundaries[i]` on."""
    what = "piecewise_constant"
    boundaries = [whole_number(what, "a boundary", boundary) for boundary in boundaries]
    rates = [setting(what, "a rate", rate) for rate in rates]
    if len(rates) != len(boundaries) + 1 or any(a >= b for a, b in pairwise(boundaries)):
        raise ArgumentError(
            f"{what}: the boundaries {boundaries} do not fit {len(rates)} rates.",
            fix="give rising boundaries, and one rate more than boundaries.",
        )

    def rate_at(step: Tensor) -> Tensor:
        rate = ops.full((), rates[0], dtypes.FLOAT64)
        for boundary, following in zip(boundaries, rates[1:], strict=True):
            rate = ops.where(step < boundary, rate, following)
        return rate

    return _schedule(rate_at)


@api
def warmup(schedule: float | Schedule, steps: int) -> Schedule:
    """A rate or a schedule, scaled by `(step + 1) / steps` during the first `steps` steps."""
    steps = whole_number("warmup", "steps", steps, 1)
    base = schedule if callable(schedule) else setting("warmup", "the rate", schedule)
    return _schedule(
        lambda step: ops.minimum((step + 1) / steps, 1) * (base(step) if callable(base) else base)
    )
