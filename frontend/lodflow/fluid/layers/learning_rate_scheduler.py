"""Learning rates that change with the step. In dygraph, each returns a `LearningRateDecay`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from lodflow.fluid.dygraph import learning_rate_scheduler as decays
from lodflow.fluid.dygraph.learning_rate_scheduler._by_step import Arithmetic, FormulaDecay
from lodflow.fluid.layers import nn, ops, tensor
from lodflow.fluid.layers.nn._step_counter import autoincreased_step_counter
from lodflow_core.errors import api
from lodflow_fluid import unique_name
from lodflow_fluid.graph.default_programs import default_main_program, in_dygraph_mode
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import OpRole

__all__ = [
    "cosine_decay",
    "exponential_decay",
    "inverse_time_decay",
    "linear_lr_warmup",
    "natural_exp_decay",
    "noam_decay",
    "piecewise_decay",
    "polynomial_decay",
]


def _decay_step_counter(begin: int = 0) -> Variable:
    """The number of this run, from `begin`, as float32 [1]. All schedules share it."""
    return tensor.cast(autoincreased_step_counter("@LR_DECAY_COUNTER@", begin), "float32")


@contextmanager
def _scheduling(begin: int = 0) -> Iterator[Variable]:
    program = default_main_program()
    with program._lr_schedule_guard(bool(program._current_role & OpRole.Optimize)):
        yield _decay_step_counter(begin)


def _constant(value: Any) -> Variable:
    return value if isinstance(value, Variable) else tensor.fill_constant([1], "float32", value)


def _persisted(name: str, rate: Variable) -> Variable:
    """Store the rate in a persistable variable, under the name that Fluid's checkpoints use."""
    block = default_main_program().global_block()
    name = unique_name.generate(f"{name}_copy") if block.has_var(name) else name
    kept = tensor.create_global_var([1], 0.0, rate.dtype, persistable=True, name=name)
    tensor.assign(rate, kept)
    return kept


def _whole_periods(step: Variable, period: Variable) -> Variable:
    """floor(step / period), computed exactly. XLA's division could come out one short."""
    return ops.round((step - step % period) / period)


_AS_OPS = Arithmetic(
    number=lambda x: x,
    value=_constant,
    floor_divide=_whole_periods,
    ceil_divide=lambda a, b: _whole_periods(a, b) + (a % b > 0).astype("float32"),
    minimum=nn.elementwise_min,
    maximum=nn.elementwise_max,
    exp=ops.exp,
    cos=ops.cos,
)


def _scheduled(decay: FormulaDecay) -> Any:
    """In dygraph the schedule itself, and otherwise its formula as ops on the step counter."""
    if in_dygraph_mode():
        return decay
    with _scheduling(decay.step_num) as step:
        return decay._formula(step, _AS_OPS)


@api
def noam_decay(d_model: Any, warmup_steps: int, learning_rate: Any = 1.0) -> Any:
    """learning_rate / sqrt(d_model) * min(t ** -0.5, t * warmup_steps ** -1.5), with t from 1."""
    return _scheduled(decays.NoamDecay(d_model, warmup_steps, learning_rate=learning_rate))


@api
def exponential_decay(
    learning_rate: Any, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Any:
    """learning_rate * decay_rate ** (t / decay_steps); `staircase` rounds the exponent down."""
    return _scheduled(decays.ExponentialDecay(learning_rate, decay_steps, decay_rate, staircase))


@api
def natural_exp_decay(
    learning_rate: Any, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Any:
    """learning_rate * exp(-decay_rate * t / decay_steps); `staircase` rounds the quotient down."""
    return _scheduled(decays.NaturalExpDecay(learning_rate, decay_steps, decay_rate, staircase))


@api
def inverse_time_decay(
    learning_rate: Any, decay_steps: int, decay_rate: float, staircase: bool = False
) -> Any:
    """learning_rate / (1 + decay_rate * t / decay_steps); `staircase` rounds the quotient down."""
    return _scheduled(decays.InverseTimeDecay(learning_rate, decay_steps, decay_rate, staircase))


@api
def polynomial_decay(
    learning_rate: Any,
    decay_steps: int,
    end_learning_rate: float = 0.0001,
    power: float = 1.0,
    cycle: bool = False,
) -> Any:
    """Falls to `end_learning_rate` as (1 - t / decay_steps) ** power, and stays there.

    With `cycle`, the end moves on by `decay_steps` whenever it is passed.
    """
    return _scheduled(
        decays.PolynomialDecay(learning_rate, decay_steps, end_learning_rate, power, cycle)
    )


@api
def piecewise_decay(boundaries: Sequence[int], values: Sequence[float]) -> Any:
    """values[0] until step boundaries[0], then values[1], and so on."""
    decay = decays.PiecewiseDecay(boundaries, values, 0)
    if in_dygraph_mode():
        return decay
    with _scheduling() as step:
        # The first boundary that lies ahead decides, even if they are out of order.
        passed = (
            tensor.assign(np.maximum.accumulate([-1, *decay.boundaries], dtype="float32")) <= step
        )
        piece = nn.reduce_sum(tensor.cast(passed, "int64")) - 1
        rates = tensor.assign(np.array(decay.values, "float32"))
        return _persisted("learning_rate", nn.gather(rates, piece))


@api
def cosine_decay(learning_rate: Any, step_each_epoch: int, epochs: int) -> Any:
    """learning_rate * (cos(pi * epoch / epochs) + 1) / 2, where the epoch is a whole number."""
    return _scheduled(decays.CosineDecay(learning_rate, step_each_epoch, epochs))


@api
def linear_lr_warmup(learning_rate: Any, warmup_steps: int, start_lr: float, end_lr: float) -> Any:
    """Goes from `start_lr` towards `end_lr` for `warmup_steps`, and is `learning_rate` after that.

    `learning_rate` may be another schedule, which counts the steps of the warm-up too.
    """
    decay = decays.LinearLrWarmup(learning_rate, warmup_steps, start_lr, end_lr)
    if in_dygraph_mode():
        return decay
    with _scheduling() as step:
        later = _constant(decay.learning_rate)
        early = (step * decay.lr_ratio_before_warmup + start_lr).astype(later.dtype)
        piece = (step >= decay.warmup_steps).astype("int64")
        return _persisted("learning_rate_warmup", nn.gather(tensor.concat([early, later]), piece))
