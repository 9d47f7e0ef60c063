"""Checks of the arguments that layers are given."""

from __future__ import annotations

import numbers
import reprlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lodflow_core.base import whole_number
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    ShapeError,
    user_site,
)
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.operator import as_list
from lodflow_fluid.graph.variable import Variable, name_of
from lodflow_fluid.var_types import VarType

_WANTED = {"INT": "an int", "LONG": "an int", "FLOAT": "a number", "BOOL": "True or False"}

_shown: dict[Any, Any] = {}  # Python's record of the warnings that it has shown


def require_variable(op_name: str, role: str, x: Any) -> Variable:
    """`x`, which must be a variable."""
    if isinstance(x, Variable):
        return x
    name_of(f"{op_name}: {role}", x)
    raise ArgumentTypeError(
        f"{op_name}: {role} is the name {x!r}.", fix="pass the variable itself."
    )


def require_variables(op_name: str, role: str, given: Any) -> list[Variable]:
    """One variable, or a list of at least one, as a list."""
    listed = [
        require_variable(op_name, role, x)
        for x in (as_list(given) if given is not None else [None])
    ]
    if not listed:
        raise ArgumentError(
            f"{op_name}: {role} is an empty list.", fix="pass at least one variable."
        )
    return listed


def attribute_value(op_name: str, name: str, kind: str, value: Any) -> Any:
    """One attribute's value in the attribute's type."""
    if isinstance(value, Variable) and in_dygraph_mode():
        value = value.numpy()
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if kind == "STRING" and isinstance(value, str):
        return value
    if kind == "FLOAT" and isinstance(value, numbers.Real):
        return float(value)
    if kind == "BOOL" and isinstance(value, numbers.Real) and value in (0, 1):
        return bool(value)
    if kind in ("INT", "LONG") and isinstance(value, numbers.Real) and value % 1 == 0:
        return int(value)  # type: ignore[call-overload]
    shown = f"the variable {value.name!r}" if isinstance(value, Variable) else f"{value!r:.60}"
    raise ArgumentTypeError(
        f"{op_name}: {name} is {shown}.", fix=f"give {_WANTED.get(kind, 'a string')}."
    )


def int_list(op_name: str, name: str, given: Any) -> list[int]:
    """An int or several as a list."""
    return [attribute_value(op_name, name, "INT", each) for each in as_items(given)]


def as_items(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | range | np.ndarray) else [given]


def pair(op_name: str, name: str, given: Any, least: int = 1) -> list[int]:
    """One int for both axes of an image, or [height, width]."""
    sizes = int_list(op_name, name, given)
    if len(sizes) not in (1, 2):
        raise ArgumentError(
            f"{op_name}: {name} is {sizes}.", fix="give an int, or [height, width]."
        )
    return [whole_number(op_name, name, size, least) for size in (sizes * 2)[:2]]


def known_sizes(op_name: str, x: Variable, axes: slice) -> list[int]:
    """The declared sizes of some axes of `x`, from which a parameter's shape follows."""
    sizes = list(x.shape[axes])
    if not sizes or min(sizes) < 0:
        raise ShapeError(
            f"{op_name}: the input {x.name!r} is declared with the shape {tuple(x.shape)}, which "
            "does not tell how large the layer's parameters must be.",
            fix="give it a known width, in fluid.data or with layers.reshape(x, [-1, width]).",
        )
    return sizes


def width_of(op_name: str, x: Any, role: str = "the input") -> int:
    """The declared size of the last axis of `x`, which decides the shape of a weight."""
    shape = require_variable(op_name, role, x).shape
    if len(shape) < 2 or shape[-1] < 0:
        raise ShapeError(
            f"{op_name}: {role} {x.name!r} is declared with the shape {list(shape)}, so its width "
            "is not known.",
            fix="declare the width, or state it with layers.reshape(x, [-1, width]).",
        )
    return shape[-1]


def whole_numbers(op_name: str, role: str, given: Any) -> list[int]:
    if not isinstance(given, Iterable) or isinstance(given, str | Variable):
        raise ArgumentTypeError(
            f"{op_name}: {role} is {reprlib.repr(given)}.", fix="give a flat list of ints."
        )
    return [whole_number(op_name, f"an entry of {role}", each, None) for each in given]


def _warn_once(message: str) -> None:
    """Dygraph passes the same line at every step."""
    warnings.warn_explicit(message, UserWarning, *(user_site() or ("", 0)), registry=_shown)


def warn_of_ignored(op_name: str, argument: str, instead: str) -> None:
    """Fluid drops this argument. Weights that it trained would not fit if it took effect."""
    message = (
        f"{op_name} ignores {argument}, as in Fluid 1.8, so that weights trained there keep their "
        f"meaning. {instead}"
    )
    _warn_once(message)


def warn_of_fixed_activations(op_name: str, instead: str) -> None:
    """Warn that the activations are ignored, as in Fluid, whose trained weights rely on that."""
    message = (
        f"{op_name} uses sigmoid and tanh whatever activations it is given, as in Fluid 1.8, so "
        f"that weights trained there keep their meaning. {instead}"
    )
    _warn_once(message)


def require_array(op_name: str, array: Any) -> None:
    is_static = isinstance(array, Variable) and array.type == VarType.LOD_TENSOR_ARRAY
    if not (isinstance(array, list) if in_dygraph_mode() else is_static):
        shown = repr(array.name) if isinstance(array, Variable) else f"a {type(array).__name__}"
        raise ArgumentTypeError(
            f"{op_name}: {shown} is not a tensor array.",
            fix="make one with layers.create_array or layers.array_write.",
        )


def is_array(parts: Sequence[Variable]) -> bool:
    return len(parts) == 1 and parts[0].type == VarType.LOD_TENSOR_ARRAY
