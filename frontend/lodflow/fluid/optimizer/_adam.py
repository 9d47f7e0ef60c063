"""Adam and its relatives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from lodflow.fluid.clip import GradientClipBase
from lodflow.fluid.optimizer._base import Pairs
from lodflow.fluid.optimizer._methods import Method, Parameters, Slots
from lodflow.fluid.regularizer import WeightDecayRegularizer
from lodflow_core.base import flag
from lodflow_core.errors import ArgumentTypeError, api
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarType


class AdamOptimizer(Method):
    """p -= rate * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + epsilon).

    A beta may be a variable of shape [1]. With `lazy_mode`, the rows of an `is_sparse` embedding
    that a batch does not use keep their values and their moments.
    """

    type = "adam"
    _moment1_acc_str = "moment1"
    _moment2_acc_str = "moment2"
    _beta1_pow_acc_str = "beta1_pow_acc"
    _beta2_pow_acc_str = "beta2_pow_acc"
    _slots: ClassVar[Slots] = {
        "moment1": ("Moment1", "Moment1Out"),
        "moment2": ("Moment2", "Moment2Out"),
        "beta1_pow_acc": ("Beta1Pow", "Beta1PowOut"),
        "beta2_pow_acc": ("Beta2Pow", "Beta2PowOut"),
    }

    @api
    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Parameters = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        lazy_mode: bool = False,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._beta1 = beta1 if isinstance(beta1, Variable) else self._beta("beta1", beta1)
        self._beta2 = beta2 if isinstance(beta2, Variable) else self._beta("beta2", beta2)
        self._epsilon = self._amount("epsilon", epsilon)
        self._lazy_mode = flag("Adam", "lazy_mode", lazy_mode)

    def _first_value(self, accumulator: str) -> float:
        powers = {"beta1_pow_acc": (self._beta1, 0.9), "beta2_pow_acc": (self._beta2, 0.999)}
        beta, usual = powers.get(accumulator, (0.0, 0.0))
        return usual if isinstance(beta, Variable) else beta

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        is_lazy = self._lazy_mode and grad.type == VarType.SELECTED_ROWS
        return {
            "beta1": self._beta1,
            "beta2": self._beta2,
            "epsilon": self._epsilon,
            "lazy_mode": is_lazy,
        }


class LambOptimizer(AdamOptimizer):
    """r = m / (sqrt(v) + epsilon) + lamb_weight_decay * p, then p -= rate * |p| / |r| * r.

    `exclude_from_weight_decay_fn(parameter)` returns True for those that are not to decay.
    """

    type = "lamb"
    _slots: ClassVar[Slots] = {
        "moment1": ("Moment1", "Moment1Out"),
        "moment2": ("Moment2", "Moment2Out"),
        "beta1_pow_acc": ("Beta1Pow", None),
        "beta2_pow_acc": ("Beta2Pow", None),
    }

    @api
    def __init__(
        self,
        learning_rate: Any = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameter_list: Parameters = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        exclude_from_weight_decay_fn: Callable[[Any], bool] | None = None,
        name: str | None = None,
    ) -> None:
        betas = self._beta("beta1", beta1), self._beta("beta2", beta2)
        super().__init__(
            learning_rate, *betas, epsilon, parameter_list, regularization, grad_clip, name
        )
        self._weight_decay = self._amount("lamb_weight_decay", lamb_weight_decay)
        self._exclude_from_weight_decay_fn = excludes = exclude_from_weight_decay_fn
        if excludes is not None and not callable(excludes):
            raise ArgumentTypeError(
                f"Lamb: exclude_from_weight_decay_fn is {excludes!r:.60}.",
                fix="give a function of a parameter that returns True or False.",
            )

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        excludes = self._exclude_from_weight_decay_fn
        decay = 0.0 if excludes is not None and excludes(param) else self._weight_decay
        return {
            "beta1": self._beta1,
            "beta2": self._beta2,
            "epsilon": self._epsilon,
            "weight_decay": decay,
        }


class AdamaxOptimizer(Method):
    """u = max(beta2 * u + epsilon, |g|), then p -= rate / (1 - beta1**t) * m / u."""

    type = "adamax"
    _moment_acc_str = "moment"
    _inf_norm_acc_str = "inf_norm"
    _beta1_pow_acc_str = "beta1_pow_acc"
    _slots: ClassVar[Slots] = {
        "moment": ("Moment", "MomentOut"),
        "inf_norm": ("InfNorm", "InfNormOut"),
        "beta1_pow_acc": ("Beta1Pow", None),
    }

    @api
    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Parameters = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._beta1, self._beta2 = self._beta("beta1", beta1), self._beta("beta2", beta2)
        self._epsilon = self._amount("epsilon", epsilon)

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        return {"beta1": self._beta1, "beta2": self._beta2, "epsilon": self._epsilon}

    def _first_value(self, accumulator: str) -> float:
        return self._beta1 if accumulator == self._beta1_pow_acc_str else 0.0

    def _finish_update(self, block: Block, parameters_and_grads: Pairs) -> None:
        for pair in parameters_and_grads:
            power = self._get_accumulator(self._beta1_pow_acc_str, pair[0])
            with block.program._optimized_guard(pair):
                block.append_op("scale", {"X": power}, {"Out": power}, {"scale": self._beta1})
