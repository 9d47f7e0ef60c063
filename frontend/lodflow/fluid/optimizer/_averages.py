"""Averages of the parameters over training, which can stand in for them during a test."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lodflow.fluid import layers
from lodflow.fluid.executor import Executor
from lodflow.fluid.framework import name_scope
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.optimizer._base import Optimizer, state_variable
from lodflow.fluid.regularizer import WeightDecayRegularizer
from lodflow_core.base import real_number, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, UnsupportedError, api
from lodflow_fluid import unique_name
from lodflow_fluid.graph.default_programs import (
    default_main_program,
    in_dygraph_mode,
    program_guard,
)
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable, name_of
from lodflow_fluid.guards import guard_function
from lodflow_fluid.scope import global_scope

_SUMS = ("sum_1", "sum_2", "sum_3")
_COUNTS = ("num_accumulates", "old_num_accumulates", "num_updates")
_EMA_COUNTER = "@EMA_STEP_COUNTER@"


def require_static(op_name: str) -> None:
    if in_dygraph_mode():
        raise UnsupportedError(
            f"{op_name} works only on a static program, as in Fluid.",
            fix="build it outside dygraph.guard(), or compute it with parameter.set_value.",
        )


def _averaged_parameters() -> list[Any]:
    parameters = default_main_program().global_block().all_parameters()
    return [each for each in parameters if each.do_model_average is not False]


class _Average:
    """Swaps the averages in and out. Until a step has been taken, the parameters stay."""

    def _build_programs(
        self, parameters: Sequence[Any], fraction: Callable[[Any], tuple[Any, Any]]
    ) -> None:
        """`fraction(parameter)` gives its average as a total and a weight of shape [1]."""
        self.apply_program, self.restore_program = Program(), Program()
        self._backups = [unique_name.generate(f"{each.name}.backup") for each in parameters]
        for parameter, name in zip(parameters, self._backups, strict=True):
            block = self.apply_program.global_block()
            backup = block.create_var(
                name=name, shape=parameter.shape, dtype=parameter.dtype, persistable=True
            )
            with program_guard(self.apply_program, Program()), unique_name.guard(f"{name}."):
                twin = block._clone_variable(parameter)
                total, weight = fraction(twin)
                is_empty = (weight == 0).astype(total.dtype)
                layers.assign(twin, backup)
                layers.assign((total + twin * is_empty) / (is_empty + weight), twin)
            with program_guard(self.restore_program):
                layers.assign(backup, parameter)

    def _run(self, executor: Executor, program: Program) -> None:
        if not hasattr(executor, "run"):
            raise ArgumentTypeError(
                f"{type(self).__name__} needs the executor, not {executor!r:.60}.",
                fix="write `with average.apply(exe):`.",
            )
        executor.run(program)

    @guard_function
    def apply(self, executor: Executor, need_restore: bool = True) -> Iterator[None]:
        """Give the parameters their averages in a `with` block, or else until `restore`."""
        api(self._run)(executor, self.apply_program)
        try:
            yield
        finally:
            if need_restore:
                self.restore(executor)

    @api
    def restore(self, executor: Executor) -> None:
        """Give the parameters the values that they had before `apply`."""
        if any(global_scope().find_var(name) is None for name in self._backups):
            raise ArgumentError(
                f"{type(self).__name__}: there is nothing to restore in this scope.",
                fix="use `with average.apply(exe, need_restore=False):` first.",
            )
        self._run(executor, self.restore_program)


class ModelAverage(_Average, Optimizer):
    """The mean of each parameter over the present window of steps and the one before it.

    A window lasts `average_window_rate` of the steps so far, kept between the two bounds. Make it
    after `minimize`, and before the startup program is run.
    """

    @api
    def __init__(
        self,
        average_window_rate: float,
        min_average_window: int = 10000,
        max_average_window: int = 10000,
        regularization: WeightDecayRegularizer | None = None,
        name: str | None = None,
    ) -> None:
        op_name = "ModelAverage"
        require_static(op_name)
        super().__init__(0.0, regularization=regularization, name=name)
        self.average_window = real_number(op_name, "average_window_rate", average_window_rate, 0)
        self.min_average_window = whole_number(op_name, "min_average_window", min_average_window)
        self.max_average_window = whole_number(
            op_name, "max_average_window", max_average_window, self.min_average_window
        )
        parameters = _averaged_parameters()
        for parameter in parameters:
            with parameter.block.program._optimized_guard(parameter), name_scope("move_average"):
                self._append_average_accumulate_op(parameter)
        self._build_programs(parameters, self._fraction)

    def _append_average_accumulate_op(self, param: Variable) -> None:
        state = {name: self._add_accumulator(name, param) for name in _SUMS}
        state |= {name: self._add_accumulator(name, param, "int64", shape=[1]) for name in _COUNTS}
        self.helper.append_op(
            type="average_accumulates",
            inputs={"param": param, **{f"in_{name}": x for name, x in state.items()}},
            outputs={f"out_{name}": x for name, x in state.items()},
            attrs={
                "average_window": self.average_window,
                "min_average_window": self.min_average_window,
                "max_average_window": self.max_average_window,
            },
        )

    def _fraction(self, param: Variable) -> tuple[Any, Any]:
        sums, counts = (
            [self._get_accumulator(name, param) for name in names] for names in (_SUMS, _COUNTS[:2])
        )
        return layers.sums(sums), layers.sums(counts)


class ExponentialMovingAverage(_Average):
    """ema = decay * ema + (1 - decay) * p from 0, divided by 1 - decay**t when it is applied.

    With the variable `thres_steps`, the decay is at most (1 + thres_steps) / (10 + thres_steps).
    """

    @api
    def __init__(
        self, decay: float = 0.999, thres_steps: Variable | None = None, name: str | None = None
    ) -> None:
        op_name = "ExponentialMovingAverage"
        require_static(op_name)
        self._decay, self._name = real_number(op_name, "decay", decay, 0, 1), name or ""
        self._decay_var = state_variable("scheduled_ema_decay_rate", [1], "float32", self._decay)
        if thres_steps is not None:
            name_of(f"{op_name}: thres_steps", thres_steps)
            with default_main_program()._lr_schedule_guard():
                steps = thres_steps.astype("float32")
                limit = layers.fill_constant([1], "float32", self._decay)
                ramp = layers.elementwise_min((steps + 1.0) / (steps + 10.0), limit)
                layers.assign(ramp, self._decay_var)
        self._parameters = _averaged_parameters()
        self._ema_vars = {
            x.name: state_variable(
                unique_name.generate(f"{self._name}{x.name}_ema"), x.shape, x.dtype
            )
            for x in self._parameters
        }
        self._counter = state_variable(_EMA_COUNTER, [1], "int64")
        self._build_programs(self._parameters, self._fraction)

    def _fraction(self, param: Variable) -> tuple[Any, Any]:
        steps = layers.cast(self._counter, "float32")
        weight = 1.0 - layers.elementwise_pow(self._decay_var, steps)
        return param.block._clone_variable(self._ema_vars[param.name]), weight

    @api
    def update(self) -> None:
        """Append the ops that update the averages. Call it once, after `minimize`."""
        program = default_main_program()
        with program._optimized_guard([]), name_scope("moving_average"):
            if not any(_EMA_COUNTER in op.output_arg_names for op in program.global_block().ops):
                slots = {"X": self._counter}, {"Out": self._counter}
                LayerHelper("increment").append_op("increment", *slots, {"step": 1.0})
            gain = 1.0 - self._decay_var
            for parameter in self._parameters:
                average = self._ema_vars[parameter.name]
                layers.assign(average * self._decay_var + parameter * gain, average)
