"""`fluid.embedding` and `fluid.one_hot`, which add an axis where those in `layers` replace one."""

from __future__ import annotations

from typing import Any

from lodflow.fluid.layers.nn._lookups import encoded, looked_up
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.errors import api
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike

__all__ = ["embedding", "one_hot"]


@api
def embedding(
    input: Variable,
    size: Any,
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: ParamAttrLike = None,
    dtype: VarTypeLike = "float32",
) -> Variable:
    """The rows of a new table of `size` [vocabulary, width] at the ids [...]: [..., width].

    `padding_idx`, which may count from the end, gives zeros and no gradient.
    """
    settings = (size, is_sparse, is_distributed, padding_idx, param_attr, dtype)
    return looked_up("lookup_table_v2", input, *settings)


@api
def one_hot(input: Variable, depth: Any, allow_out_of_range: bool = False) -> Variable:
    """For ids [...], float32 vectors [..., depth] that are 1 at the id."""
    return encoded("one_hot_v2", input, depth, allow_out_of_range)
