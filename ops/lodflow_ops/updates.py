"""Optimizer updates. Each returns the new values of its leading inputs, which are state.

`rate` is a scalar of the parameter's type, and `step` an int64 scalar that counts from 1. A
gradient given as `ids` [n] and `rows` [n, ...] is sparse, and means the same as its dense form.
Beside a parameter of narrow floats, any other input may be float32.
"""

from __future__ import annotations

from typing import Any

from lodflow_core import dtypes
from lodflow_core.ir import OpDef, compound
from lodflow_core.primitives import (
    cast,
    power,
    reshaped,
    scatter_add,
    sqrt,
    wide_decomposition,
    widened,
)
from lodflow_core.tensor import Tensor


def _update(name: str, count: int) -> OpDef:
    def rule(*inputs: Tensor, **attrs: Any) -> Any:
        new = tuple(Tensor.spec(x.dtype, x.shape) for x in inputs[:count])
        return new if count > 1 else new[0]

    return compound(name, updates=count)(rule)


sgd, sgd_rows = _update("sgd", 1), _update("sgd_rows", 1)
momentum = _update("momentum", 2)
adam, adam_rows = _update("adam", 3), _update("adam_rows", 3)


@wide_decomposition(sgd)
def _sgd(parameter: Tensor, gradient: Tensor, rate: Tensor) -> Tensor:
    return parameter - rate * gradient


@wide_decomposition(sgd_rows)
def _sgd_rows(parameter: Tensor, ids: Tensor, rows: Tensor, rate: Tensor) -> Tensor:
    return parameter - scatter_add(rate * rows, ids, parameter.shape[0])


@wide_decomposition(momentum)
def _momentum(
    parameter: Tensor,
    velocity: Tensor,
    gradient: Tensor,
    rate: Tensor,
    *,
    decay: float,
    nesterov: bool,
) -> tuple[Tensor, Tensor]:
    velocity = decay * velocity + gradient
    return parameter - rate * (gradient + decay * velocity if nesterov else velocity), velocity


@wide_decomposition(adam)
def _adam(
    parameter: Tensor,
    mean: Tensor,
    square: Tensor,
    gradient: Tensor,
    rate: Tensor,
    step: Tensor,
    *,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`weight_decay` is decoupled, as in AdamW."""
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * (gradient * gradient)
    # In float64, since 1 - 0.999 loses half the digits of a float32.
    first, second = (
        cast(1 - power(beta, cast(step, dtypes.FLOAT64)), parameter.dtype)
        for beta in (beta1, beta2)
    )
    if weight_decay:
        parameter = parameter * (1 - rate * weight_decay)
    return parameter - (rate / first) * mean / (sqrt(square) / sqrt(second) + epsilon), mean, square


@adam_rows.decomposition
def _adam_rows(
    parameter: Tensor,
    mean: Tensor,
    square: Tensor,
    ids: Tensor,
    rows: Tensor,
    rate: Tensor,
    step: Tensor,
    **settings: float,
) -> tuple[Tensor, Tensor, Tensor]:
    gradient = scatter_add(widened(rows), ids, parameter.shape[0])
    return adam(parameter, mean, square, gradient, rate, step, **settings)


@compound("adam_rate")
def adam_rate(
    rate: Tensor, first: Tensor, second: Tensor, *, beta1: float, beta2: float
) -> tuple[Tensor, ...]:
    """Adam's bias correction from running powers of the betas, for state that has no step count.

    All three are one number of one type. Returns the corrected rate and the next powers.
    """
    return tuple(Tensor.spec(x.dtype, x.shape) for x in (rate, first, second))


@wide_decomposition(adam_rate)
def _adam_rate(
    rate: Tensor, first: Tensor, second: Tensor, *, beta1: float, beta2: float
) -> tuple[Tensor, ...]:
    correction = reshaped(sqrt(1 - second) / (1 - first), rate.shape)
    return rate * correction, first * beta1, second * beta2
