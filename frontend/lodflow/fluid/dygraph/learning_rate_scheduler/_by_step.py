"""Learning rates that follow the step. The schedules of `fluid.layers` use the same formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lodflow.optim.settings import listed, setting
from lodflow_core.base import flag, real_number
from lodflow_core.errors import ArgumentError, CheckpointError, api
from lodflow_core.tensor import Tensor
from lodflow_fluid.eager.conversion import require_dygraph
from lodflow_fluid.eager.state_dicts import require_state_dict
from lodflow_fluid.eager.variable import VarBase
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike, numpy_dtype


class Arithmetic(NamedTuple):
    """What a formula needs beyond Python's operators: on numbers, or as ops of a program."""

    number: Callable[[Any], Any]  # a setting, as an operand beside numbers
    value: Callable[[Any], Any]  # a setting, in the same form as the step
    floor_divide: Callable[[Any, Any], Any]
    ceil_divide: Callable[[Any, Any], Any]
    minimum: Callable[[Any, Any], Any]
    maximum: Callable[[Any, Any], Any]
    exp: Callable[[Any], Any]
    cos: Callable[[Any], Any]


_ON_NUMBERS = Arithmetic(
    number=float,
    value=float,
    floor_divide=lambda a, b: math.floor(a / b),
    ceil_divide=lambda a, b: math.ceil(a / b),
    minimum=min,
    maximum=max,
    exp=math.exp,
    cos=math.cos,
)


class LearningRateDecay:
    """Base of the schedules. `step()` gives the rate at `step_num`, as a number or a variable.

    The optimizer calls the schedule once for each update, which adds `step` to `step_num`.
    """

    keys: Sequence[str] = ("step_num",)  # the attributes that are its state

    @api
    def __init__(self, begin: int = 0, step: int = 1, dtype: VarTypeLike = "float32") -> None:
        self.step_num, self.step_size, self.dtype = begin, step, dtype
        self._amount("begin", begin), self._number("step", step), numpy_dtype(dtype)

    def _number(self, name: str, value: Any) -> Any:
        is_variable = isinstance(value, Variable)
        return value if is_variable else real_number(type(self).__name__, name, value)

    def _amount(self, name: str, value: Any) -> float:
        return setting(type(self).__name__, name, value)

    def _positive(self, name: str, value: Any) -> Any:
        is_variable = isinstance(value, Variable)
        return value if is_variable else setting(type(self).__name__, name, value, positive=True)

    def step(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define step().")

    def _current(self) -> Any:
        return self.create_lr_var(self.step())

    @api
    def __call__(self) -> Any:
        rate = self._current()
        self.step_num += self.step_size
        return rate

    @api
    def create_lr_var(self, lr: Any) -> Any:
        """The number `lr` as a variable of shape [1]."""
        require_dygraph(type(self).__name__, "or use a schedule of fluid.layers")
        if isinstance(lr, Variable):
            return lr
        lr = lr.item() if isinstance(lr, np.ndarray) and lr.size == 1 else lr
        return VarBase.of(
            Tensor.wrap(np.array([self._number("the rate", lr)], numpy_dtype(self.dtype)))
        )

    def _state_keys(self) -> None:
        """A subclass with more state sets `self.keys` here."""

    def state_dict(self) -> dict[str, Any]:
        """Where the schedule stands, as Python numbers."""
        self._state_keys()
        state = {key: vars(self)[key] for key in self.keys if key in vars(self)}
        return {key: x.numpy().item() if isinstance(x, Variable) else x for key, x in state.items()}

    @api
    def set_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        self._state_keys()
        for key in self.keys:
            if key not in require_state_dict("set_dict", state_dict):
                raise CheckpointError(
                    f"The state dict has no {key!r} for the {type(self).__name__}.",
                    fix="load the state of an optimizer that had the same kind of schedule.",
                )
        vars(self).update({key: state_dict[key] for key in self.keys})


class PiecewiseDecay(LearningRateDecay):
    @api
    def __init__(
        self,
        boundaries: Sequence[int],
        values: Sequence[float],
        begin: int,
        step: int = 1,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(begin, step, dtype)
        op_name = "PiecewiseDecay"
        self.boundaries = [
            real_number(op_name, "a boundary", x) for x in listed(op_name, "boundaries", boundaries)
        ]
        self.values = [
            real_number(op_name, "a value", x) for x in listed(op_name, "values", values)
        ]
        if len(self.values) != len(self.boundaries) + 1:
            raise ArgumentError(
                f"{op_name}: {len(self.values)} values come with {len(self.boundaries)} "
                "boundaries.",
                fix="give one value more than there are boundaries.",
            )

    def step(self) -> Any:
        ahead = (at for at, boundary in enumerate(self.boundaries) if self.step_num < boundary)
        return self.create_lr_var(self.values[next(ahead, -1)])


class FormulaDecay(LearningRateDecay):
    """A schedule whose one formula serves dygraph and static programs."""

    def _formula(self, step: Any, calc: Arithmetic) -> Any:
        raise NotImplementedError

    def step(self) -> Any:
        return self.create_lr_var(self._formula(self.step_num, _ON_NUMBERS))


class _PeriodicDecay(FormulaDecay):
    @api
    def __init__(
        self,
        learning_rate: Any,
        decay_steps: int,
        decay_rate: float,
        staircase: bool = False,
        begin: int = 0,
        step: int = 1,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(begin, step, dtype)
        self.learning_rate = self._number("the learning rate", learning_rate)
        self.decay_steps = self._positive("decay_steps", decay_steps)
        self.decay_rate = self._amount("decay_rate", decay_rate)
        self.staircase = flag(type(self).__name__, "staircase", staircase)

    def _periods(self, step: Any, calc: Arithmetic) -> Any:
        period = calc.value(self.decay_steps)
        return calc.floor_divide(step, period) if self.staircase else step / period


class NaturalExpDecay(_PeriodicDecay):
    def _formula(self, step: Any, calc: Arithmetic) -> Any:
        return calc.exp(self._periods(step, calc) * -self.decay_rate) * self.learning_rate


class ExponentialDecay(_PeriodicDecay):
    def _formula(self, step: Any, calc: Arithmetic) -> Any:
        return self.decay_rate ** self._periods(step, calc) * self.learning_rate


class InverseTimeDecay(_PeriodicDecay):
    def _formula(self, step: Any, calc: Arithmetic) -> Any:
        return self.learning_rate / (self._periods(step, calc) * self.decay_rate + 1.0)


class PolynomialDecay(FormulaDecay):
    @api
    def __init__(
        self,
        learning_rate: Any,
        decay_steps: int,
        end_learning_rate: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        begin: int = 0,
        step: int = 1,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(begin, step, dtype)
        self.learning_rate = self._number("the learning rate", learning_rate)
        self.decay_steps = self._positive("decay_steps", decay_steps)
        self.end_learning_rate = self._number("end_learning_rate", end_learning_rate)
        self.power, self.cycle = (
            self._amount("power", power),
            flag("PolynomialDecay", "cycle", cycle),
        )

    def _formula(self, step: Any, calc: Arithmetic) -> Any:
        span = calc.value(self.decay_steps)
        if self.cycle:
            span = span * calc.maximum(calc.ceil_divide(step, span), calc.value(1.0))
        left = (calc.maximum(span - step, calc.value(0.0)) / span) ** self.power
        return left * (self.learning_rate - self.end_learning_rate) + self.end_learning_rate


class CosineDecay(FormulaDecay):
    @api
    def __init__(
        self,
        learning_rate: Any,
        step_each_epoch: int,
        epochs: int,
        begin: int = 0,
        step: int = 1,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(begin, step, dtype)
        self.learning_rate = self._number("the learning rate", learning_rate)
        self.step_each_epoch = self._positive("step_each_epoch", step_each_epoch)
        self.epochs = self._positive("epochs", epochs)

    def _formula(self, step: Any, calc: Arithmetic) -> Any:
        epoch = calc.floor_divide(step, calc.value(self.step_each_epoch))
        angle = epoch * (math.pi / calc.number(self.epochs))
        return (calc.cos(angle) + 1.0) * 0.5 * self.learning_rate


class NoamDecay(FormulaDecay):
    @api
    def __init__(
        self,
        d_model: Any,
        warmup_steps: int,
        begin: int = 1,
        step: int = 1,
        dtype: VarTypeLike = "float32",
        learning_rate: Any = 1.0,
    ) -> None:
        super().__init__(begin, step, dtype)
        self.learning_rate = self._number("the learning rate", learning_rate)
        self.d_model = self._positive("d_model", d_model)
        self.warmup_steps = self._positive("warmup_steps", warmup_steps)

    def _formula(self, step: Any, calc: Arithmetic) -> Any:
        shape = calc.minimum(step**-0.5, step * calc.number(self.warmup_steps) ** -1.5)
        return shape * (self.learning_rate * calc.number(self.d_model) ** -0.5)

    def step(self) -> Any:
        return super().step() if self.step_num else self.create_lr_var(self.learning_rate * 0.0)


class LinearLrWarmup(LearningRateDecay):
    """As in Fluid, the rate rises from 0 by (end_lr - start_lr) / warmup_steps a step."""

    @api
    def __init__(
        self,
        learning_rate: Any,
        warmup_steps: int,
        start_lr: float,
        end_lr: float,
        begin: int = 1,
        step: int = 1,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(begin, step, dtype)
        if not isinstance(learning_rate, LearningRateDecay):
            learning_rate = self._number("the learning rate", learning_rate)
        self.learning_rate = learning_rate
        self.warmup_steps = self._amount("warmup_steps", warmup_steps)
        rise = self._number("end_lr", end_lr) - self._number("start_lr", start_lr)
        self.lr_ratio_before_warmup = rise / (self.warmup_steps or 1)

    def step(self) -> Any:
        if self.step_num < self.warmup_steps:
            return self.lr_ratio_before_warmup * self.step_num
        rate = self.learning_rate
        return rate._current() if isinstance(rate, LearningRateDecay) else rate

    @api
    def __call__(self) -> Any:
        rate = super().__call__()
        if isinstance(self.learning_rate, LearningRateDecay):
            self.learning_rate()  # it counts the steps of the warm-up too
        return rate

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if isinstance(self.learning_rate, LearningRateDecay):
            state["learning_rate"] = self.learning_rate.state_dict()
        return state

    @api
    def set_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "learning_rate" in state_dict and isinstance(self.learning_rate, LearningRateDecay):
            self.learning_rate.set_dict(state_dict["learning_rate"])
        super().set_dict(state_dict)
