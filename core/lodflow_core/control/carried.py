"""What loops and branches share: their conditions, and the values that pass through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodflow_core import trees
from lodflow_core.context import context
from lodflow_core.errors import ArgumentTypeError, ShapeError, TraceError
from lodflow_core.host import product, require
from lodflow_core.ops.elementwise import cast
from lodflow_core.ops.inputs import as_tensor, is_number
from lodflow_core.ops.shapes import concat, reshaped
from lodflow_core.plugins import current_backend
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import leaf, snapshot
from lodflow_core.values import Scalar, Value

_MAX_COMPILED_PARTS = 64


def require_callable(what: str, **functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise ArgumentTypeError(
                f"{what}: {name} is a {type(function).__name__}, not a function.",
                fix="pass the function itself, or a lambda, without calling it.",
            )


def as_condition(what: str, value: Any) -> Any:
    """A Python bool if it is known now, else a host symbol or a bool scalar."""
    if is_number(value):
        return value if isinstance(value, Scalar) else bool(value)
    x = as_tensor(what, value)
    require(
        product(x.shape) == 1,
        lambda: ShapeError(
            f"{what}: the condition has the shape {x.shape}, but it must be one truth value.",
            fix="reduce it with .any() or .all(), or choose by element with ops.where.",
        ),
    )
    return bool(x) if context.scope is None else cast(reshaped(x, ()), bool)


def truth_reader(backend: Any) -> Callable[[Any], bool]:
    """Reads a condition when the program runs."""
    to_host = backend.device.to_host
    return lambda value: bool(value if isinstance(value, int | float) else to_host(value))


def as_carried(what: str, value: Any) -> Any:
    """A tensor, a tensor array or a number, as the current block can take it."""
    if is_number(value):
        return value.item() if isinstance(value, np.generic) else value
    value = value if isinstance(value, Value) else as_tensor(what, value)
    value = value if context.scope is None else context.scope.lift(value)
    return handed_on(value) if isinstance(value, Tensor) else value


def handed_on(x: Tensor) -> Tensor:
    """`x` as it is now. Under `no_grad` it is a constant, as it would be after any other op."""
    return leaf(x) if x.tracked and not context.grad_enabled else snapshot(x)


def concat_steps(parts: Sequence[Tensor]) -> Tensor:
    """`concat` of any number of parts. XLA's time to compile one grows with their square."""
    if context.scope is None and current_backend().device.compiles:
        while len(parts) > _MAX_COMPILED_PARTS:
            starts = range(0, len(parts), _MAX_COMPILED_PARTS)
            parts = [concat(parts[start : start + _MAX_COMPILED_PARTS]) for start in starts]
    return concat(parts)


def matching_leaves(what: str, role: str, tree: trees.Tree, nest: Any, fix: str) -> list[Any]:
    """The leaves of `nest`, which must have the structure `tree`."""
    leaves = trees.leaves_as(tree, nest)
    if leaves is None:
        raise TraceError(
            f"{what}: {role} is {trees.sketch(trees.flatten(nest)[1])}, but "
            f"{trees.sketch(tree)} is needed.",
            fix=fix,
        )
    return leaves
