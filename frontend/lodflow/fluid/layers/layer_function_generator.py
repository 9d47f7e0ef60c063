"""What a program's own layers use to be declared as Paddle's are."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from lodflow.fluid.layers._common import unary

__all__ = ["autodoc", "generate_activation_fn", "templatedoc"]


def generate_activation_fn(op_type: str) -> Any:
    """The layer `f(x, name=None)` for an op type with the input X and the output Out."""
    return unary(op_type, f"The op {op_type}")


def autodoc(comment: str = "") -> Callable[..., Any]:
    """A decorator that gives a layer a docstring of its name and `comment`."""

    def decorate(func: Callable[..., Any]) -> Callable[..., Any]:
        func.__doc__ = f"The op {func.__name__}.\n{comment}"
        return func

    return decorate


def templatedoc(op_type: str | None = None) -> Callable[..., Any]:
    """A decorator that fills in `${comment}` in a layer's docstring with the op's name."""

    def decorate(func: Callable[..., Any]) -> Callable[..., Any]:
        text = inspect.getdoc(func) or ""
        func.__doc__ = text.replace("${comment}", f"The op {op_type or func.__name__}.")
        return func

    return decorate
