"""`layers.data`."""

from __future__ import annotations

from typing import Any

from lodflow.fluid.framework import Variable
from lodflow.fluid.graph.variable import declared_shape
from lodflow.fluid.inputs import declare_input
from lodflow.fluid.var_types import VarType
from lodflow_core.errors import api

__all__ = ["data"]


@api
def data(
    name: str,
    shape: Any,
    append_batch_size: bool = True,
    dtype: Any = "float32",
    lod_level: int = 0,
    type: VarType = VarType.LOD_TENSOR,
    stop_gradient: bool = True,
) -> Variable:
    """Declare an input of [-1, *shape], or of `shape` if that has a -1 or without the batch.

    Unlike `fluid.data`, it does not hold its feeds to the shape.
    """
    sizes = declared_shape(name, shape)
    if append_batch_size and all(size >= 0 for size in sizes):
        sizes = (-1, *sizes)
    fields = {"dtype": dtype, "type": type, "stop_gradient": stop_gradient}
    return declare_input(name, sizes, lod_level, **fields)
