"""Assigning to a variable."""

from __future__ import annotations

from functools import partial
from typing import Any

from lodflow_core.base.thread_state import context
from lodflow_core.dispatch.state import when_committed
from lodflow_core.errors import ShapeError
from lodflow_core.host.sizes import require
from lodflow_core.ir.values import shapes_match
from lodflow_core.primitives.inputs import operand
from lodflow_core.tensor import Variable
from lodflow_core.tracing.builder import view


def assign(variable: Variable, value: Any) -> None:
    """Replace a variable's value."""
    value = operand("assign", value, variable.dtype)
    require(
        shapes_match(value.shape, variable.shape),
        lambda: ShapeError(
            f"assign: the value has the shape {value.shape}, but the variable {variable.shape}.",
            fix="a variable keeps its shape; make a new one for another.",
        ),
    )
    if context.builder is not None:
        value = view(context.builder.lift(value), variable.shape, None)
        when_committed(partial(context.builder.write, variable, value))
    else:
        data = value.numpy() if value.device is None else value.device.copy(value.storage)
        when_committed(partial(variable.adopt, data, value.device, changed=variable.needs_grad))
