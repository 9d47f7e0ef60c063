"""Optimizers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from lodflow import _state
from lodflow.nn import strays
from lodflow.optim import reach
from lodflow.optim.clipping import clip_by_global_norm, clip_by_value
from lodflow.optim.master_weights import MasterWeights, update_with
from lodflow.optim.missed_steps import MissedSteps
from lodflow.optim.schedules import Schedule
from lodflow.optim.settings import listed, setting
from lodflow_core import autodiff, dispatch, dtypes
from lodflow_core.base import Absent, Unsettable, context, flag, guard, override, set_guarded
from lodflow_core.base import updates as state_updates
from lodflow_core.control import cond
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    GradientError,
    UnknownAttributeError,
    api,
    plural,
)
from lodflow_core.primitives import (
    RangeReport,
    SparseRows,
    checked_ids,
    dense,
    operand,
    require_integer,
    require_rank,
    require_shape,
    widened,
)
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import view
from lodflow_ops import functional as ops
from lodflow_ops import updates

_MIN_ROW_ID = -(2**62)  # any negative id marks a row to leave out
_FIXED = frozenset(
    {"betas", "clip_norm", "clip_value", "epsilon", "momentum", "nesterov", "weight_decay"}
    | {"parameters", "steps"}
)


class Optimizer:
    """Base of the optimizers.

    `lr` is a number or a schedule. `clip_value` bounds each element of the gradients, and then
    `clip_norm` bounds their global norm. Parameters that are frozen, or that the loss does not
    use, are left alone.
    """

    step = Absent("call optimizer.minimize(loss), which does backward and step in one.")
    zero_grad = Absent("leave it out: gradients are never stored.")
    learning_rate = Unsettable("use optimizer.lr.")
    param_groups = Unsettable("use optimizer.lr; give each group of parameters its own optimizer.")

    def __init__(
        self,
        parameters: Iterable[Variable],
        lr: float | Schedule,
        weight_decay: float,
        clip_norm: float | None,
        clip_value: float | None,
        slots: Sequence[str],
    ) -> None:
        caller = type(self).__name__
        is_listed = isinstance(parameters, Iterable) and not isinstance(parameters, Tensor)
        given = list(parameters) if is_listed else []
        if not given or not all(isinstance(x, Variable) and x.dtype.kind == "f" for x in given):
            has_groups = any(isinstance(x, dict) for x in given)
            raise ArgumentTypeError(
                f"{caller} needs a list of one or more parameters.",
                fix="give each group of parameters its own optimizer."
                if has_groups
                else "pass model.parameters(), or a list of nn.Parameter.",
            )
        self._parameters = tuple(dict.fromkeys(given))
        strays.claim(self._parameters)
        self._weight_decay = setting(caller, "weight_decay", weight_decay)
        self._clip_norm, self._clip_value = (
            None if limit is None else setting(caller, name, limit, positive=True)
            for name, limit in (("clip_norm", clip_norm), ("clip_value", clip_value))
        )
        self._step, self._rate = Variable(0), Variable(0.0, dtypes.FLOAT64)
        self._step.name, self._rate.name = "step", "lr"
        self._schedule: Schedule | None = None
        with override(builder=None):
            self.lr = lr
        self._slots: list[dict[str, Any]] = [
            {name: Variable(np.zeros(x.shape, dtypes.accumulator(x.dtype))) for name in slots}
            for x in self._parameters
        ]
        for x, own in zip(self._parameters, self._slots, strict=True):
            if dtypes.is_narrow(x.dtype):
                own["master"] = MasterWeights(np.zeros(x.shape, dtypes.accumulator(x.dtype)))

    @api
    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            raise UnknownAttributeError(
                f"{type(self).__name__}: {name} is fixed once the optimizer is built.",
                fix="only lr can be set; for anything else, build a new optimizer.",
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        rate = self._schedule or ("?" if context.builder is not None else self.lr)
        return f"<{type(self).__name__} of {plural(len(self._parameters), 'parameter')}, lr={rate}>"

    @property
    def parameters(self) -> tuple[Variable, ...]:
        """The parameters, each once, in the order that `apply_gradients` takes."""
        return self._parameters

    @property
    @api
    def steps(self) -> int:
        """How many updates have been made."""
        return int(self._step)

    @property
    @api
    def lr(self) -> Any:
        """The learning rate of the next update. Set it to a number or a schedule at any time."""
        return float(self._current_rate())

    @lr.setter
    @api
    def lr(self, lr: float | Schedule) -> None:
        if isinstance(lr, Tensor) and lr.block is not None:  # computed by a compiled step
            self._rate.assign(ops.cast(lr, dtypes.FLOAT64))
        elif not callable(lr):
            self._rate.assign(setting(type(self).__name__, "lr", lr))
        set_guarded(self, "_schedule", lr if callable(lr) else None)

    def _current_rate(self) -> Tensor:
        guard(self, "_schedule")
        if self._schedule is None:
            return self._rate
        rate = self._schedule(ops.cast(self._step, dtypes.FLOAT64))
        if not isinstance(rate, Tensor):
            rate = ops.full((), setting("lr", "the schedule's rate", rate), dtypes.FLOAT64)
        require_shape("lr", "the schedule's rate", rate, (), "return one number.")
        return rate

    @api
    def minimize(self, loss: Tensor) -> None:
        """Take one step down the gradient of the scalar `loss`."""
        with state_updates.lock:
            gradients = self._gradients("minimize", loss)
            self._apply(gradients, reach.conditions(loss, self._parameters))

    def _gradients(self, caller: str, loss: Tensor) -> list[Any]:
        trained = [x for x in self._parameters if x.requires_grad]
        if not trained:
            raise GradientError(
                f"{caller}: all of the optimizer's parameters are frozen.",
                fix="set requires_grad to True on those that are to be trained.",
            )
        if context.builder is not None:
            context.builder.trace.trained.update(trained)
        found = dict(zip(trained, autodiff.gradients(caller, loss, trained), strict=True))
        strays.require_none_in(loss)
        return [found.get(x) for x in self._parameters]

    @api
    def gradients(self, loss: Tensor) -> list[Tensor]:
        """The dense gradient of the scalar `loss` for each of `parameters`.

        One that is frozen or unused gets zeros, for which `apply_gradients` makes no update.
        """
        return autodiff.published(loss, self._gradients("gradients", loss), self._parameters)

    @api
    def apply_gradients(self, gradients: Iterable[Any]) -> None:
        """Take one step with a gradient for each of `parameters`: dense, sparse or None (skip)."""
        self._apply(self._checked(gradients))

    def _checked(self, gradients: Iterable[Any]) -> list[Any]:
        gradients = listed("apply_gradients", "the gradients", gradients)
        if len(gradients) != len(self._parameters):
            raise ArgumentError(
                f"apply_gradients: there are {len(gradients)} gradients for "
                f"{len(self._parameters)} parameters.",
                fix="use optimizer.gradients(loss).",
            )
        return list(map(_checked_gradient, gradients, self._parameters))

    def _apply(self, gradients: list[Any], conditions: Mapping[Variable, Any] = {}) -> None:
        """Update the parameters that have a gradient; those in `conditions` only where it holds."""
        with override(grad_enabled=False):
            dispatch.transaction(lambda: self._update_all(gradients, conditions))

    def _update_all(self, gradients: list[Any], conditions: Mapping[Variable, Any]) -> None:
        pairs = zip(gradients, self._parameters, strict=True)
        gradients = [gradient if x.requires_grad else None for gradient, x in pairs]
        if self._clip_value is not None:
            gradients = clip_by_value(gradients, self._clip_value)
        if self._clip_norm is not None:
            gradients = clip_by_global_norm(gradients, self._clip_norm)
        rate, step = self._current_rate(), self._step + 1
        rates = {
            dtype: ops.cast(rate, dtypes.accumulator(dtype))
            for dtype in dict.fromkeys(x.dtype for x in self._parameters)
        }
        for parameter, slots, gradient in zip(
            self._parameters, self._slots, gradients, strict=True
        ):
            update = partial(self._update, parameter, slots, gradient, rates[parameter.dtype], step)
            is_reached = False if gradient is None else conditions.get(parameter, True)
            if is_reached is True:
                update()
                continue
            if "missed" in slots:
                slots["missed"].add(1 - ops.cast(is_reached, dtypes.INT64))
            if is_reached is not False:
                cond(is_reached, partial(dispatch.transaction, update), lambda: None)
        self._step.assign(step)

    def _update(
        self,
        parameter: Variable,
        slots: dict[str, Any],
        gradient: Any,
        rate: Tensor,
        step: Tensor,
    ) -> None:
        raise NotImplementedError

    def _with_l2(self, gradient: Any, parameter: Variable) -> Any:
        if not self._weight_decay:
            return gradient
        return widened(dense(gradient)) + self._weight_decay * widened(parameter)

    def named_variables(self, names: Mapping[Variable, str] | None = None) -> dict[str, Variable]:
        """The optimizer's variables, named after `names[parameter]` or else after its position."""
        state = {"step": self._step}
        if self._schedule is None:
            state["lr"] = self._rate
        for at, (parameter, slots) in enumerate(zip(self._parameters, self._slots, strict=True)):
            prefix = (names or {}).get(parameter, f"#{at}")
            state.update({f"{prefix}/{name}": variable for name, variable in slots.items()})
        return state

    @api
    def state_dict(self) -> dict[str, Tensor]:
        """The present value of each of `named_variables`. Later steps leave them alone."""
        return _state.snapshots(self.named_variables())

    @api
    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """Set every variable from the array or tensor of its name in `state_dict`, or set none."""
        state = self.named_variables()
        if isinstance(values, Mapping) and ("lr" in state) != ("lr" in values):
            # A constant rate is state, but a schedule is code: this optimizer says which applies.
            state.pop("lr", None)
            values = {name: value for name, value in values.items() if name != "lr"}
        _state.restore(state, values, "the state dict")


def _checked_gradient(gradient: Any, parameter: Variable) -> Any:
    caller, fix = "apply_gradients", "give the gradients in the order of the parameters."
    if gradient is None or isinstance(gradient, autodiff.Unreached):
        return None
    if not isinstance(gradient, SparseRows):
        gradient = operand(caller, gradient, parameter.dtype)
        require_shape(caller, "a gradient", gradient, parameter.shape, fix)
        return view(gradient, parameter.shape, None)
    ids = require_integer(caller, gradient.ids, "the ids")
    rows = operand(caller, gradient.rows, parameter.dtype)
    require_rank(caller, "the array of ids", ids, "rows")
    require_shape(caller, "a sparse gradient", rows, (ids.shape[0], *parameter.shape[1:]), fix)
    height = parameter.shape[0] if parameter.ndim else 0
    report = RangeReport(caller, "id", "the parameter's {limit} rows", "the gradient's ids", fix)
    return SparseRows(checked_ids(ids.values, height, report, _MIN_ROW_ID), rows.values, height)


class SGD(Optimizer):
    """Gradient descent: v = momentum * v + g, then p -= lr * v (g + momentum * v if `nesterov`).

    `weight_decay * p` is added to g. Without it and momentum, an embedding's update touches only
    the rows that were used. See `Optimizer` for the other arguments.
    """

    @api
    def __init__(
        self,
        parameters: Iterable[Variable],
        lr: float | Schedule,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        self._momentum = setting("SGD", "momentum", momentum, 1)
        self._nesterov = flag("SGD", "nesterov", nesterov)
        if nesterov and not momentum:
            raise ArgumentError("SGD: nesterov needs a momentum.", fix="pass momentum=0.9 too.")
        slots = ["velocity"] if momentum else []
        super().__init__(parameters, lr, weight_decay, clip_norm, clip_value, slots)

    def _update(
        self,
        parameter: Variable,
        slots: dict[str, Any],
        gradient: Any,
        rate: Tensor,
        step: Tensor,
    ) -> None:
        gradient = self._with_l2(gradient, parameter)
        if self._momentum:
            inputs = (parameter, slots["velocity"], dense(gradient), rate)
            update_with(
                slots.get("master"),
                updates.momentum,
                *inputs,
                decay=self._momentum,
                nesterov=self._nesterov,
            )
        elif isinstance(gradient, SparseRows):
            update_with(
                slots.get("master"), updates.sgd_rows, parameter, gradient.ids, gradient.rows, rate
            )
        else:
            update_with(slots.get("master"), updates.sgd, parameter, gradient, rate)


class Adam(Optimizer):
    """Adam. `weight_decay * p` is added to the gradient. Every row of an embedding is updated.

    See `Optimizer` for the other arguments.
    """

    _DECOUPLED = False
    _DEFAULT_DECAY = 0.0

    @api
    def __init__(
        self,
        parameters: Iterable[Variable],
        lr: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        caller = type(self).__name__
        betas = betas.tolist() if isinstance(betas, np.ndarray) else betas
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise ArgumentError(
                f"{caller}: betas is {betas!r}.", fix="give two, such as (0.9, 0.999)."
            )
        weight_decay = self._DEFAULT_DECAY if weight_decay is None else weight_decay
        super().__init__(parameters, lr, weight_decay, clip_norm, clip_value, ["mean", "square"])
        self._add_missed_steps()
        self._settings: dict[str, Any] = {
            "beta1": setting(caller, "betas[0]", betas[0], 1),
            "beta2": setting(caller, "betas[1]", betas[1], 1),
            "epsilon": setting(caller, "epsilon", epsilon, positive=True),
            "weight_decay": self._weight_decay if self._DECOUPLED else 0.0,
        }

    def _add_missed_steps(self) -> None:
        for slots in self._slots:
            slots.setdefault("missed", MissedSteps(0))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._add_missed_steps()  # a pickle may have none

    def _update(
        self,
        parameter: Variable,
        slots: dict[str, Any],
        gradient: Any,
        rate: Tensor,
        step: Tensor,
    ) -> None:
        gradient = gradient if self._DECOUPLED else self._with_l2(gradient, parameter)
        is_sparse = isinstance(gradient, SparseRows)
        parts = (gradient.ids, gradient.rows) if is_sparse else (gradient,)
        inputs = (slots["mean"], slots["square"], *parts, rate, slots["missed"].own_step(step))
        update_with(
            slots.get("master"),
            updates.adam_rows if is_sparse else updates.adam,
            parameter,
            *inputs,
            **self._settings,
        )


class AdamW(Adam):
    """Adam with decoupled decay: p *= 1 - lr * weight_decay at each step; by default 0.01."""

    _DECOUPLED = True
    _DEFAULT_DECAY = 0.01
