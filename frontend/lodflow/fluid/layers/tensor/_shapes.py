"""Layers that join, reverse and mask dense axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.fluid._arguments import (
    is_array,
    require_array,
    require_variables,
)
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import apply, named, redeclare, variable_or
from lodflow.fluid.layers.tensor._creation import fill_constant
from lodflow_core.base import whole_number
from lodflow_core.errors import (
    api,
)
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable

__all__ = ["concat", "reverse", "tensor_array_to_tensor", "tril", "triu"]


@replayed_layer
def concat(input: Sequence[Variable], axis: Any = 0, name: str | None = None) -> Variable:
    """Join variables, or a tensor array's items, along `axis`.

    Along axis 0 their sequences follow one another; otherwise the LoD is the first one's.
    """
    parts = require_variables("concat", "an input", input)
    if is_array(parts):
        return tensor_array_to_tensor(parts[0], axis, name)[0]
    inputs, attrs = variable_or(axis, "AxisTensor", "axis")
    out = LayerHelper("concat", name=name).emit("concat", {"X": parts, **inputs}, attrs)
    return redeclare(out, [-1] * len(parts[0].shape) if inputs else None, parts[0].lod_level)


@api
def reverse(x: Variable, axis: Any) -> Variable:
    """`x` in reverse order along one axis or several, and without its LoD."""
    return apply("reverse", x, axis=axis)


def _triangle(helper: LayerHelper, x: Variable, diagonal: int) -> Variable:
    attrs = {"diagonal": diagonal, "lower": helper.layer_type == "tril"}
    return helper.emit("tril_triu", {"X": x}, attrs, out=named(helper.name))


@api
def tril(input: Variable, diagonal: int = 0, name: str | None = None) -> Variable:
    """Matrices [..., n, m] with zeros above the `diagonal`, where 0 is the main one."""
    return _triangle(LayerHelper("tril", name=name), input, diagonal)


@api
def triu(input: Variable, diagonal: int = 0, name: str | None = None) -> Variable:
    """Matrices [..., n, m] with zeros below the `diagonal`, where 0 is the main one."""
    return _triangle(LayerHelper("triu", name=name), input, diagonal)


@api
def tensor_array_to_tensor(
    input: Any, axis: int = 1, name: str | None = None, use_stack: bool = False
) -> tuple[Variable, Variable]:
    """The items joined or stacked along `axis`, and their sizes along it: int32 [items]."""
    require_array("tensor_array_to_tensor", input)
    axis = whole_number("tensor_array_to_tensor", "axis", axis, None)
    if in_dygraph_mode():
        if use_stack:
            parts = {"X": require_variables("stack", "an input", input)}
            joined = LayerHelper("stack").emit("stack", parts, {"axis": axis}, "Y")
        else:
            joined = concat(input, axis=axis)
        sizes = [item.shape[min(axis, len(item.shape) - 1)] for item in input]
        return joined, concat([fill_constant([1], "int32", n) for n in sizes])
    helper, attrs = LayerHelper("tensor_array_to_tensor", name=name), {"use_stack": use_stack}
    return helper.emit(
        "tensor_array_to_tensor", {"X": input}, {"axis": axis, **attrs}, "Out OutIndex"
    )
