"""Summing gradients over the ranks: dense ones in fused buffers, and sparse ones as rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lodflow.distributed.collectives import describe_type, on_host, transfer
from lodflow.distributed.ranks import first_to_differ, job, matched_rendezvous
from lodflow_core import dtypes
from lodflow_core.base import context
from lodflow_core.errors import ArgumentError, DistributedError
from lodflow_core.ir import Scalar, Value
from lodflow_core.plugins import Backend
from lodflow_core.primitives import SparseRows, dense, iota, scatter_add
from lodflow_core.tensor import Tensor, Variable
from lodflow_ops import functional as ops

_ABSENT = -1


class _RankInfo(NamedTuple):
    """What the ranks exchange before they sum their gradients."""

    examples: float
    loss: float
    step: int
    rows: dict[str, int]  # by position, for each gradient that is sparse or absent


def _flattened(gradients: Sequence[Any]) -> list[Any]:
    pairs = ((g.ids, g.rows) if isinstance(g, SparseRows) else (g,) for g in gradients)
    return [part for pair in pairs for part in pair]


def _regrouped(parts: Iterator[Any], forms: Sequence[Any]) -> list[Any]:
    """The reverse of `_flattened`, for gradients that are sparse where `forms` are."""
    return [
        SparseRows(next(parts), next(parts), form.height)
        if isinstance(form, SparseRows)
        else next(parts)
        for form in forms
    ]


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def checked_count(call: str, count: float) -> float:
    if not 0 <= count < math.inf:
        raise ArgumentError(
            f"{call}: count is {count}.", fix="give the number of terms in this rank's mean loss."
        )
    return count


def _require_same_step(call: str, infos: Sequence[_RankInfo]) -> None:
    other = first_to_differ([info.step for info in infos])
    if other is not None:
        raise DistributedError(
            f"{call}: the optimizer of rank {other} is at step {infos[other].step}, and that of "
            f"rank 0 at {infos[0].step}, so their models differ.",
            fix="update only through DataParallel, and load with distributed.load_checkpoint.",
        )


def _touched(gradient: SparseRows, dtype: np.dtype) -> Tensor:
    return scatter_add(ops.ones(gradient.ids.shape, dtype), gradient.ids, gradient.height)


def _summed(
    backend: Backend,
    gradients: Sequence[Any],
    parameters: Sequence[Tensor],
    infos: Sequence[_RankInfo],
    weight: float,
) -> list[Any]:
    """The sums over the ranks. Each is sparse if this rank's is, and None if every rank's is."""
    results: list[Any] = [None] * len(gradients)
    whole: dict[int, Tensor] = {}
    touched: dict[int, Tensor] = {}
    for at, (gradient, parameter) in enumerate(zip(gradients, parameters, strict=True)):
        rows: list[Any] = [info.rows.get(str(at)) for info in infos]
        if all(count == _ABSENT for count in rows):
            continue
        is_sparse = None not in rows and _ABSENT not in rows
        if is_sparse and sum(rows) <= gradient.height:
            ids = transfer(backend, "all_gather", gradient.ids, rows)
            scaled = gradient.rows if weight in (0, 1) else gradient.rows * weight
            results[at] = SparseRows(
                ids, transfer(backend, "all_gather", scaled, rows), gradient.height
            )
            continue
        # More rows than the table has, or ranks that disagree on the form.
        is_absent = gradient is None
        whole[at] = ops.zeros(parameter.shape, parameter.dtype) if is_absent else dense(gradient)
        if is_sparse:  # an optimizer may treat the rows that no rank used differently
            touched[at] = _touched(gradient, dtypes.FLOAT32)
    sums = iter(
        transfer(backend, "all_reduce", [*whole.values(), *touched.values()], weight, "sum")
    )
    for at in whole:
        results[at] = next(sums)
    for at in whole:
        if isinstance(gradients[at], SparseRows):
            ids = iota(height := gradients[at].height)
            ids = ops.where(next(sums) > 0, ids, -1) if at in touched else ids
            results[at] = SparseRows(ids, results[at], height)
    return results


def reduce_gradients(
    call: str,
    gradients: Sequence[Any],
    parameters: Sequence[Any],
    count: Any = None,
    loss: Any = 0.0,
    step: Any = 0,
    conditions: Mapping[Variable, Tensor] = {},
) -> tuple[list[Any], Tensor, dict[Variable, Tensor]]:
    """The ranks' gradients and losses, averaged with the weights `count`, or summed without.

    A gradient is a tensor, `SparseRows` or None. The ranks must be at the same `step`.
    In a trace, a gradient in `conditions` counts as None where its flag is false. The last result
    holds such flags for the sums, since only the run shows whether any rank has a gradient.
    """
    signature = [f"a parameter {describe_type(x.dtype, x.shape)}" for x in parameters]
    loss_dtype, is_traced = getattr(loss, "dtype", dtypes.FLOAT32), context.builder is not None
    is_mean = count is not None
    flagged = [at for at, x in enumerate(parameters) if x in conditions]
    missing = [at for at, g in enumerate(gradients) if g is None and parameters[at].requires_grad]
    uncertain = [*flagged, *missing] if is_traced else []

    def work(backend: Backend, count: Any, loss: Any, step: Any, *parts: Any) -> list[Any]:
        own = _regrouped(iter(parts[len(flagged) :]), gradients)
        for at, flag in zip(flagged, parts, strict=False):
            own[at] = own[at] if flag.item() else None
        count = checked_count(call, float(_number(count)))
        rows = {
            at: _ABSENT if g is None else g.ids.shape[0] if count else 0
            for at, g in enumerate(own)
            if not isinstance(g, Tensor)
        }
        payload = [count, _number(loss) if count else 0.0, _number(step), rows]
        infos = [_RankInfo(*each) for each in matched_rendezvous(call, signature, payload)]
        _require_same_step(call, infos)
        total = (sum(info.examples for info in infos) or 1.0) if is_mean else 1.0
        sums = _summed(backend, own, parameters, infos, count / total)
        flags = [Tensor.wrap(np.array(sums[at] is not None)) for at in uncertain]
        if is_traced:
            pairs = zip(sums, parameters, strict=True)
            sums = [ops.zeros(x.shape, x.dtype) if g is None else g for g, x in pairs]
        mean = sum(info.loss * (info.examples / total) for info in infos)
        sizes = [g.ids.shape[0] for g in sums if isinstance(g, SparseRows)]
        return [*sizes, Tensor.wrap(np.array(mean, loss_dtype)), *flags, *_flattened(sums)]

    if job().size == 1:
        return list(gradients), loss, dict(conditions)
    sizes: list[Value] = []
    outputs: list[Value] = [Tensor.spec(loss_dtype, ())]
    outputs += (Tensor.spec(np.dtype(bool), ()) for _ in uncertain)
    for gradient, x in zip(gradients, parameters, strict=True):
        if isinstance(gradient, SparseRows):
            sizes.append(size := Scalar())
            outputs.append(Tensor.spec(dtypes.INT64, (size,)))
            outputs.append(Tensor.spec(x.dtype, (size, *x.shape[1:])))
        else:
            outputs.append(Tensor.spec(x.dtype, x.shape))
    inputs = [count if is_mean else 1, loss, step, *(conditions[parameters[at]] for at in flagged)]
    inputs += _flattened(gradients)
    mean, *parts = on_host("reduce_gradients", work, inputs, [*sizes, *outputs])[len(sizes) :]
    flags = {parameters[at]: flag for at, flag in zip(uncertain, parts, strict=False)}
    return _regrouped(iter(parts[len(uncertain) :]), gradients), mean, flags
