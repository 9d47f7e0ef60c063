"""`backward` and `grad`, on core's record of eager ops."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from lodflow_core.autodiff import backpropagate, history
from lodflow_core.base import context, override
from lodflow_core.errors import ArgumentTypeError, GradientError, user_site
from lodflow_core.ir import Op
from lodflow_core.tensor import Tensor
from lodflow_fluid.graph.context import building, switched
from lodflow_ops import functional as ops

if TYPE_CHECKING:
    from lodflow_fluid.eager.variable import VarBase

# The variables that may get a gradient. References are weak: a dropped variable needs none.
_watched: dict[int, weakref.ref[VarBase]] = {}
_RELEASED: dict[str, Any] = {}  # marks an op whose saved values backward() has released


class BackwardStrategy:
    """Gradients are always summed in a fixed order, which is what `sort_sum_gradient` asks for."""

    def __init__(self) -> None:
        self.sort_sum_gradient = False


def require_strategy(op_name: str, given: Any) -> None:
    if not isinstance(given, BackwardStrategy | None):
        raise ArgumentTypeError(
            f"{op_name}: backward_strategy is {given!r:.60}.",
            fix="give a dygraph.BackwardStrategy, or nothing.",
        )


def warn(message: str) -> None:
    """Warn about a call that has no effect, which Fluid would pass in silence."""
    warnings.warn_explicit(message, UserWarning, *(user_site() or ("", 0)))


def watch(variable: VarBase) -> None:
    # As a WeakValueDictionary would, at a third of the cost: nearly every result comes here.
    _watched[id(variable)] = weakref.ref(variable, partial(_watched.pop, id(variable)))


def is_released(value: Any) -> bool:
    node = getattr(value, "node", None)
    return node is not None and node.attrs is _RELEASED


def _intact_history(values: Sequence[Tensor]) -> list[Op]:
    recorded = history(values)
    for op in recorded:
        if op.attrs is _RELEASED:
            raise GradientError(
                "This result depends on ops that an earlier backward() has released.",
                f"One of them ran at {op.site}" if op.site else "",
                fix="call .detach() on what is carried over from the last step, or give the "
                "earlier call retain_graph=True.",
            )
    return recorded


def _on_tracers_backend() -> override:
    return override(backend=getattr(building.tracer, "backend", None) or context.backend)


def vjp(
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    sources: Sequence[Tensor],
    blocked: Sequence[Any] = (),
) -> list[Any]:
    """The gradient at each source, or None. A cotangent of None is ones."""
    with _on_tracers_backend(), ExitStack() as stack:
        for value in blocked:
            stack.enter_context(switched(value, needs_grad=False))
        recorded = _intact_history(outputs)
        seeds = [
            ops.ones_like(output) if given is None else given
            for output, given in zip(outputs, cotangents, strict=True)
        ]
        return backpropagate(outputs, seeds, sources, recorded)


def run_backward(loss: VarBase, retain_graph: bool) -> None:
    root = loss._read()
    if is_released(root):
        warn("backward() has run from this variable already. Fix: compute it again first.")
        return
    if not getattr(root, "needs_grad", False):
        loss._was_not_recorded = building.tracer is not None and not building.tracer._train_mode
        warn(
            "backward() has no effect, as no gradient can flow from this variable. Fix: compute "
            "it from parameters, outside no_grad, and call train() after eval()."
        )
        return
    variables = []
    for key, reference in _watched.copy().items():
        variable = reference()
        if variable is None:
            continue
        if is_released(variable._value):
            _watched.pop(key, None)
        elif getattr(variable._value, "needs_grad", False):
            variables.append(variable)
    recorded = _intact_history([root])
    with _on_tracers_backend():
        found = backpropagate(
            [root], [ops.ones_like(root)], [x._value for x in variables], recorded
        )
    for variable, gradient in zip(variables, found, strict=True):
        if gradient is not None:
            variable._take_gradient(gradient)
    if not retain_graph:  # or a list of losses would keep every step's activations
        for op in recorded:
            op.inputs, op.outputs, op.versions, op.attrs = (), (), (), _RELEASED
