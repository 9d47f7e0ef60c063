"""Checks of the arguments that sequence layers need before they can append their op."""

from __future__ import annotations

import reprlib
import warnings
from collections.abc import Iterable
from typing import Any

from lodflow.fluid.framework import Variable
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentTypeError, ShapeError, user_site


def require_variable(what: str, role: str, x: Any) -> Variable:
    if not isinstance(x, Variable):
        raise ArgumentTypeError(
            f"{what}: {role} is a {type(x).__name__}, not a variable.",
            fix="pass the result of fluid.data or of a layer; layers.assign converts an array.",
        )
    return x


def width_of(what: str, x: Any, role: str = "the input") -> int:
    """The declared size of the last axis of `x`, which decides the shape of a weight."""
    shape = require_variable(what, role, x).shape
    if len(shape) < 2 or shape[-1] < 0:
        raise ShapeError(
            f"{what}: {role} {x.name!r} is declared with the shape {list(shape)}, so its width is "
            "not known.",
            fix="declare the width, or state it with layers.reshape(x, [-1, width]).",
        )
    return shape[-1]


def whole_numbers(what: str, role: str, given: Any) -> list[int]:
    if not isinstance(given, Iterable) or isinstance(given, str | Variable):
        raise ArgumentTypeError(
            f"{what}: {role} is {reprlib.repr(given)}.", fix="give a flat list of ints."
        )
    return [whole_number(what, f"an entry of {role}", each, None) for each in given]


def warn_of_fixed_activations(what: str, instead: str) -> None:
    """Fluid drops these arguments. Weights that it trained would not fit if they took effect."""
    message = (
        f"{what} uses sigmoid and tanh whatever activations it is given, as in Fluid 1.8, so that "
        f"weights trained there keep their meaning. {instead}"
    )
    warnings.warn_explicit(message, UserWarning, *(user_site() or ("", 0)))
