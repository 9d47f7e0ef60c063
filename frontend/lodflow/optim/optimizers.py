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
from lodflow.optim.groups import ParameterGroup, as_groups, fixed_setting, is_rate, rate_name
from lodflow.optim.master_weights import MasterWeights, update_with
from lodflow.optim.missed_steps import MissedSteps
from lodflow.optim.schedules import Schedule
from lodflow.optim.settings import listed, setting
from lodflow_core import autodiff, dispatch, dtypes
from lodflow_core.base import Absent, Unsettable, context, flag, override
from lodflow_core.base import updates as state_updates
from lodflow_core.control import cond
from lodflow_core.errors import (
    ArgumentError,
    GradientError,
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

Parameters = Iterable[Variable] | Iterable[Mapping[str, Any]]

_MIN_ROW_ID = -(2**62)  # any negative id marks a row to leave out
_FIXED = frozenset(
    {"betas", "clip_norm", "clip_value", "epsilon", "momentum", "nesterov", "weight_decay"}
    | {"param_groups", "parameters", "steps"}
)


class Optimizer:
    """Base of the optimizers.

    `lr` is a number or a schedule. `clip_value` bounds each element of the gradients, and then
    `clip_norm` bounds their global norm. Parameters that are frozen, or that the loss does not
    use, are left alone.

    `parameters` may be a list of groups, like `{"params": [...], "lr": 1e-3, "weight_decay": 0}`.
    What a group leaves out is the optimizer's. Clipping spans all groups.
    """

    step = Absent("call optimizer.minimize(loss), which does backward and step in one.")
    zero_grad = Absent("leave it out: gradients are never stored.")
    learning_rate = Unsettable("use optimizer.lr.")

    def __init__(
        self,
        parameters: Parameters,
        lr: float | Schedule,
        clip_norm: float | None,
        clip_value: float | None,
        **defaults: Any,
    ) -> None:
        caller = type(self).__name__
        given = as_groups(caller, parameters, list(defaults))
        self._parameters = tuple(x for group in given for x in group["params"])
        strays.claim(self._parameters)
        self._clip_norm, self._clip_value = (
            None if limit is None else setting(caller, name, limit, positive=True)
            for name, limit in (("clip_norm", clip_norm), ("clip_value", clip_value))
        )
        self._step = Variable(0)
        self._step.name = "step"
        self._groups = tuple(
            ParameterGroup(
                caller,
                group["params"],
                group.get("lr", lr),
                self._checked_settings(**{key: group.get(key, x) for key, x in defaults.items()}),
                "lr" in group,
                self._step,
            )
            for group in given
        )
        self._slots: list[dict[str, Any]] = [
            {
                name: Variable(np.zeros(x.shape, dtypes.accumulator(x.dtype)))
                for name in self._slot_names(group.settings)
            }
            for group in self._groups
            for x in group.parameters
        ]
        for x, own in zip(self._parameters, self._slots, strict=True):
            if dtypes.is_narrow(x.dtype):
                own["master"] = MasterWeights(np.zeros(x.shape, dtypes.accumulator(x.dtype)))

    def _checked_settings(self, **settings: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _slot_names(self, settings: Mapping[str, Any]) -> Sequence[str]:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_groups" not in state:  # the first release's pickles hold one group's settings
            adam = state.get("_settings")
            settings = (
                {"betas": (adam["beta1"], adam["beta2"]), "epsilon": adam["epsilon"]}
                if adam
                else {"momentum": state["_momentum"], "nesterov": state["_nesterov"]}
            )
            settings["weight_decay"] = state["_weight_decay"]
            group = ParameterGroup(
                type(self).__name__, self._parameters, 0, settings, False, self._step
            )
            group.rate, group.schedule = state["_rate"], state["_schedule"]
            self._groups = (group,)

    @api
    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            raise fixed_setting(type(self).__name__, name)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        rate = self._main_group.schedule or ("?" if context.builder is not None else self.lr)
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
    def param_groups(self) -> tuple[ParameterGroup, ...]:
        """The groups, which read as dicts. `param_groups[i]["lr"]` can be set, as `lr` can."""
        return self._groups

    @property
    def _main_group(self) -> ParameterGroup:
        return next((each for each in self._groups if not each.has_own_lr), self._groups[0])

    @property
    @api
    def lr(self) -> Any:
        """The learning rate of the next update. Set it to a number or a schedule at any time.

        It is that of the groups that were given no "lr" of their own.
        """
        return self._main_group["lr"]

    @lr.setter
    @api
    def lr(self, lr: float | Schedule) -> None:
        groups = [each for each in self._groups if not each.has_own_lr or len(self._groups) == 1]
        if not groups:
            raise ArgumentError(
                f"{type(self).__name__}: every group has its own lr, so this one would go unused.",
                fix='set optimizer.param_groups[i]["lr"].',
            )
        for group in groups:
            group["lr"] = lr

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
        step, settings, rates = self._step + 1, [], []
        for group in self._groups:
            rate, types = group.current_rate(), [x.dtype for x in group.parameters]
            casts = {
                each: ops.cast(rate, dtypes.accumulator(each)) for each in dict.fromkeys(types)
            }
            rates += [casts[each] for each in types]
            settings += [group.settings] * len(types)
        for parameter, slots, gradient, rate, own in zip(
            self._parameters, self._slots, gradients, rates, settings, strict=True
        ):
            update = partial(self._update, parameter, slots, gradient, rate, step, own)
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
        settings: Mapping[str, Any],
    ) -> None:
        raise NotImplementedError

    def named_variables(self, names: Mapping[Variable, str] | None = None) -> dict[str, Variable]:
        """The optimizer's variables, named after `names[parameter]` or else after its position."""
        state = {"step": self._step}
        prefixes = {x: (names or {}).get(x, f"#{at}") for at, x in enumerate(self._parameters)}
        for at, group in enumerate(self._groups):
            if group.schedule is None:
                members = [prefixes[x] for x in group.parameters]
                state[rate_name(members, at) if len(self._groups) > 1 else "lr"] = group.rate
        for prefix, slots in zip(prefixes.values(), self._slots, strict=True):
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
        if isinstance(values, Mapping):
            # A constant rate is state, but a schedule is code: this optimizer says which applies.
            unpaired = set(filter(is_rate, state.keys() ^ values.keys()))
            state = {name: x for name, x in state.items() if name not in unpaired}
            values = {name: x for name, x in values.items() if name not in unpaired}
        _state.restore(state, values, "the state dict")


def _with_l2(gradient: Any, parameter: Variable, decay: float) -> Any:
    return widened(dense(gradient)) + decay * widened(parameter) if decay else gradient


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
        parameters: Parameters,
        lr: float | Schedule,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(
            parameters,
            lr,
            clip_norm,
            clip_value,
            momentum=momentum,
            nesterov=nesterov,
            weight_decay=weight_decay,
        )

    def _checked_settings(self, **settings: Any) -> dict[str, Any]:
        momentum = setting("SGD", "momentum", settings["momentum"], 1)
        nesterov = flag("SGD", "nesterov", settings["nesterov"])
        if nesterov and not momentum:
            raise ArgumentError("SGD: nesterov needs a momentum.", fix="pass momentum=0.9 too.")
        decay = setting("SGD", "weight_decay", settings["weight_decay"])
        return {"momentum": momentum, "nesterov": nesterov, "weight_decay": decay}

    def _slot_names(self, settings: Mapping[str, Any]) -> Sequence[str]:
        return ["velocity"] if settings["momentum"] else []

    def _update(
        self,
        parameter: Variable,
        slots: dict[str, Any],
        gradient: Any,
        rate: Tensor,
        step: Tensor,
        settings: Mapping[str, Any],
    ) -> None:
        gradient = _with_l2(gradient, parameter, settings["weight_decay"])
        if settings["momentum"]:
            inputs = (parameter, slots["velocity"], dense(gradient), rate)
            update_with(
                slots.get("master"),
                updates.momentum,
                *inputs,
                decay=settings["momentum"],
                nesterov=settings["nesterov"],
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
        parameters: Parameters,
        lr: float | Schedule = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(
            parameters,
            lr,
            clip_norm,
            clip_value,
            betas=betas,
            epsilon=epsilon,
            weight_decay=weight_decay,
        )
        self._add_missed_steps()

    def _checked_settings(self, **settings: Any) -> dict[str, Any]:
        caller, betas, decay = type(self).__name__, settings["betas"], settings["weight_decay"]
        betas = betas.tolist() if isinstance(betas, np.ndarray) else betas
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise ArgumentError(
                f"{caller}: betas is {betas!r}.", fix="give two, such as (0.9, 0.999)."
            )
        decay = self._DEFAULT_DECAY if decay is None else decay
        return {
            "betas": tuple(setting(caller, f"betas[{at}]", x, 1) for at, x in enumerate(betas)),
            "epsilon": setting(caller, "epsilon", settings["epsilon"], positive=True),
            "weight_decay": setting(caller, "weight_decay", decay),
        }

    def _slot_names(self, settings: Mapping[str, Any]) -> Sequence[str]:
        return ["mean", "square"]

    def _add_missed_steps(self) -> None:
        for slots in self._slots:
            slots.setdefault("missed", MissedSteps(0))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._add_missed_steps()  # a pickle may have none

    def _update(
        self,
        parameter: Variable,
        slots: dict[str, Any],
        gradient: Any,
        rate: Tensor,
        step: Tensor,
        settings: Mapping[str, Any],
    ) -> None:
        decay, (beta1, beta2) = settings["weight_decay"], settings["betas"]
        gradient = gradient if self._DECOUPLED else _with_l2(gradient, parameter, decay)
        is_sparse = isinstance(gradient, SparseRows)
        parts = (gradient.ids, gradient.rows) if is_sparse else (gradient,)
        inputs = (slots["mean"], slots["square"], *parts, rate, slots["missed"].own_step(step))
        update_with(
            slots.get("master"),
            updates.adam_rows if is_sparse else updates.adam,
            parameter,
            *inputs,
            beta1=beta1,
            beta2=beta2,
            epsilon=settings["epsilon"],
            weight_decay=decay if self._DECOUPLED else 0.0,
        )


class AdamW(Adam):
    """Adam with decoupled decay: p *= 1 - lr * weight_decay at each step; by default 0.01."""

    _DECOUPLED = True
    _DEFAULT_DECAY = 0.01
