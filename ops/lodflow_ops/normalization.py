"""Batch and layer normalisation."""

from __future__ import annotations

from typing import Any

from lodflow_core.autodiff import fused_compound
from lodflow_core.base import real_number
from lodflow_core.errors import ArgumentTypeError, ShapeError, api
from lodflow_core.host import product, require
from lodflow_core.primitives import (
    as_axis,
    in_float32,
    mean,
    require_float,
    require_rivals,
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
    op_name = "batch_norm"
    x, epsilon = require_float(op_name, x), real_number(op_name, "epsilon", epsilon, 0)
    if x.ndim < 2 or (axis := as_axis(op_name, axis, x.ndim)) == 0:
        raise ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, with no channels at axis {axis}.",
            fix="put the batch at axis 0 and the channels after it; x[:, None] adds one channel.",
        )
    if statistics is not None and not (
        isinstance(statistics, tuple | list) and len(statistics) == 2
    ):
        raise ArgumentTypeError(
            f"{op_name}: statistics is not a pair.", fix="pass (mean, variance)."
        )

    def per_channel(role: str, value: Any) -> Tensor:
        value = require_float(op_name, value, role)
        require_same_dtype(op_name, x, value)
        require(
            value.ndim == 1 and value.shape[0] == x.shape[axis],
            lambda: ShapeError(
                f"{op_name}: {subject(x)} has the shape {x.shape}, but {role} {value.shape}.",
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


_SEQUENCE_NORM = (
    "c / ops.sqrt(m(c * c) + 1e-5), with c = x - m(x) and "
    "m = lambda x: ops.sequence_expand(ops.sequence_pool(x, 'mean'), x),"
)


# x [rows, width], scale [width] or None, shift [width] or None
@fused_compound("layer_norm")
def _layer_norm(x: Tensor, *rest: Tensor | None, **attrs: Any) -> Tensor:
    return x.clone(keep)


@wide_decomposition(_layer_norm)
def _normalise(x: Tensor, scale: Tensor | None, shift: Tensor | None, *, epsilon: float) -> Tensor:
    x = x - stop_gradient(x)[:, :1]  # shift first, to avoid cancellation when the mean is large
    centred = x - mean(x, 1, keepdims=True)
    result = centred / sqrt(mean(centred * centred, 1, keepdims=True) + epsilon)
    result = result if scale is None else result * view(scale, x.shape[1:], None)
    return result if shift is None else result + view(shift, x.shape[1:], None)


@api
def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, epsilon: float = 1e-5) -> Tensor:
    """Bring each vector of `x` [..., width] to mean 0 and variance 1, then scale and shift it.

    `weight` and `bias` are [width].
    """
    x = require_float("layer_norm", x)
    epsilon = real_number("layer_norm", "epsilon", epsilon, 0)
    given = [None if each is None else require_float("layer_norm", each) for each in (weight, bias)]
    require_same_dtype("layer_norm", x, *given)
    if x.ndim == 1 and x.lod is not None:
        raise ShapeError(
            f"layer_norm: {subject(x)} has the shape {x.shape}, but [rows, width] is needed.",
            fix=f"use {_SEQUENCE_NORM} within each sequence.",
        )
    require_rivals("layer_norm", x, _SEQUENCE_NORM)
    fits = x.ndim > 0
    for each in given:
        if each is not None and fits is not False:
            fits = fits & (each.ndim == 1 and each.shape[0] == x.shape[-1])
    require(
        fits,
        lambda: ShapeError(
            f"layer_norm: {subject(x)} has the shape {x.shape}, but [..., width] is needed.",
            *(
                f"The {role} has the shape {each.shape}."
                for role, each in zip(("weight", "bias"), given, strict=True)
                if each is not None
            ),
            fix="make the layer's width equal to the last size of its input.",
        ),
    )
    rows = x if x.ndim == 2 else reshaped(x, (product(x.shape[:-1]), x.shape[-1]))
    return reshaped(_layer_norm(rows, *given, epsilon=epsilon), x.shape, x.lod)
