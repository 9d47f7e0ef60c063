"""The op types of Adam and its relatives."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.ir import same_shape
from lodflow_core.primitives import SparseRows, dense, take
from lodflow_core.tensor import Tensor
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._dense import number_from
from lodflow_fluid.operators._updates import (
    EagerState,
    checked_gradient,
    distinct_rows,
    norm,
    rate_for,
    updated,
    with_rows_added,
)
from lodflow_ops import functional as ops
from lodflow_ops import updates

# At this step core's bias corrections are 1. Fluid's then go into the rate, which leaves epsilon
# beside the uncorrected second moment, where Fluid has it.
_LATE_STEP = 2**62


def _single(number: float) -> float:
    """Round a beta to float32, as Fluid does, so that 1 - beta cancels against its accumulator."""
    return float(np.float32(number))


def _blend(average: Tensor, value: Tensor, beta: Any) -> Tensor:
    return beta * average + (1 - beta) * value


def _corrected(
    parameter: Tensor, rate: Tensor, powers: tuple[Tensor, Tensor], betas: tuple[Any, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """The bias-corrected rate, and the next powers of the betas."""
    is_plain = isinstance(parameter, EagerState) and all(isinstance(x, float) for x in betas)
    if is_plain and rate.shape == (1,):
        # These stay on the host, where NumPy is far cheaper than eager ops.
        size, first, second = rate.numpy(), powers[0].numpy(), powers[1].numpy()
        size = (size * np.sqrt(1 - second) / (1 - first)).astype(parameter.dtype).reshape(())
        return Tensor.wrap(size), Tensor.wrap(first * betas[0]), Tensor.wrap(second * betas[1])
    rate = rate_for("adam", parameter, rate)
    are_usual = all(x.dtype == rate.dtype and same_shape(x.shape, (1,)) for x in powers)
    if are_usual and all(isinstance(beta, float) for beta in betas):
        return updates.adam_rate(rate, *powers, beta1=betas[0], beta2=betas[1])
    step = rate * rate_for("adam", parameter, ops.sqrt(1 - powers[1]) / (1 - powers[0]))
    return step, powers[0] * betas[0], powers[1] * betas[1]


def _lazy_adam(
    state: tuple[Tensor, ...], gradient: SparseRows, rate: Tensor, betas: Any, epsilon: float
) -> tuple[Tensor, ...]:
    (parameter, mean, square), (ids, rows) = state, distinct_rows(gradient)
    old_mean, old_square = take(mean, ids), take(square, ids)
    new_mean = _blend(old_mean, rows, betas[0])
    new_square = _blend(old_square, rows * rows, betas[1])
    return (
        updated(
            updates.sgd_rows, parameter, ids, new_mean / (ops.sqrt(new_square) + epsilon), rate
        ),
        with_rows_added(mean, ids, new_mean - old_mean),
        with_rows_added(square, ids, new_square - old_square),
    )


@operator("adam", "ParamOut Moment1Out Moment2Out Beta1PowOut Beta2PowOut", infer=False)
def _adam(
    Param: Tensor,
    Grad: Tensor | SparseRows,
    LearningRate: Tensor,
    Moment1: Tensor,
    Moment2: Tensor,
    Beta1Pow: Tensor,
    Beta2Pow: Tensor,
    Beta1Tensor: Tensor | None = None,
    Beta2Tensor: Tensor | None = None,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    lazy_mode: bool = False,
) -> tuple[Tensor, ...]:
    gradient, state = (
        checked_gradient("adam", Param, Grad, Moment1, Moment2),
        (Param, Moment1, Moment2),
    )
    betas = (
        number_from("adam", "beta1", Beta1Tensor, _single(beta1), Param),
        number_from("adam", "beta2", Beta2Tensor, _single(beta2), Param),
    )
    rate, *powers = _corrected(Param, LearningRate, (Beta1Pow, Beta2Pow), betas)
    is_sparse = isinstance(gradient, SparseRows)
    if is_sparse and lazy_mode:
        return *_lazy_adam(state, gradient, rate, betas, epsilon), *powers
    if Beta1Tensor is not None or Beta2Tensor is not None:
        gradient = dense(gradient)
        mean = _blend(Moment1, gradient, betas[0])
        square = _blend(Moment2, gradient * gradient, betas[1])
        move = mean / (ops.sqrt(square) + epsilon)
        return updated(updates.sgd, Param, move, rate), mean, square, *powers
    new_state = updated(
        updates.adam_rows if is_sparse else updates.adam,
        *state,
        *((gradient.ids, gradient.rows) if is_sparse else (gradient,)),
        rate,
        Tensor.wrap(np.array(_LATE_STEP, dtypes.INT64)),
        beta1=betas[0],
        beta2=betas[1],
        epsilon=epsilon,
        weight_decay=0.0,
    )
    return *new_state, *powers


@operator("adamax", "ParamOut MomentOut InfNormOut", infer=False)
def _adamax(
    Param: Tensor,
    Grad: Tensor,
    LearningRate: Tensor,
    Moment: Tensor,
    InfNorm: Tensor,
    Beta1Pow: Tensor,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
) -> tuple[Tensor, ...]:
    gradient = checked_gradient("adamax", Param, Grad, Moment, InfNorm)
    mean = _blend(Moment, gradient, _single(beta1))
    largest = ops.maximum(beta2 * InfNorm + epsilon, ops.abs(gradient))
    rate = rate_for("adamax", Param, LearningRate) / rate_for("adamax", Param, 1 - Beta1Pow)
    return updated(updates.sgd, Param, mean / largest, rate), mean, largest


@operator("lamb", "ParamOut Moment1Out Moment2Out", infer=False)
def _lamb(
    Param: Tensor,
    Grad: Tensor,
    LearningRate: Tensor,
    Moment1: Tensor,
    Moment2: Tensor,
    Beta1Pow: Tensor,
    Beta2Pow: Tensor,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-6,
    weight_decay: float = 0.01,
) -> tuple[Tensor, ...]:
    """Fluid's Lamb has no bias correction, though it carries the powers of the betas."""
    gradient = checked_gradient("lamb", Param, Grad, Moment1, Moment2)
    mean = _blend(Moment1, gradient, _single(beta1))
    square = _blend(Moment2, gradient * gradient, _single(beta2))
    move = mean / (ops.sqrt(square) + epsilon) + weight_decay * Param
    size, length = norm(Param), norm(move)
    trust = ops.where((size > 0) & (length > 0), size / length, 1.0)
    rate = rate_for("lamb", Param, LearningRate) * trust
    return updated(updates.sgd, Param, move, rate), mean, square
