"""Batch normalisation."""

from __future__ import annotations

from typing import Any

from lodflow_core.autodiff import fused_compound
from lodflow_core.base import real_number
from lodflow_core.errors import ArgumentTypeError, ShapeError, api
from lodflow_core.host import require
from lodflow_core.primitives import (
    as_axis,
    in_float32,
    mean,
    require_float,
    require_same_dtype,
    reshaped,
    sqrt,
    stop_gradient,
    subject,
    wide_decomposition,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import keep, view


@fused_compound("batch_norm")
def _batch_norm(
    x: Tensor, scale: Tensor | None, shift: Tensor | None, *, axis: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, and each channel's mean and variance. Those two carry no gradient."""
    channels = (x.shape[axis],)
    return x.clone(keep), Tensor.spec(x.dtype, channels), Tensor.spec(x.dtype, channels)


def _along(x: Tensor, axis: int, per_channel: Tensor) -> Tensor:
    return reshaped(per_channel, (x.shape[axis], *(1,) * (x.ndim - 1 - axis)))


def _gain(variance: Tensor, scale: Tensor | None, epsilon: float) -> Tensor:
    return (1 if scale is None else view(scale, variance.shape, None)) / sqrt(variance + epsilon)


@wide_decomposition(_batch_norm)
def _by_own_statistics(
    x: Tensor, scale: Tensor | None, shift: Tensor | None, *, axis: int, epsilon: float
) -> tuple[Tensor, ...]:
    others = [each for each in range(x.ndim) if each != axis]
    centre = mean(x, others)
    centred = x - _along(x, axis, centre)
    variance = mean(centred * centred, others)
    result = centred * _along(x, axis, _gain(variance, scale, epsilon))
    return result if shift is None else result + _along(x, axis, shift), centre, variance


@in_float32
def _by_statistics(
    x: Tensor,
    centre: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    *,
    axis: int,
    epsilon: float,
) -> Tensor:
    gain = _gain(variance, scale, epsilon)
    shift = -(centre * gain) if shift is None else shift - centre * gain
    return x * _along(x, axis, gain) + _along(x, axis, shift)


@api
def batch_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    statistics: Any = None,
    axis: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Bring each channel of `x` to mean 0 and variance 1, then scale and shift it.

    `x` is [rows, C] or [N, C, ...], or has its channels at another `axis`; `weight` and `bias` are
    [C]. `statistics` is a (mean, variance) to use in place of the batch's own. Returns the result
    and the pair that was used, as constants. `nn.BatchNorm` keeps running statistics.
    """
    what = "batch_norm"
    x, epsilon = require_float(what, x), real_number(what, "epsilon", epsilon, 0)
    if x.ndim < 2 or (axis := as_axis(what, axis, x.ndim)) == 0:
        raise ShapeError(
            f"{what}: {subject(x)} has the shape {x.shape}, with no channels at axis {axis}.",
            fix="put the batch at axis 0 and the channels after it; x[:, None] adds one channel.",
        )
    if statistics is not None and not (
        isinstance(statistics, tuple | list) and len(statistics) == 2
    ):
        raise ArgumentTypeError(f"{what}: statistics is not a pair.", fix="pass (mean, variance).")

    def per_channel(role: str, value: Any) -> Tensor:
        value = require_float(what, value, role)
        require_same_dtype(what, x, value)
        require(
            value.ndim == 1 and value.shape[0] == x.shape[axis],
            lambda: ShapeError(
                f"{what}: {subject(x)} has the shape {x.shape}, but {role} {value.shape}.",
                fix=f"make the layer's channels equal to the size of axis {axis}.",
            ),
        )
        return view(value, (x.shape[axis],), None)

    weight = None if weight is None else per_channel("the weight", weight)
    bias = None if bias is None else per_channel("the bias", bias)
    if statistics is None:
        result, centre, variance = _batch_norm(x, weight, bias, axis=axis, epsilon=epsilon)
    else:
        centre, variance = map(per_channel, ("the mean", "the variance"), statistics)
        result = _by_statistics(x, centre, variance, weight, bias, axis=axis, epsilon=epsilon)
    return result, (stop_gradient(centre), stop_gradient(variance))
