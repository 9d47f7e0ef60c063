"""The op types of the optimizers other than Adam's family, and of parameter averaging."""

from __future__ import annotations

from lodflow_core import dtypes
from lodflow_core.primitives import SparseRows, take
from lodflow_core.tensor import Tensor
from lodflow_fluid.op_table import Long, operator
from lodflow_fluid.operators._updates import (
    checked_gradient,
    distinct_rows,
    norm,
    rate_for,
    updated,
    with_rows_added,
)
from lodflow_ops import functional as ops
from lodflow_ops import updates

_UPDATES_PER_PARTIAL_SUM = 16384  # a longer sum would lose the last terms' digits


@operator("sgd", "ParamOut", infer=False)
def _sgd(Param: Tensor, Grad: Tensor | SparseRows, LearningRate: Tensor) -> Tensor:
    gradient, rate = checked_gradient("sgd", Param, Grad), rate_for("sgd", Param, LearningRate)
    if isinstance(gradient, SparseRows):
        return updated(updates.sgd_rows, Param, gradient.ids, gradient.rows, rate)
    return updated(updates.sgd, Param, gradient, rate)


@operator("momentum", "ParamOut VelocityOut", infer=False)
def _momentum(
    Param: Tensor,
    Grad: Tensor,
    Velocity: Tensor,
    LearningRate: Tensor,
    *,
    mu: float,
    use_nesterov: bool = False,
) -> tuple[Tensor, ...]:
    inputs = (
        checked_gradient("momentum", Param, Grad, Velocity),
        rate_for("momentum", Param, LearningRate),
    )
    return updated(updates.momentum, Param, Velocity, *inputs, decay=mu, nesterov=use_nesterov)


def _momentum_update(
    parameter: Tensor, velocity: Tensor, push: Tensor, decay: float
) -> tuple[Tensor, ...]:
    """A momentum update whose velocity already includes the learning rate."""
    rate = ops.ones((), parameter.dtype)
    return updated(updates.momentum, parameter, velocity, push, rate, decay=decay, nesterov=False)


@operator("lars_momentum", "ParamOut VelocityOut", infer=False)
def _lars_momentum(
    Param: Tensor,
    Grad: Tensor,
    Velocity: Tensor,
    LearningRate: Tensor,
    *,
    mu: float,
    lars_coeff: float = 0.001,
    lars_weight_decay: float = 0.0005,
) -> tuple[Tensor, ...]:
    gradient = checked_gradient("lars_momentum", Param, Grad, Velocity)
    size, slope = norm(Param), norm(gradient)
    trust = lars_coeff * size / (slope + lars_weight_decay * size)
    rate = rate_for("lars_momentum", Param, LearningRate)
    rate = ops.where((size > 0) & (slope > 0), rate * trust, rate)
    return _momentum_update(Param, Velocity, rate * (gradient + lars_weight_decay * Param), mu)


@operator("adagrad", "ParamOut MomentOut", infer=False)
def _adagrad(
    Param: Tensor,
    Grad: Tensor | SparseRows,
    Moment: Tensor,
    LearningRate: Tensor,
    *,
    epsilon: float = 1e-6,
) -> tuple[Tensor, ...]:
    gradient, rate = (
        checked_gradient("adagrad", Param, Grad, Moment),
        rate_for("adagrad", Param, LearningRate),
    )
    if not isinstance(gradient, SparseRows):
        total = Moment + gradient * gradient
        return updated(updates.sgd, Param, gradient / (ops.sqrt(total) + epsilon), rate), total
    ids, rows = distinct_rows(gradient)
    squares = rows * rows
    move = rows / (ops.sqrt(take(Moment, ids) + squares) + epsilon)
    return updated(updates.sgd_rows, Param, ids, move, rate), with_rows_added(Moment, ids, squares)


@operator("decayed_adagrad", "ParamOut MomentOut", infer=False)
def _decayed_adagrad(
    Param: Tensor,
    Grad: Tensor,
    Moment: Tensor,
    LearningRate: Tensor,
    *,
    decay: float = 0.95,
    epsilon: float = 1e-6,
) -> tuple[Tensor, ...]:
    gradient = checked_gradient("decayed_adagrad", Param, Grad, Moment)
    square = decay * Moment + (1 - decay) * (gradient * gradient)
    rate = rate_for("decayed_adagrad", Param, LearningRate)
    return updated(updates.sgd, Param, gradient / (ops.sqrt(square) + epsilon), rate), square


@operator("adadelta", "ParamOut AvgSquaredGradOut AvgSquaredUpdateOut", infer=False)
def _adadelta(
    Param: Tensor,
    Grad: Tensor,
    AvgSquaredGrad: Tensor,
    AvgSquaredUpdate: Tensor,
    *,
    rho: float = 0.95,
    epsilon: float = 1e-6,
) -> tuple[Tensor, ...]:
    gradient = checked_gradient("adadelta", Param, Grad, AvgSquaredGrad, AvgSquaredUpdate)
    square = rho * AvgSquaredGrad + (1 - rho) * (gradient * gradient)
    move = ops.sqrt((AvgSquaredUpdate + epsilon) / (square + epsilon)) * gradient
    moved = rho * AvgSquaredUpdate + (1 - rho) * (move * move)
    return updated(updates.sgd, Param, move, ops.ones((), Param.dtype)), square, moved


@operator("rmsprop", "ParamOut MomentOut MeanSquareOut MeanGradOut", infer=False)
def _rmsprop(
    Param: Tensor,
    Grad: Tensor,
    Moment: Tensor,
    MeanSquare: Tensor,
    MeanGrad: Tensor,
    LearningRate: Tensor,
    *,
    decay: float = 0.9,
    epsilon: float = 1e-10,
    momentum: float = 0.0,
    centered: bool = False,
) -> tuple[Tensor, ...]:
    gradient = checked_gradient("rmsprop", Param, Grad, Moment, MeanSquare, MeanGrad)
    square = decay * MeanSquare + (1 - decay) * (gradient * gradient)
    mean = decay * MeanGrad + (1 - decay) * gradient if centered else MeanGrad
    spread = ops.sqrt((square - mean * mean if centered else square) + epsilon)
    push = rate_for("rmsprop", Param, LearningRate) * gradient / spread
    return *_momentum_update(Param, Moment, push, momentum), square, mean


@operator("ftrl", "ParamOut SquaredAccumOut LinearAccumOut", infer=False)
def _ftrl(
    Param: Tensor,
    Grad: Tensor,
    SquaredAccumulator: Tensor,
    LinearAccumulator: Tensor,
    LearningRate: Tensor,
    *,
    l1: float = 0.0,
    l2: float = 0.0,
    lr_power: float = -0.5,
) -> tuple[Tensor, ...]:
    gradient = checked_gradient("ftrl", Param, Grad, SquaredAccumulator, LinearAccumulator)
    total, rate = SquaredAccumulator + gradient * gradient, rate_for("ftrl", Param, LearningRate)
    old, new = (
        (ops.sqrt(each) if lr_power == -0.5 else each**-lr_power) / rate
        for each in (SquaredAccumulator, total)
    )
    linear = LinearAccumulator + gradient - (new - old) * Param
    shrunk = (l1 * ops.sign(linear) - linear) / (new + 2 * l2)
    return ops.where(ops.abs(linear) > l1, shrunk, 0.0), total, linear


@operator("dpsgd", "ParamOut", infer=False)
def _dpsgd(
    Param: Tensor,
    Grad: Tensor,
    LearningRate: Tensor,
    *,
    clip: float = 10.0,
    batch_size: float = 16.0,
    sigma: float = 1.0,
) -> Tensor:
    gradient = checked_gradient("dpsgd", Param, Grad)
    noise = ops.random_normal(Param.shape, 0.0, sigma / batch_size, Param.dtype)
    move = gradient / ops.maximum(norm(gradient) / clip, 1.0) + noise
    return updated(updates.sgd, Param, move, rate_for("dpsgd", Param, LearningRate))


@operator(
    "average_accumulates",
    "out_sum_1 out_sum_2 out_sum_3 out_num_accumulates out_old_num_accumulates out_num_updates",
    infer=False,
)
def _average_accumulates(
    param: Tensor,
    in_sum_1: Tensor,
    in_sum_2: Tensor,
    in_sum_3: Tensor,
    in_num_accumulates: Tensor,
    in_old_num_accumulates: Tensor,
    in_num_updates: Tensor,
    *,
    max_average_window: Long,
    average_window: float = 0.0,
    min_average_window: Long = 10000,
) -> tuple[Tensor, ...]:
    """The present window's sum is sum_1 + sum_2, and the previous window's is sum_3."""
    recent = in_sum_1 + checked_gradient(
        "average_accumulates", param, param, in_sum_1, in_sum_2, in_sum_3
    )
    steps, count = in_num_updates + 1, in_num_accumulates + 1
    wanted = ops.cast(ops.cast(steps, dtypes.FLOAT32) * average_window, steps.dtype)
    is_full = count >= ops.maximum(ops.minimum(wanted, max_average_window), min_average_window)
    is_carried = steps % _UPDATES_PER_PARTIAL_SUM == 0
    total = recent + in_sum_2
    return (
        ops.where(is_full | is_carried, 0.0, recent),
        ops.where(is_full, 0.0, ops.where(is_carried, total, in_sum_2)),
        ops.where(is_full, total, in_sum_3),
        ops.where(is_full, 0, count),
        ops.where(is_full, count, in_old_num_accumulates),
        steps,
    )
