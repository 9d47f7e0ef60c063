"""`fluid.data`."""

from __future__ import annotations

from typing import Any

from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_core.lod import MAX_DEPTH
from lodflow_fluid.graph.default_programs import default_main_program, in_dygraph_mode
from lodflow_fluid.graph.variable import Variable, declared_shape
from lodflow_fluid.var_types import VarTypeLike

__all__ = ["data"]


def declare_input(name: str, shape: Any, lod_level: int, **fields: Any) -> Variable:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"data: the name is {name!r:.60}.", fix="give a string first.")
    if whole_number("data", "lod_level", lod_level) > MAX_DEPTH:
        raise ArgumentError(f"data: lod_level is {lod_level}.", fix=f"give at most {MAX_DEPTH}.")
    block = default_main_program().global_block()
    fields.update(name=name, shape=shape, lod_level=int(lod_level), is_data=True)
    # In dygraph it has no value, and only describes a column to a reader.
    return Variable(block, **fields) if in_dygraph_mode() else block.create_var(**fields)


@api
def data(name: str, shape: Any, dtype: VarTypeLike = "float32", lod_level: int = 0) -> Variable:
    """Declare an input, whose feeds must have `shape`. None or -1 is a size that may vary."""
    shape = declared_shape(name, shape)
    fields = {"dtype": "float32" if dtype is None else dtype, "stop_gradient": True}
    return declare_input(name, shape, lod_level, need_check_feed=True, **fields)
