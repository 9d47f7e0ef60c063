"""The methods of optimisation. Each appends one op of its own type for each parameter."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from lodflow.fluid.clip import GradientClipBase
from lodflow.fluid.optimizer._base import Optimizer
from lodflow.fluid.regularizer import WeightDecayRegularizer
from lodflow.optim.settings import setting
from lodflow_core.base import flag, real_number
from lodflow_core.errors import api
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.variable import Variable

Parameters = Iterable[Any] | None
Slots = Mapping[str, tuple[str, str | None]]


class Method(Optimizer):
    """An optimizer whose op takes accumulators, and returns those that it changes."""

    # By the name of each accumulator: its input slot, and its output slot or None.
    _slots: ClassVar[Slots] = {}

    def _amount(self, name: str, value: Any) -> float:
        return setting(type(self).__name__, name, value)

    def _share(self, name: str, value: Any) -> float:
        return real_number(type(self).__name__, name, value, 0, 1)

    def _beta(self, name: str, value: Any) -> float:
        return setting(type(self).__name__, name, value, below=1)

    def _first_value(self, accumulator: str) -> float:
        return 0.0

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        """The op's attributes. One that is a variable becomes an input."""
        return {}

    def _create_accumulators(self, block: Block, parameters: Sequence[Any]) -> None:
        for param in parameters:
            for name in self._slots:
                shape = [1] if name.endswith("_pow_acc") else None
                self._add_accumulator(name, param, None, self._first_value(name), shape)

    def _append_optimize_op(self, block: Block, param_and_grad: Sequence[Any]) -> Any:
        param, grad = param_and_grad
        inputs, outputs = {"Param": param, "Grad": grad}, {"ParamOut": param}
        if self.type != "adadelta":
            inputs["LearningRate"] = self._create_param_lr(param_and_grad)
        for name, (slot, out_slot) in self._slots.items():
            inputs[slot] = self._get_accumulator(name, param)
            if out_slot is not None:
                outputs[out_slot] = inputs[slot]
        attrs = self._settings(param, grad)
        for name in [name for name, value in attrs.items() if isinstance(value, Variable)]:
            inputs[f"{name.capitalize()}Tensor"] = attrs.pop(name)
        return block.append_op(self.type, inputs, outputs, attrs, stop_gradient=True)


class SGDOptimizer(Method):
    """p -= rate * g. An embedding's update touches only the rows that were used."""

    type = "sgd"


class MomentumOptimizer(Method):
    """v = momentum * v + g, then p -= rate * v; with `use_nesterov`, rate * (g + momentum * v)."""

    type = "momentum"
    _velocity_acc_str = "velocity"
    _slots: ClassVar[Slots] = {"velocity": ("Velocity", "VelocityOut")}

    @api
    def __init__(
        self,
        learning_rate: Any,
        momentum: float,
        parameter_list: Parameters = None,
        use_nesterov: bool = False,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._momentum = self._amount("momentum", momentum)
        self._use_nesterov = flag("Momentum", "use_nesterov", use_nesterov)

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        return {"mu": self._momentum, "use_nesterov": self._use_nesterov}


class LarsMomentumOptimizer(Method):
    """Momentum whose rate is scaled by lars_coeff * |p| / (|g| + lars_weight_decay * |p|)."""

    type = "lars_momentum"
    _velocity_acc_str = "velocity"
    _slots: ClassVar[Slots] = {"velocity": ("Velocity", "VelocityOut")}

    @api
    def __init__(
        self,
        learning_rate: Any,
        momentum: float,
        lars_coeff: float = 0.001,
        lars_weight_decay: float = 0.0005,
        parameter_list: Parameters = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._momentum = self._amount("momentum", momentum)
        self._lars_coeff = self._amount("lars_coeff", lars_coeff)
        self._lars_weight_decay = self._amount("lars_weight_decay", lars_weight_decay)

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        return {
            "mu": self._momentum,
            "lars_coeff": self._lars_coeff,
            "lars_weight_decay": self._lars_weight_decay,
        }


class AdagradOptimizer(Method):
    """v += g * g, then p -= rate * g / (sqrt(v) + epsilon). Unused rows of a table cost nothing."""

    type = "adagrad"
    _moment_acc_str = "moment"
    _slots: ClassVar[Slots] = {"moment": ("Moment", "MomentOut")}

    @api
    def __init__(
        self,
        learning_rate: Any,
        epsilon: float = 1e-6,
        parameter_list: Parameters = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._epsilon = self._amount("epsilon", epsilon)
        self.initial_accumulator_value = self._amount(
            "initial_accumulator_value", initial_accumulator_value
        )

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        return {"epsilon": self._epsilon}

    def _first_value(self, accumulator: str) -> float:
        return self.initial_accumulator_value


class DecayedAdagradOptimizer(Method):
    """Adagrad with v = decay * v + (1 - decay) * g * g."""

    type = "decayed_adagrad"
    _moment_acc_str = "moment"
    _slots: ClassVar[Slots] = {"moment": ("Moment", "MomentOut")}

    @api
    def __init__(
        self,
        learning_rate: Any,
        decay: float = 0.95,
        epsilon: float = 1e-6,
        parameter_list: Parameters = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._decay = self._share("decay", decay)
        self._epsilon = self._amount("epsilon", epsilon)

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        return {"decay": self._decay, "epsilon": self._epsilon}


class AdadeltaOptimizer(Method):
    """Adadelta, whose steps size themselves. As in Fluid, the learning rate plays no part."""

    type = "adadelta"
    _avg_squared_grad_acc_str = "_avg_squared_grad"
    _avg_squared_update_acc_str = "_avg_squared_update"
    _slots: ClassVar[Slots] = {
        "_avg_squared_grad": ("AvgSquaredGrad", "AvgSquaredGradOut"),
        "_avg_squared_update": ("AvgSquaredUpdate", "AvgSquaredUpdateOut"),
    }

    @api
    def __init__(
        self,
        learning_rate: Any,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameter_list: Parameters = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._epsilon = self._amount("epsilon", epsilon)
        self._rho = self._share("rho", rho)

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        return {"rho": self._rho, "epsilon": self._epsilon}


class RMSPropOptimizer(Method):
    """m = momentum * m + rate * g / sqrt(v + epsilon), then p -= m.

    v is the moving mean of g * g, or with `centered` the moving variance of g.
    """

    type = "rmsprop"
    _momentum_acc_str = "momentum"
    _mean_square_acc_str = "mean_square"
    _mean_grad_acc_str = "mean_grad"
    _slots: ClassVar[Slots] = {
        "momentum": ("Moment", "MomentOut"),
        "mean_square": ("MeanSquare", "MeanSquareOut"),
        "mean_grad": ("MeanGrad", "MeanGradOut"),
    }

    @api
    def __init__(
        self,
        learning_rate: Any,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameter_list: Parameters = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._rho = self._share("rho", rho)
        self._epsilon = self._amount("epsilon", epsilon)
        self._momentum = self._amount("momentum", momentum)
        self._centered = flag("RMSProp", "centered", centered)

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        return {
            "decay": self._rho,
            "epsilon": self._epsilon,
            "momentum": self._momentum,
            "centered": self._centered,
        }


class FtrlOptimizer(Method):
    """Follow the regularized leader, with the penalties `l1` and `l2`."""

    type = "ftrl"
    _squared_acc_str = "squared"
    _linear_acc_str = "linear"
    _slots: ClassVar[Slots] = {
        "squared": ("SquaredAccumulator", "SquaredAccumOut"),
        "linear": ("LinearAccumulator", "LinearAccumOut"),
    }

    @api
    def __init__(
        self,
        learning_rate: Any,
        l1: float = 0.0,
        l2: float = 0.0,
        lr_power: float = -0.5,
        parameter_list: Parameters = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._l1, self._l2 = self._amount("l1", l1), self._amount("l2", l2)
        self._lr_power = real_number("Ftrl", "lr_power", lr_power)

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        return {"l1": self._l1, "l2": self._l2, "lr_power": self._lr_power}


class DpsgdOptimizer(Method):
    """SGD on a gradient of norm `clip` at most, plus noise of deviation sigma / batch_size."""

    type = "dpsgd"

    @api
    def __init__(
        self,
        learning_rate: Any = 0.001,
        clip: float = 0.9,
        batch_size: float = 0.999,
        sigma: float = 1e-8,
        parameter_list: Parameters = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list)
        self._clip = setting("Dpsgd", "clip", clip, positive=True)
        self._batch_size = setting("Dpsgd", "batch_size", batch_size, positive=True)
        self._sigma = self._amount("sigma", sigma)

    def _settings(self, param: Variable, grad: Any) -> dict[str, Any]:
        return {"clip": self._clip, "batch_size": self._batch_size, "sigma": self._sigma}
