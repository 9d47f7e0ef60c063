"""Layers that find positions along an axis, test for NaN, or add variables up."""

from __future__ import annotations

from collections.abc import Sequence

from lodflow.fluid._arguments import require_variables
from lodflow.fluid.layer_helper import LayerHelper
from lodflow_core.errors import api
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable

__all__ = ["argmax", "argmin", "argsort", "has_inf", "has_nan", "isfinite", "sums"]


def _position(op_type: str, x: Variable, axis: int) -> Variable:
    return LayerHelper(op_type).emit(op_type, {"X": x}, {"axis": axis}, "Out", True, "int64")


@replayed_layer
def argmax(x: Variable, axis: int = 0) -> Variable:
    """The int64 index of the first greatest element along `axis`, which is dropped."""
    return _position("arg_max", x, axis)


@api
def argmin(x: Variable, axis: int = 0) -> Variable:
    """The int64 index of the first least element along `axis`, which is dropped."""
    return _position("arg_min", x, axis)


@api
def argsort(
    input: Variable, axis: int = -1, descending: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """`input` sorted along `axis`, and the int64 indices that sort it. No gradient passes."""
    attrs = {"axis": axis, "descending": descending}
    return LayerHelper("argsort", name=name).emit(
        "argsort", {"X": input}, attrs, "Out Indices", True
    )


@replayed_layer
def sums(input: Sequence[Variable], out: Variable | None = None) -> Variable:
    """The sum of variables of one shape, written to `out` if given."""
    return LayerHelper("sum").emit(
        "sum", {"X": require_variables("sums", "an input", input)}, out=out
    )


def _truth_about(op_type: str, x: Variable) -> Variable:
    return LayerHelper(op_type).emit(op_type, {"X": x}, dtype="bool")


@api
def isfinite(x: Variable) -> Variable:
    """Whether no element is NaN or infinite: bool [1]."""
    return _truth_about("isfinite", x)


@api
def has_nan(x: Variable) -> Variable:
    """Whether some element is NaN: bool [1]."""
    return _truth_about("isnan", x)


@api
def has_inf(x: Variable) -> Variable:
    """Whether some element is infinite: bool [1]."""
    return _truth_about("isinf", x)
