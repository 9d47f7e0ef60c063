"""Op types that clip and rescale gradients. A sparse gradient stays sparse.

Only `clip_by_norm` and `squared_l2_norm` exist in Fluid; no inference model holds the others.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lodflow_core.host import product
from lodflow_core.primitives import SparseRows, dense, merged_rows, require_float, reshaped, widened
from lodflow_core.tensor import Tensor
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._dense import flat
from lodflow_fluid.operators._updates import distinct_rows, norm, squared_norm
from lodflow_ops import functional as ops

_SMALL = 2**14  # joining gradients of fewer elements costs less than the ops that it saves


def _as_inputs(op: Operator) -> None:
    for x, out in zip(op.input_vars("X"), op.output_vars("Out"), strict=True):
        out.declare(x.shape, x.dtype, x.lod_level, x.type)


def _values(op_name: str, x: Tensor | SparseRows) -> Tensor:
    return merged_rows(x) if isinstance(x, SparseRows) else require_float(op_name, x)


@operator("squared_l2_norm")
def _squared_l2_norm(X: Tensor | SparseRows) -> Tensor:
    values = _values("squared_l2_norm", X)
    return reshaped(ops.cast(squared_norm(values), values.dtype), (1,))


@operator("clip_by_norm", declare=_as_inputs)
def _clip_by_norm(X: Tensor | SparseRows, *, max_norm: float) -> Tensor | SparseRows:
    return X * (max_norm / ops.maximum(norm(_values("clip_by_norm", X)), max_norm))


def _global_norm(gradients: Sequence[Tensor | SparseRows]) -> Tensor:
    total = ops.zeros((), "float64")
    for x in gradients:
        wide = replace(x, rows=widened(x.rows)) if isinstance(x, SparseRows) else x
        total = total + ops.cast(squared_norm(_values("global_norm", wide)), "float64")
    return ops.sqrt(total)


@operator("clip_by_global_norm", declare=_as_inputs, infer=False)
def _clip_by_global_norm(X: Sequence[Tensor | SparseRows], *, max_norm: float) -> list[Any]:
    parts: list[Any] = []
    small: dict[Any, list[Tensor]] = defaultdict(list)
    for x in X:
        if isinstance(x, Tensor) and isinstance(size := product(x.shape), int) and size < _SMALL:
            small[x.dtype].append(flat(x))
        else:
            parts.append(x)
    total = _global_norm([*parts, *map(ops.concat, small.values())])
    factor = max_norm / ops.maximum(total, max_norm)
    types = [(x.rows if isinstance(x, SparseRows) else x).dtype for x in X]
    factors = {dtype: ops.cast(factor, dtype) for dtype in dict.fromkeys(types)}
    return [x * factors[dtype] for x, dtype in zip(X, types, strict=True)]


@operator("clip_by_value", declare=_as_inputs, infer=False)
def _clip_by_value(
    X: Tensor | SparseRows, *, min: float, max: float, lazy_mode: bool = False
) -> Tensor | SparseRows:
    """With `lazy_mode`, absent rows stay zero even if the range lacks zero."""
    if not isinstance(X, SparseRows) or not (lazy_mode or min <= 0 <= max):
        return ops.clip(dense(X), min, max)
    ids, rows = distinct_rows(X)
    return SparseRows(ids, ops.clip(rows, min, max), X.height)


@operator("unscale_gradients", "Out IsFinite", declare=_as_inputs, infer=False)
def _unscale_gradients(
    X: Sequence[Tensor | SparseRows], Scale: Tensor, *, zero_on_overflow: bool = True
) -> tuple[list[Any], Tensor]:
    """The gradients divided by the loss's scale, and whether all of their values are finite."""
    parts = [x.rows if isinstance(x, SparseRows) else x for x in X]
    is_finite = ops.all(ops.stack([ops.all(ops.isfinite(part)) for part in parts]))

    def unscaled(x: Tensor | SparseRows, part: Tensor) -> Tensor | SparseRows:
        part = part / ops.cast(reshaped(Scale, ()), part.dtype)
        part = ops.where(is_finite, part, 0.0) if zero_on_overflow else part
        return replace(x, rows=part) if isinstance(x, SparseRows) else part

    return list(map(unscaled, X, parts)), reshaped(is_finite, (1,))


@operator("update_loss_scaling", "ScaleOut GoodStepsOut BadStepsOut", infer=False)
def _update_loss_scaling(
    IsFinite: Tensor,
    Scale: Tensor,
    GoodSteps: Tensor,
    BadSteps: Tensor,
    *,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int,
    incr_ratio: float,
    decr_ratio: float,
) -> tuple[Tensor, ...]:
    good, bad = ops.where(IsFinite, GoodSteps + 1, 0), ops.where(IsFinite, 0, BadSteps + 1)
    grows, shrinks = good > incr_every_n_steps, bad > decr_every_n_nan_or_inf
    larger, smaller = Scale * incr_ratio, ops.maximum(Scale * decr_ratio, 1.0)
    scale = ops.where(grows & ops.isfinite(larger), larger, ops.where(shrinks, smaller, Scale))
    return scale, ops.where(grows, 0, good), ops.where(shrinks, 0, bad)
