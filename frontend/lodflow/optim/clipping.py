"""Gradient clipping. Each function takes a list of tensors, `SparseRows` and Nones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lodflow.optim.settings import setting
from lodflow_core import ops
from lodflow_core.autodiff import SparseRows
from lodflow_core.errors import api
from lodflow_core.ops.indexing import merged_rows
from lodflow_core.ops.inputs import as_tensor
from lodflow_core.tensor import Tensor


@api
def global_norm(gradients: Iterable[Any]) -> Tensor:
    """The Euclidean norm of all gradients together: a float64 scalar."""
    total = ops.zeros((), "float64")
    for gradient in gradients:
        if gradient is not None:
            is_sparse = isinstance(gradient, SparseRows)
            values = merged_rows(gradient) if is_sparse else as_tensor("global_norm", gradient)
            total = total + ops.cast(ops.sum(ops.square(values)), "float64")
    return ops.sqrt(total)


@api
def clip_by_global_norm(gradients: Iterable[Any], limit: float) -> list[Any]:
    """The gradients, scaled down together so that their `global_norm` is at most `limit`."""
    gradients, limit = (
        list(gradients),
        setting("clip_by_global_norm", "limit", limit, positive=True),
    )
    factor = limit / ops.maximum(global_norm(gradients), limit)
    factors: dict[Any, Tensor] = {}

    def scaled(gradient: Any) -> Any:
        if isinstance(gradient, SparseRows):
            return SparseRows(gradient.ids, scaled(gradient.rows), gradient.height)
        gradient = as_tensor("clip_by_global_norm", gradient)
        if gradient.dtype not in factors:
            factors[gradient.dtype] = ops.cast(factor, gradient.dtype)
        return gradient * factors[gradient.dtype]

    return [None if gradient is None else scaled(gradient) for gradient in gradients]


@api
def clip_by_value(gradients: Iterable[Any], limit: float) -> list[Any]:
    """The gradients with every element kept between `-limit` and `limit`."""
    limit = setting("clip_by_value", "limit", limit, positive=True)

    def clipped(gradient: Any) -> Any:
        if isinstance(gradient, SparseRows):
            return SparseRows(gradient.ids, clipped(merged_rows(gradient)), gradient.height)
        return ops.clip(gradient, -limit, limit)

    return [None if gradient is None else clipped(gradient) for gradient in gradients]
