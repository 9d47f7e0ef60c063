"""Optimizer: the steps from a loss to the ops that update its parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lodflow.fluid import clip, initializer
from lodflow.fluid.backward import append_backward
from lodflow.fluid.clip import GradientClipBase
from lodflow.fluid.dygraph._unregistered import refuse_untrained
from lodflow.fluid.dygraph.base import no_grad
from lodflow.fluid.dygraph.learning_rate_scheduler._by_step import LearningRateDecay
from lodflow.fluid.framework import name_scope
from lodflow.fluid.layer_helper_base import LayerHelperBase
from lodflow.fluid.regularizer import (
    WeightDecayRegularizer,
    append_regularization_ops,
    require_regularizer,
)
from lodflow.optim.settings import listed
from lodflow_core.base import real_number, uninterrupted
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    GradientError,
    api,
)
from lodflow_fluid import unique_name
from lodflow_fluid.eager.conversion import require_dygraph, to_variable
from lodflow_fluid.eager.gradients import warn
from lodflow_fluid.eager.state_dicts import (
    SWAPPED_FIX,
    checked_array,
    is_of_an_optimizer,
    require_state_dict,
)
from lodflow_fluid.eager.tracer import require_eager
from lodflow_fluid.eager.variable import ParamBase
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.default_programs import (
    default_main_program,
    in_dygraph_mode,
    program_guard,
)
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable, name_of
from lodflow_fluid.var_types import VarTypeLike

Pairs = list[tuple[Any, Any]]
_SCHEDULE_KEY, _STEP_KEY = "LR_Scheduler", "global_step"


def state_variable(name: str, shape: Any, dtype: VarTypeLike, value: float = 0.0) -> Any:
    """A persistable variable that starts as `value` everywhere."""
    helper = LayerHelperBase(name, "optimizer")
    variable = helper.create_global_variable(
        True, name=name, shape=shape, dtype=dtype, stop_gradient=True, belong_to_optimizer=True
    )
    helper.set_variable_initializer(variable, initializer.Constant(float(value)))
    return variable


def _without_counter(name: str) -> str:
    return name.rpartition("_")[0]


def _checked_pairs(params_grads: Any) -> Pairs:
    pairs = listed("apply_gradients", "params_grads", params_grads)
    for pair in pairs:
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2
        if not (is_pair and hasattr(pair[0], "trainable") and isinstance(pair[1], Variable | None)):
            raise ArgumentTypeError(
                "apply_gradients takes a list of (parameter, gradient) pairs.",
                fix="pass what optimizer.backward(loss) returns.",
            )
    return [tuple(pair) for pair in pairs]


def _refuse_cut_off_loss(loss: Variable) -> None:
    """Refuse a loss that depends on trainable parameters, though it can train none."""
    _, behind = dataflow.needed_ops(loss.block.ops, [loss])
    if names := [each.name for each in behind if getattr(each, "trainable", False)]:
        raise GradientError(
            f"Nothing would be trained: {loss.name!r} depends on {names[0]!r}, but no gradient "
            "flows from it to any parameter that is to be trained.",
            fix="minimize a loss, not a metric or an argmax, and check stop_gradient, "
            "no_grad_set and parameter_list.",
        )


class Optimizer:
    """Base of the optimizers.

    `learning_rate` is a number, a variable of shape [1] or, in dygraph, a `LearningRateDecay`.
    Gradients are clipped by `grad_clip`, and then `regularization` is added to those of the
    parameters that have no regularizer of their own. Dygraph needs the `parameter_list`.
    """

    type: str  # the op type of the update
    _idle_loss: str | None = None  # the name of the last loss that had no backward()
    _has_stepped = False

    @api
    def __init__(
        self,
        learning_rate: Any,
        parameter_list: Iterable[Any] | None = None,
        regularization: WeightDecayRegularizer | None = None,
        grad_clip: GradientClipBase | None = None,
        name: str | None = None,
    ) -> None:
        op_name = self.__class__.__name__
        if isinstance(learning_rate, LearningRateDecay):
            require_dygraph(learning_rate.__class__.__name__, "or use a schedule of fluid.layers")
        elif not isinstance(learning_rate, Variable):
            learning_rate = real_number(op_name, "the learning rate", learning_rate)
        self._learning_rate, self._name = learning_rate, name
        self._parameter_list = self._checked_parameters(parameter_list)
        self.regularization = require_regularizer(f"{op_name}: regularization", regularization)
        self._grad_clip = grad_clip
        if grad_clip is not None:
            clip.require_clip(f"{op_name}: grad_clip", grad_clip)
        self._dtype: Any = None
        self._learning_rate_map: dict[Program, Any] = {}
        if isinstance(learning_rate, Variable):
            self._learning_rate_map[default_main_program()] = learning_rate
        self._accumulators: dict[str, dict[str, Any]] = defaultdict(dict)
        self._accumulators_holder: dict[str, Any] = {}  # loaded before its variables exist
        self._opti_name_list: list[str] = []
        self.helper = LayerHelperBase(op_name, op_name)

    def _checked_parameters(self, given: Any) -> list[Any] | None:
        op_name = self.__class__.__name__
        if not in_dygraph_mode():
            return None if given is None else listed(op_name, "parameter_list", given)
        is_listed = isinstance(given, Iterable) and not isinstance(given, Variable)
        parameters: list[Any] = list(given) if is_listed else [None]
        if not all(isinstance(each, ParamBase) for each in parameters):
            raise ArgumentTypeError(
                f"{op_name}: in dygraph, parameter_list must list the parameters to train.",
                fix="pass parameter_list=model.parameters().",
            )
        named: dict[str, Any] = {}
        for each in parameters:
            if named.setdefault(each.name, each) is not each:
                raise ArgumentError(
                    f"{op_name}: two different parameters are named {each.name!r}.",
                    fix="give each its own name; to share a weight, use one layer twice.",
                )
            each._has_optimizer = True
        return list(named.values())

    def _global_learning_rate(self, program: Program | None = None) -> Any:
        """The variable that holds the rate in `program`; None before `minimize`."""
        return self._learning_rate_map.get(program or default_main_program())

    def _create_global_learning_rate(self) -> None:
        rate = self._learning_rate
        if isinstance(rate, LearningRateDecay):
            rate = rate()
        elif self._global_learning_rate() is not None:
            return
        elif not isinstance(rate, Variable):
            name = unique_name.generate("learning_rate")
            rate = state_variable(name, [1], self._dtype or "float32", rate)
        self._learning_rate_map[default_main_program()] = rate

    def _create_param_lr(self, param_and_grad: Sequence[Any]) -> Any:
        share = param_and_grad[0].optimize_attr["learning_rate"]
        if isinstance(share, Variable):
            return share
        if real_number("ParamAttr", "the learning rate", share) == 1:
            return self._global_learning_rate()
        with default_main_program()._lr_schedule_guard(is_with_opt=True):
            return self._global_learning_rate() * share

    @api
    def current_step_lr(self) -> Any:
        """In dygraph, the rate of the last update, or of the first if there has been none."""
        require_dygraph("current_step_lr", "or fetch optimizer._global_learning_rate()")
        rate = self._global_learning_rate()
        rate = self._learning_rate if rate is None else rate
        rate = rate._current() if isinstance(rate, LearningRateDecay) else rate
        return rate.numpy()[0] if isinstance(rate, Variable) else rate

    def _add_accumulator(
        self,
        name: str,
        param: Variable,
        dtype: VarTypeLike = None,
        fill_value: float = 0.0,
        shape: Any = None,
        type: Any = None,
        device: Any = None,
    ) -> Any:
        """The state called `name` of a parameter, made if this program does not have it yet."""
        name = name if self._name is None else f"{self._name}_{name}"
        known = self._accumulators[name].get(param.name)
        block = default_main_program().global_block()
        if known is not None and (in_dygraph_mode() or block.has_var(known.name)):
            return known
        full_name = unique_name.generate(f"{param.name}_{name}") if known is None else known.name
        shape, dtype = param.shape if shape is None else shape, dtype or param.dtype
        variable = state_variable(full_name, shape, dtype, fill_value)
        if self._accumulators_holder:
            variable.set_value(self._stored_value(self._accumulators_holder, variable))
        self._accumulators[name][param.name] = variable
        self._opti_name_list += [full_name] if known is None else []
        return variable

    def _get_accumulator(self, name: str, param: Variable) -> Any:
        name = name if self._name is None else f"{self._name}_{name}"
        if param.name not in self._accumulators.get(name, ()):
            raise ArgumentError(
                f"{self.__class__.__name__} has no {name!r} for the parameter {param.name!r}.",
                fix="call minimize first.",
            )
        return self._accumulators[name][param.name]

    def get_opti_var_name_list(self) -> list[str]:
        """The names of the accumulators."""
        return self._opti_name_list

    def _create_accumulators(self, block: Block, parameters: Sequence[Any]) -> None:
        """Make the state that the updates of these parameters need."""

    def _append_optimize_op(self, block: Block, param_and_grad: Sequence[Any]) -> Any:
        raise NotImplementedError

    def _finish_update(self, block: Block, parameters_and_grads: Pairs) -> None:
        """Append what follows the updates of all parameters."""

    def _create_optimization_pass(self, parameters_and_grads: Pairs) -> list[Any]:
        program = default_main_program()
        block, start = program.current_block(), len(program.current_block().ops)
        pairs = [(x, grad) for x, grad in parameters_and_grads if x.trainable and grad is not None]
        self._create_accumulators(block, [param for param, _ in pairs])
        self._create_global_learning_rate()
        for pair in pairs:
            if in_dygraph_mode():  # its ops have neither roles nor scopes
                self._append_optimize_op(block, pair)
                continue
            with program._optimized_guard(pair), name_scope("optimizer"):
                self._append_optimize_op(block, pair)
        self._finish_update(block, pairs)
        return block.ops[start:]

    @api
    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
        callbacks: Any = None,
    ) -> Pairs:
        """The pairs of parameter and gradient. In dygraph, those that `loss.backward()` left."""
        if not isinstance(loss, Variable):
            raise ArgumentTypeError(
                f"The loss is a {loss.__class__.__name__}, not a Variable.",
                fix="pass what the last layer returned, such as layers.mean(cost).",
            )
        self._dtype = loss.dtype
        parameter_list = parameter_list or self._parameter_list
        if in_dygraph_mode():
            return self._eager_gradients(loss, parameter_list, no_grad_set)
        with program_guard(loss.block.program, startup_program):
            pairs = append_backward(loss, parameter_list, no_grad_set, callbacks)
            clip.append_error_clips(pairs)
        if not pairs:
            _refuse_cut_off_loss(loss)
            warn(
                f"Nothing will be trained: no gradient flows from {loss.name!r} to a parameter. "
                "Fix: minimize a loss, not a metric, and check stop_gradient and trainable."
            )
        return pairs

    def _eager_gradients(self, loss: Variable, parameters: Any, no_grad_set: Any) -> Pairs:
        if parameters is not self._parameter_list or parameters is None:
            parameters = self._checked_parameters(parameters)
        left_out = {name_of("An item of no_grad_set", each) for each in no_grad_set or ()}
        trained = [x for x in parameters if x.trainable and x.name not in left_out]
        if require_eager("The loss", loss)._awaits_backward() and not any(
            x._has_new_gradient() for x in trained
        ):
            self._complain_of_no_backward(loss)
        if require_eager("The loss", loss)._was_not_recorded and trained:
            raise GradientError(
                "minimize can train nothing: the loss was computed after eval(), or under no_grad. "
                "As in Fluid, eval() on any layer stops every layer from recording gradients.",
                fix="call train() on the model that learns after the last eval(), even another's.",
            )
        refuse_untrained()
        pairs = [(x, grad) for x in trained if (grad := x._grad_ivar()) is not None]
        self._has_stepped = self._has_stepped or bool(pairs)
        return pairs

    def _complain_of_no_backward(self, loss: Any) -> None:
        """Programs do call minimize just to advance a schedule, or on one loss for a trial."""
        cause, fix = "minimize has no gradients to apply.", "call loss.backward() before it."
        is_another = self._idle_loss not in (None, loss.name)
        is_scheduled = isinstance(self._learning_rate, LearningRateDecay)
        if is_another and not is_scheduled and not self._has_stepped:
            raise GradientError(f"{cause} It has had none in any step.", fix=fix)
        self._idle_loss = loss.name
        warn(f"{cause} Fix: {fix}")

    @api
    def apply_gradients(self, params_grads: Pairs) -> list[Any]:
        """Clip, regularize and update. Returns the ops that update, in a static program."""
        pairs = _checked_pairs(params_grads)
        if not in_dygraph_mode():
            pairs.sort(key=lambda pair: pair[0].name)
        with no_grad(), uninterrupted():  # Ctrl-C must not leave a dygraph step half taken
            clip_all = self._grad_clip or clip.append_gradient_clip_ops
            pairs = append_regularization_ops(clip_all(pairs), self.regularization)
            return self._create_optimization_pass(pairs)

    @api
    def apply_optimize(
        self, loss: Variable, startup_program: Program | None, params_grads: Pairs
    ) -> list[Any]:
        """`apply_gradients` in the program of `loss`. `minimize` calls this."""
        if in_dygraph_mode():
            return Optimizer.apply_gradients(self, params_grads)
        with program_guard(loss.block.program, startup_program):
            return self.apply_gradients(params_grads)

    @api
    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
    ) -> tuple[list[Any], Pairs]:
        """Append one step of training; in dygraph, take it, after `loss.backward()`.

        Returns the ops that update, and the pairs of parameter and gradient.
        """
        with no_grad():
            pairs = self.backward(
                loss,
                startup_program=startup_program,
                parameter_list=parameter_list,
                no_grad_set=no_grad_set,
            )
            ops = self.apply_optimize(loss, startup_program=startup_program, params_grads=pairs)
        return ops, pairs

    @api
    def clear_gradients(self) -> None:
        """In dygraph, set the gradients of the parameters to zero."""
        require_dygraph("clear_gradients", "or leave it out: a program keeps no gradients")
        for parameter in self._parameter_list or ():
            if parameter.trainable:
                parameter.clear_gradient()

    def _state(self) -> dict[str, Any]:
        return {x.name: x for group in self._accumulators.values() for x in group.values()}

    @api
    def state_dict(self) -> dict[str, Any]:
        """In dygraph, the accumulators by name, and the state of the schedule."""
        require_dygraph("state_dict", "or save the program's state with fluid.save")
        state = {name: x for name, x in self._accumulators_holder.items() if x is not None}
        state.update(self._state())
        if isinstance(self._learning_rate, LearningRateDecay):
            state[_SCHEDULE_KEY] = self._learning_rate.state_dict()
            if (steps := getattr(self._learning_rate, "step_num", None)) is not None:
                state[_STEP_KEY] = to_variable(np.array([steps], np.int32), _STEP_KEY)
        return state

    def _stored_value(self, state: dict[str, Any], variable: Variable) -> np.ndarray:
        """Take a value out of `state`, leaving None. A second optimizer's names end in _1."""
        stem = _without_counter(variable.name)
        alike = [name for name in state if _without_counter(name) == stem]
        if variable.name not in state and len(alike) != 1:
            raise CheckpointError(
                f"The optimizer's state dict has no {variable.name!r}.",
                f"It holds names such as {next(iter(state))!r}." if state else "",
                fix="load the state of the same kind of optimizer, and build the model in the "
                "same order, in a new dygraph.guard() or unique_name.guard().",
            )
        name = variable.name if variable.name in state else alike[0]
        value, state[name] = checked_array("set_dict", name, state[name], variable), None
        return value

    @api
    def set_dict(self, state_dict: Mapping[str, Any]) -> None:
        """In dygraph, take the state from a `state_dict`, even before the first step."""
        require_dygraph("set_dict", "or load the program's state with fluid.load")
        state = dict(require_state_dict("set_dict", state_dict))
        paths = [name for name in state if str(name).rpartition(".")[2] in ("weight", "bias")]
        if paths and not is_of_an_optimizer(state):
            raise CheckpointError(
                f"set_dict: the state dict is a layer's, with {paths[0]!r}, not an optimizer's.",
                fix=SWAPPED_FIX,
            )
        schedule, steps = state.pop(_SCHEDULE_KEY, None), state.pop(_STEP_KEY, None)
        state = {name: np.array(x) for name, x in state.items() if hasattr(x, "__array__")}
        values = {x: self._stored_value(state, x) for x in self._state().values()}
        if isinstance(self._learning_rate, LearningRateDecay):
            if schedule is None and steps is not None:  # as Fluid 1.7 saved it
                schedule = {"step_num": np.asarray(steps).item()}
            self._learning_rate.set_dict(schedule or {})
            self._learning_rate_map.clear()
        for variable, value in values.items():
            variable.set_value(value)
        self._accumulators_holder = state
