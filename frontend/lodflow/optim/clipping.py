"""Gradient clipping. Each function takes a list of tensors, `SparseRows` and Nones."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lodflow.optim.settings import listed, setting
from lodflow_core.autodiff import Unreached
from lodflow_core.errors import api
from lodflow_core.primitives import SparseRows, merged_rows, require_float, widened
from lodflow_core.tensor import Tensor
from lodflow_ops import functional as ops


@api
def global_norm(gradients: Iterable[Any]) -> Tensor:
    """The Euclidean norm of all gradients together: a float64 scalar."""
    total = ops.zeros((), "float64")
    for gradient in listed("global_norm", "the gradients", gradients):
        if gradient is not None:
            if isinstance(gradient, SparseRows):
                values = merged_rows(replace(gradient, rows=widened(gradient.rows)))
            else:
                values = widened(require_float("global_norm", gradient))
            total = total + ops.cast(ops.sum(ops.square(values)), "float64")
    return ops.sqrt(total)


@api
def clip_by_global_norm(gradients: Iterable[Any], limit: float) -> list[Any]:
    """The gradients, scaled down together so that their `global_norm` is at most `limit`."""
    gradients = listed("clip_by_global_norm", "the gradients", gradients)
    limit = setting("clip_by_global_norm", "limit", limit, positive=True)
    factor = limit / ops.maximum(global_norm(gradients), limit)
    factors: dict[Any, Tensor] = {}

    def scaled(gradient: Any) -> Any:
        if isinstance(gradient, SparseRows):
            return SparseRows(gradient.ids, scaled(gradient.rows), gradient.height)
        gradient = require_float("clip_by_global_norm", gradient)
        wide = widened(gradient)
        if wide.dtype not in factors:
            factors[wide.dtype] = ops.cast(factor, wide.dtype)
        return ops.cast(wide * factors[wide.dtype], gradient.dtype)

    return [None if gradient is None else scaled(gradient) for gradient in gradients]


@api
def clip_by_value(gradients: Iterable[Any], limit: float) -> list[Any]:
    """The gradients with every element kept between `-limit` and `limit`."""
    gradients = listed("clip_by_value", "the gradients", gradients)
    limit = setting("clip_by_value", "limit", limit, positive=True)

    def clipped(gradient: Any) -> Any:
        if isinstance(gradient, SparseRows):
            return SparseRows(gradient.ids, clipped(merged_rows(gradient)), gradient.height)
        if isinstance(gradient, Unreached):
            return gradient
        return ops.clip(require_float("clip_by_value", gradient), -limit, limit)

    return [None if gradient is None else clipped(gradient) for gradient in gradients]
