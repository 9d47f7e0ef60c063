"""Loss scaling, as in Fluid's mixed precision. Ops keep their types: none becomes float16."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.optimizer._averages import require_static
from lodflow.fluid.optimizer._base import Optimizer, Pairs, state_variable
from lodflow.fluid.optimizer._wrappers import require_optimizer
from lodflow.optim.settings import listed, setting
from lodflow_core.base import flag, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_fluid import unique_name
from lodflow_fluid.graph.default_programs import program_guard
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable, name_of

__all__ = ["AutoMixedPrecisionLists", "decorate"]


class AutoMixedPrecisionLists:
    """The op types that may run in float16 (white), and the types and variables that may not.

    Everything keeps its own precision, which every such choice allows.
    """

    @api
    def __init__(
        self,
        custom_white_list: Iterable[str] | None = None,
        custom_black_list: Iterable[str] | None = None,
        custom_black_varnames: Iterable[str] | None = None,
    ) -> None:
        self.white_list, self.black_list, self.black_varnames = (
            set(listed("AutoMixedPrecisionLists", "each argument", () if given is None else given))
            for given in (custom_white_list, custom_black_list, custom_black_varnames)
        )
        if both := self.white_list & self.black_list:
            raise ArgumentError(
                f"AutoMixedPrecisionLists: {min(both)!r} is on both lists.", fix="choose one."
            )


class OptimizerWithMixedPrecision:
    """Scales the loss up and the gradients down again. `decorate` makes one."""

    def __init__(self, optimizer: Optimizer, scale: float, rules: dict[str, Any] | None) -> None:
        self._optimizer, self._rules, self._scaled_loss = optimizer, rules, None
        self._loss_scaling = state_variable(
            unique_name.generate("loss_scaling"), [1], "float32", scale
        )
        self._streaks = [
            state_variable(unique_name.generate(name), [1], "int32")
            for name in (("num_good_steps", "num_bad_steps") if rules else ())
        ]

    def get_loss_scaling(self) -> Any:
        """The variable that holds the scale."""
        return self._loss_scaling

    def get_scaled_loss(self) -> Any:
        """The loss times the scale; None before `backward`."""
        return self._scaled_loss

    @api
    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
        callbacks: Any = None,
    ) -> Pairs:
        """The pairs of parameter and gradient, the latter without the scale."""
        name_of("The loss", loss)
        self._scaled_loss = loss * self._loss_scaling
        pairs = self._optimizer.backward(
            self._scaled_loss, startup_program, parameter_list, no_grad_set, callbacks
        )
        if not pairs:
            return pairs
        program, helper = loss.block.program, LayerHelper("unscale_gradients")
        with program_guard(program, startup_program), program._optimized_guard([]):
            grads = [helper.create_variable_for_type_inference(x.dtype) for x, _ in pairs]
            is_finite = helper.create_variable_for_type_inference("bool")
            helper.append_op(
                "unscale_gradients",
                {"X": [grad for _, grad in pairs], "Scale": self._loss_scaling},
                {"Out": grads, "IsFinite": is_finite},
                {"zero_on_overflow": self._rules is not None},
            )
            if self._rules is not None:
                slots = ("Scale", "GoodSteps", "BadSteps")
                state = dict(zip(slots, (self._loss_scaling, *self._streaks), strict=True))
                outputs = {f"{slot}Out": variable for slot, variable in state.items()}
                helper.append_op(
                    "update_loss_scaling", {**state, "IsFinite": is_finite}, outputs, self._rules
                )
        return [(param, grad) for (param, _), grad in zip(pairs, grads, strict=True)]

    @api
    def apply_gradients(self, scaled_params_grads: Pairs) -> list[Any]:
        """Append the updates, given what `backward` returned."""
        return self._optimizer.apply_gradients(scaled_params_grads)

    @api
    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
    ) -> tuple[list[Any], Pairs]:
        """As an optimizer's `minimize`."""
        pairs = self.backward(loss, startup_program, parameter_list, no_grad_set)
        return self._optimizer.apply_optimize(loss, startup_program, pairs), pairs


@api
def decorate(
    optimizer: Optimizer,
    amp_lists: AutoMixedPrecisionLists | None = None,
    init_loss_scaling: float = 2**15,
    incr_every_n_steps: int = 1000,
    decr_every_n_nan_or_inf: int = 2,
    incr_ratio: float = 2.0,
    decr_ratio: float = 0.8,
    use_dynamic_loss_scaling: bool = True,
) -> OptimizerWithMixedPrecision:
    """`optimizer` with loss scaling.

    With dynamic scaling, a step whose gradients are not all finite takes zeros instead. The scale
    grows after more than `incr_every_n_steps` good steps in a row, and shrinks likewise.
    """
    op_name = "mixed_precision.decorate"
    require_static(op_name)
    if not isinstance(amp_lists, AutoMixedPrecisionLists | None):
        raise ArgumentTypeError(
            f"{op_name}: amp_lists is {amp_lists!r:.60}.", fix="give an AutoMixedPrecisionLists."
        )
    rules = {
        "incr_every_n_steps": whole_number(op_name, "incr_every_n_steps", incr_every_n_steps),
        "decr_every_n_nan_or_inf": whole_number(
            op_name, "decr_every_n_nan_or_inf", decr_every_n_nan_or_inf
        ),
        "incr_ratio": setting(op_name, "incr_ratio", incr_ratio, positive=True),
        "decr_ratio": setting(op_name, "decr_ratio", decr_ratio, positive=True),
    }
    return OptimizerWithMixedPrecision(
        require_optimizer(op_name, optimizer),
        setting(op_name, "init_loss_scaling", init_loss_scaling, positive=True),
        rules if flag(op_name, "use_dynamic_loss_scaling", use_dynamic_loss_scaling) else None,
    )
