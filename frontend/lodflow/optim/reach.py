"""Which parameters a traced loss reaches, where that depends on the branch that `cond` takes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from lodflow_core.autodiff import gradient_key, history
from lodflow_core.control import COND
from lodflow_core.ir import Value
from lodflow_core.tensor import Tensor, Variable
from lodflow_ops import functional as ops


def _either(first: Any, second: Any) -> Any:
    """The logical or of two conditions. Each is None (never), True (always) or a bool scalar."""
    if first is None or first is second or second is True:
        return second
    return first if second is None or first is True else ops.logical_or(first, second)


def conditions(loss: Tensor, parameters: Sequence[Variable]) -> dict[Variable, Tensor]:
    """A bool scalar for each parameter that `loss` reaches only through some branches."""
    recorded = history([loss]) if loss.block is not None else []
    if not any(op.definition is COND for op in recorded):
        return {}
    reached: dict[Hashable, Any] = {gradient_key(loss): True}
    for op in reversed(recorded):
        here = None
        for index in range(len(op.outputs)):
            here = _either(here, reached.get(op.serial + index))
        flags = [here] * len(op.inputs)
        if op.definition is COND and here is not None:
            taken, count = ops.cast(op.inputs[0], bool), len(op.attrs["if_true"].inputs)
            sides = op.inputs[1 : 1 + count], op.inputs[1 + count :]
            shared = set.intersection(*({gradient_key(x) for x in side} for side in sides))
            first, second = (x if here is True else x & here for x in (taken, ~taken))
            flags = [None, *[first] * count, *[second] * len(sides[1])]
            for at, value in enumerate(op.inputs[1:], 1):
                flags[at] = here if gradient_key(value) in shared else flags[at]
        for value, flag in zip(op.inputs, flags, strict=True):
            if isinstance(value, Value) and value.needs_grad:
                key = gradient_key(value)
                reached[key] = _either(reached.get(key), flag)
    found = ((x, reached.get(gradient_key(x))) for x in parameters)
    return {x: flag for x, flag in found if isinstance(flag, Tensor)}
