"""Contributed layers on LoD tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.fluid.framework import Variable
from lodflow.fluid.layer_helper import LayerHelper
from lodflow_core.errors import api

__all__ = ["fused_embedding_seq_pool"]


@api
def fused_embedding_seq_pool(
    input: Variable,
    size: Sequence[int],
    is_sparse: bool = False,
    padding_idx: int | None = None,
    combiner: str = "sum",
    param_attr: Any = None,
    dtype: Any = "float32",
) -> Variable:
    """The sum of the embeddings of each sequence of ids [rows, 1]: [sequences, size[1]].

    The table has the shape `size`. `padding_idx`, which may count from the end, adds nothing.
    """
    what = "fused_embedding_seq_pool"
    helper = LayerHelper(what)
    table = helper.create_parameter(param_attr, size, dtype)
    if padding_idx is None or padding_idx < 0:
        padding_idx = -1 if padding_idx is None else size[0] + padding_idx
    attrs = {"is_sparse": is_sparse, "combiner": combiner, "padding_idx": padding_idx}
    return helper.emit(what, {"W": table, "Ids": input}, attrs)
