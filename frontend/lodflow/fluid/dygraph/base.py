"""Entering dygraph, making variables, and controlling gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    GradientError,
    UnsupportedError,
    api,
)
from lodflow_core.primitives import dense, require_same_dtype, require_shape
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import leaf
from lodflow_fluid import unique_name
from lodflow_fluid.eager import gradients
from lodflow_fluid.eager.conversion import require_dygraph
from lodflow_fluid.eager.conversion import to_variable as to_variable
from lodflow_fluid.eager.tracer import Tracer, require_eager
from lodflow_fluid.eager.variable import VarBase as VarBase
from lodflow_fluid.graph.context import building, switched
from lodflow_fluid.graph.default_programs import in_dygraph_mode, program_guard
from lodflow_fluid.graph.operator import as_list
from lodflow_fluid.graph.program import Program
from lodflow_fluid.guards import guard_function
from lodflow_fluid.places import Place, require_place

__all__ = [
    "disable_dygraph",
    "disable_imperative",
    "enable_dygraph",
    "enable_imperative",
    "enabled",
    "grad",
    "guard",
    "no_grad",
    "to_variable",
]

_enabled_for_good = ExitStack()
enabled = in_dygraph_mode


@guard_function
def _running_eagerly(tracer: Tracer) -> Iterator[None]:
    with (
        program_guard(Program(), Program()),
        unique_name.guard(),
        switched(building, tracer=tracer),
    ):
        yield


@api
def guard(place: Place | None = None) -> Any:
    """Run layers at once inside a `with` block. Generated names start afresh."""
    return _running_eagerly(Tracer(None if place is None else require_place("guard", place)))


@api
def enable_dygraph(place: Place | None = None) -> None:
    """Enter `guard` until `disable_dygraph`."""
    if not in_dygraph_mode():
        _enabled_for_good.enter_context(guard(place))


def disable_dygraph() -> None:
    """Undo `enable_dygraph`."""
    _enabled_for_good.close()


enable_imperative, disable_imperative = enable_dygraph, disable_dygraph


@guard_function
def _switch_tracer_mode_guard_(is_train: bool = True) -> Iterator[None]:
    if building.tracer is None:
        yield
    else:
        with switched(building.tracer, _train_mode=is_train):
            yield


@api
def no_grad(func: Callable[..., Any] | None = None) -> Any:
    """Record no gradients in a `with no_grad():` block, or a decorated function.

    As in Fluid, `layers.dropout` is in test mode there.
    """
    manager = _switch_tracer_mode_guard_(is_train=False)
    if func is not None and not callable(func):
        raise ArgumentTypeError(f"no_grad cannot decorate {func!r:.60}.", fix="write no_grad().")
    return manager if func is None else manager(func)


def _values(name: str, given: Any) -> list[Tensor]:
    return [dense(require_eager(f"grad: an item of {name}", x)._read()) for x in as_list(given)]


def _cotangents(outputs: list[Tensor], given: Any) -> list[Any]:
    listed = as_list(given) or [None] * len(outputs)
    if len(listed) != len(outputs):
        raise ArgumentError(
            f"grad: there are {len(listed)} grad_outputs for {len(outputs)} outputs.",
            fix="give one for each; None stands for ones.",
        )
    seeds = [None if each is None else leaf(_values("grad_outputs", each)[0]) for each in listed]
    for seed, output in zip(seeds, outputs, strict=True):
        if seed is not None:
            require_same_dtype("grad", output, seed)
            require_shape("grad", "a grad_output", seed, output.shape, "give its output's shape.")
    return seeds


@api
def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    no_grad_vars: Any = None,
    backward_strategy: Any = None,
) -> list[VarBase | None]:
    """The gradient of the sum of `outputs`, weighted by `grad_outputs`, at each of `inputs`.

    No variable's own gradient changes, and the graph is always retained. With `allow_unused`, an
    input that the outputs do not depend on gives None. Nothing flows through `no_grad_vars`.
    """
    require_dygraph("dygraph.grad", "or use fluid.gradients")
    gradients.require_strategy("grad", backward_strategy)
    if create_graph:
        raise UnsupportedError(
            "grad: create_graph is not provided, as lodflow's gradients cannot be differentiated.",
            fix="leave it False; estimate a second derivative from two gradients.",
        )
    if not only_inputs:
        raise UnsupportedError(
            "grad: only_inputs must be True, as in Fluid.", fix="use backward()."
        )
    results, sources = _values("outputs", outputs), _values("inputs", inputs)
    if not results or not sources:
        raise ArgumentError("grad needs outputs and inputs.", fix="give one or more of each.")
    blocked = _values(
        "no_grad_vars", [*no_grad_vars] if isinstance(no_grad_vars, set) else no_grad_vars
    )
    found = gradients.vjp(results, _cotangents(results, grad_outputs), sources, blocked)
    for at, gradient in enumerate(found):
        if gradient is None and not allow_unused:
            raise GradientError(
                f"grad: no gradient reaches input {at}.",
                fix="set its stop_gradient to False before it is used, or pass allow_unused=True.",
            )
    return [None if each is None else VarBase.of(leaf(dense(each))) for each in found]
