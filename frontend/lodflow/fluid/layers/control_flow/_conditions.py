"""Comparisons and counters, from which the conditions of loops and branches are made."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._arguments import require_variable
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import generated
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph.variable import Variable

__all__ = [
    "equal",
    "greater_equal",
    "greater_than",
    "increment",
    "is_empty",
    "less_equal",
    "less_than",
    "not_equal",
]


def _compared(
    op_type: str, x: Variable, y: Variable, cond: Variable | None, name: str | None = None
) -> Variable:
    inputs = {"X": x, "Y": y}
    return LayerHelper(op_type, name=name).emit(
        op_type, inputs, stop_gradient=True, dtype="bool", out=cond
    )


def _comparison(op_type: str, sign: str) -> Any:
    def layer(x: Variable, y: Variable, cond: Variable | None = None) -> Variable:
        return _compared(op_type, x, y, cond)

    return generated(op_type, f"x {sign} y, elementwise, written to `cond` if given.", layer)


less_equal, equal = _comparison("less_equal", "<="), _comparison("equal", "==")


greater_than, not_equal = _comparison("greater_than", ">"), _comparison("not_equal", "!=")


greater_equal = _comparison("greater_equal", ">=")


@api
def less_than(
    x: Variable, y: Variable, force_cpu: bool | None = None, cond: Variable | None = None
) -> Variable:
    """x < y, elementwise, written to `cond` if given."""
    if isinstance(force_cpu, Variable):  # a loop whose condition never changes would not end
        raise ArgumentError(
            "less_than: its third argument is force_cpu, but a variable was given.",
            fix="write less_than(x, y, cond=variable).",
        )
    return _compared("less_than", x, y, cond)


@api
def increment(x: Variable, value: float = 1.0, in_place: bool = True) -> Variable:
    """Add `value` to `x`, of shape [1], or to a copy of it."""
    out = require_variable("increment", "x", x) if in_place else None
    return LayerHelper("increment").emit("increment", {"X": x}, {"step": value}, out=out)


@api
def is_empty(x: Variable, cond: Variable | None = None) -> Variable:
    """Whether `x` has no elements: bool [1], written to `cond` if given."""
    return LayerHelper("is_empty").emit(
        "is_empty", {"X": x}, stop_gradient=True, dtype="bool", out=cond
    )
