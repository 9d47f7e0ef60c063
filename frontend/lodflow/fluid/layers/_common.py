"""Helpers that build layers from op types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow.fluid._arguments import require_variable
from lodflow.fluid.layer_helper import LayerHelper
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable


def apply(op_type: str, x: Any, name: str | None = None, **attrs: Any) -> Variable:
    """A layer that is one op from X to Out, and is named after it."""
    return LayerHelper(op_type, name=name).emit(
        op_type, {"X": require_variable(op_type, "the input", x)}, attrs
    )


def named(name: str | None) -> Variable | None:
    """The output of one of the few layers that Fluid calls `name` itself, not `name`.tmp_0."""
    is_plain = name is None or in_dygraph_mode()
    return None if is_plain else LayerHelper("", name=name).create_variable(name=name)


def variable_or(value: Any, slot: str, attribute: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs and the attributes for a number that may be given as a variable."""
    return ({slot: value}, {}) if isinstance(value, Variable) else ({}, {attribute: value})


def redeclare(
    x: Variable, shape: Sequence[int] | None = None, lod_level: int | None = None
) -> Variable:
    """Set the shape or LoD level that Fluid declares, where inference cannot. Not in dygraph."""
    if not in_dygraph_mode():
        x.declare(shape=shape, lod_level=lod_level)
    return x


def generated(name: str, doc: str, build: Callable[..., Any]) -> Any:
    """`build` as the layer `name`, for layers that differ only in their op type."""
    build.__name__, build.__qualname__, build.__doc__ = name, name, doc
    return replayed_layer(build)


def unary(op_type: str, meaning: str) -> Any:
    def layer(x: Variable, name: str | None = None) -> Variable:
        return apply(op_type, x, name)

    return generated(op_type, f"{meaning}, elementwise.", layer)
