"""Weight decay that does not pass through the gradient, as in AdamW."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lodflow.fluid import layers
from lodflow.fluid.framework import name_scope
from lodflow.fluid.optimizer._base import Optimizer, Pairs
from lodflow_core.base import real_number
from lodflow_core.errors import ArgumentTypeError, api
from lodflow_fluid.graph.variable import Variable

__all__ = ["extend_with_decoupled_weight_decay"]


@api
def extend_with_decoupled_weight_decay(base_optimizer: type[Optimizer]) -> type[Optimizer]:
    """A subclass that does p -= weight_decay * p before each update.

    It takes `weight_decay`, then `apply_decay_param_fun(name)`, which chooses the parameters, and
    then the keyword arguments of `base_optimizer`.
    """
    if not (isinstance(base_optimizer, type) and issubclass(base_optimizer, Optimizer)):
        raise ArgumentTypeError(
            f"extend_with_decoupled_weight_decay: {base_optimizer!r:.60} is no optimizer class.",
            fix="give fluid.optimizer.Adam, for instance, without calling it.",
        )

    class OptimizerWithDecoupledWeightDecay(base_optimizer):  # type: ignore[misc,valid-type]
        @api
        def __init__(
            self,
            weight_decay: Any,
            apply_decay_param_fun: Callable[[str], bool] | None = None,
            **kwargs: Any,
        ) -> None:
            super().__init__(**kwargs)
            if not isinstance(weight_decay, Variable):
                weight_decay = real_number(base_optimizer.__name__, "weight_decay", weight_decay)
            self._coeff, self._decays = weight_decay, apply_decay_param_fun or (lambda name: True)

        def _create_optimization_pass(self, parameters_and_grads: Pairs) -> list[Any]:
            for param, grad in parameters_and_grads:
                if grad is not None and param.trainable and self._decays(param.name):
                    with param.block.program._optimized_guard([param, grad]), name_scope("decay"):
                        layers.assign(param - param * self._coeff, param)
            return super()._create_optimization_pass(parameters_and_grads)

    return OptimizerWithDecoupledWeightDecay
