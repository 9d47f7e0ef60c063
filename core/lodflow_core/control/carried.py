"""Conditions and carried values, shared by loops and branches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow_core.base import trees
from lodflow_core.base.thread_state import context
from lodflow_core.errors import ShapeError, TraceError
from lodflow_core.host.sizes import product, require
from lodflow_core.ir.values import Scalar, Value
from lodflow_core.plugins.kernels import Backend
from lodflow_core.primitives.inputs import as_tensor, is_number
from lodflow_core.primitives.promotion import cast
from lodflow_core.primitives.shapes import reshaped
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_core.tracing.builder import leaf, snapshot


def as_condition(op_name: str, value: TensorLike) -> Any:
    """A Python bool if it is known now, else a host symbol or a bool scalar."""
    if is_number(value):
        return value if isinstance(value, Scalar) else bool(value)
    x = as_tensor(op_name, value)
    require(
        product(x.shape) == 1,
        lambda: ShapeError(
            f"{op_name}: the condition has the shape {x.shape}, but it must be one truth value.",
            fix="reduce it with .any() or .all(), or choose by element with ops.where.",
        ),
    )
    return bool(x) if context.builder is None else cast(reshaped(x, ()), bool)


def truth_reader(backend: Backend) -> Callable[[Any], bool]:
    """A function that reads a run-time condition, on the host or the device, as a bool."""
    to_host = backend.device.to_host
    return lambda value: bool(value if isinstance(value, int | float) else to_host(value))


def as_carried(op_name: str, value: Any) -> Any:
    """Convert `value` to a tensor, a tensor array or a number of the current block."""
    if is_number(value):
        return value.item() if isinstance(value, np.generic) else value
    value = value if isinstance(value, Value) else as_tensor(op_name, value)
    value = value if context.builder is None else context.builder.lift(value)
    return snapshot_or_detach(value) if isinstance(value, Tensor) else value


def snapshot_or_detach(x: Tensor) -> Tensor:
    """A snapshot of `x`, detached under `no_grad` as the result of any other op would be."""
    return leaf(x) if x.needs_grad and not context.grad_enabled else snapshot(x)


def matching_leaves(op_name: str, role: str, tree: trees.Tree, nest: Any, fix: str) -> list[Any]:
    """The leaves of `nest`, which must have the structure `tree`."""
    leaves = trees.leaves_as(tree, nest)
    if leaves is None:
        raise TraceError(
            f"{op_name}: {role} is {trees.sketch(trees.flatten(nest)[1])}, but "
            f"{trees.sketch(tree)} is needed.",
            fix=fix,
        )
    return leaves
