"""Optimizers that wrap another optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.fluid import layers
from lodflow.fluid._unsupported import unsupported
from lodflow.fluid.optimizer._averages import require_static
from lodflow.fluid.optimizer._base import Optimizer, Pairs, state_variable
from lodflow.optim.settings import listed
from lodflow_core.base import real_number, whole_number
from lodflow_core.errors import ArgumentTypeError, api
from lodflow_fluid.graph.default_programs import default_startup_program, program_guard
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable, name_of


def require_optimizer(op_name: str, given: Any) -> Any:
    if isinstance(given, type) or not hasattr(given, "minimize"):
        raise ArgumentTypeError(
            f"{op_name}: {given!r:.60} is not an optimizer.",
            fix="give one, such as fluid.optimizer.Adam(0.001).",
        )
    return given


class LookaheadOptimizer:
    """Every `k` steps, slow weights move `alpha` of the way to the parameters, and replace them."""

    @api
    def __init__(self, inner_optimizer: Optimizer, alpha: float = 0.5, k: int = 5) -> None:
        op_name = "LookaheadOptimizer"
        require_static(op_name)
        self.inner_optimizer, self.type = require_optimizer(op_name, inner_optimizer), "lookahead"
        self.alpha, self.k = (
            real_number(op_name, "alpha", alpha, 0, 1),
            whole_number(op_name, "k", k, 1),
        )

    @api
    def minimize(self, loss: Variable, startup_program: Program | None = None) -> Any:
        """The inner optimizer's `minimize`, followed by the update of the slow weights."""
        result = self.inner_optimizer.minimize(loss, startup_program=startup_program)
        program = loss.block.program
        with program_guard(program, startup_program), program._optimized_guard([]):
            pairs = [(fast, self._slow(fast)) for fast in program.all_parameters()]
            period = state_variable("lookahead_k", [1], "int32", self.k)
            alpha = state_variable("lookahead_alpha", [1], "float32", self.alpha)
            step = layers.increment(state_variable("lookahead_step", [1], "int32"))
            with layers.Switch() as switch, switch.case(step % period == 0):
                for fast, slow in pairs:
                    blend = fast * alpha + slow * (1.0 - alpha)
                    layers.assign(blend, slow)
                    layers.assign(blend, fast)
        return result

    def _slow(self, fast: Any) -> Any:
        fields = {"name": f"{fast.name}@SLOW", "shape": fast.shape, "dtype": fast.dtype}
        startup = default_startup_program().global_block()
        first = startup.create_var(**fields, persistable=True)
        startup.append_op("assign", {"X": fast}, {"Out": first})
        return fast.block.create_var(**fields, persistable=True)


class RecomputeOptimizer(Optimizer):
    """Trains as `optimizer` does. The checkpoints are a hint: nothing is computed twice."""

    @api
    def __init__(self, optimizer: Optimizer) -> None:
        require_static("RecomputeOptimizer")
        self._optimizer = require_optimizer("RecomputeOptimizer", optimizer)
        self._checkpoints: list[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_optimizer"), name)

    @api
    def _set_checkpoints(self, checkpoints: Sequence[Any]) -> None:
        self._checkpoints = listed("RecomputeOptimizer", "the checkpoints", checkpoints)
        for each in self._checkpoints:
            name_of("A checkpoint", each)

    load = unsupported("optimizer.RecomputeOptimizer.load", "nor does Fluid", "use fluid.load.")

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
        callbacks: Any = None,
    ) -> Pairs:
        return self._optimizer.backward(
            loss, startup_program, parameter_list, no_grad_set, callbacks
        )

    def apply_gradients(self, params_grads: Pairs) -> list[Any]:
        return self._optimizer.apply_gradients(params_grads)

    def apply_optimize(
        self, loss: Variable, startup_program: Program | None, params_grads: Pairs
    ) -> list[Any]:
        return self._optimizer.apply_optimize(loss, startup_program, params_grads)
