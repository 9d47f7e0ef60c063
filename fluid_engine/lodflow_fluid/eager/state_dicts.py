"""Checks of the values that are loaded into layers, optimizers and variables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lodflow_core.errors import ArgumentTypeError, CheckpointError, DTypeError, ShapeError
from lodflow_fluid.var_types import numpy_dtype

SWAPPED_FIX = "unpack load_dygraph as `layer_state, optimizer_state = ...`, in this order."
_OPTIMIZER_MARKS = (
    "_moment",
    "_pow_acc",
    "_velocity",
    "_avg_squared",
    "global_step",
    "LR_Scheduler",
)


def is_of_an_optimizer(names: Iterable[Any]) -> bool:
    """Whether these are the keys of an optimizer's state, which is known by its names."""
    return any(mark in str(name) for name in names for mark in _OPTIMIZER_MARKS)


def require_state_dict(op_name: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(
            f"{op_name} needs a dict, not "
            f"{'None' if given is None else f'a {type(given).__name__}'}.",
            fix="load_dygraph returns a pair: the layer's dict, and the optimizer's or None.",
        )
    return given


def checked_array(op_name: str, key: str, value: Any, variable: Any) -> np.ndarray:
    """A copy of `value` that can be the new value of `variable`."""
    if not hasattr(value, "__array__"):
        raise ArgumentTypeError(
            f"{op_name}: the value for {key!r} is a {type(value).__name__}.",
            fix="give a NumPy array or a variable.",
        )
    array, dtype = np.array(value, order="C", ndmin=1), numpy_dtype(variable.dtype)
    if variable.shape and list(array.shape) != list(variable.shape):
        raise (CheckpointError if op_name == "set_dict" else ShapeError)(
            f"{op_name}: the value for {key!r} has the shape {list(array.shape)}, but the variable "
            f"has {list(variable.shape)}.",
            fix="build the model with the sizes that the values were made with.",
        )
    if array.dtype.kind != dtype.kind or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise DTypeError(
            f"{op_name}: the value for {key!r} is {array.dtype}, but the variable is {dtype}.",
            fix=f"convert it with .astype('{dtype}').",
        )
    converted = array.astype(dtype, copy=False)
    if dtype.kind in "iu" and not np.array_equal(converted, array):
        raise DTypeError(
            f"{op_name}: the value for {key!r} does not fit in {dtype}.",
            fix="give smaller numbers.",
        )
    return converted
