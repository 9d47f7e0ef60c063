"""Batch, layer and RMS normalisation, and scaling to unit length."""

from __future__ import annotations

from typing import Any

from lodflow_core.autodiff import fused_compound
from lodflow_core.base import real_number
from lodflow_core.dispatch import replayed
from lodflow_core.errors import ArgumentTypeError, ShapeError, api
from lodflow_core.host import product, require
from lodflow_core.ir import OpDef
from lodflow_core.primitives import (
    as_axis,
    in_float32,
    maximum,
    mean,
    require_float,
    require_rivals,
    require_same_dtype,
    require_within_sequences,
    reshaped,
    sqrt,
    stop_gradient,
    subject,
    sum,
    where,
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


def _per_vector(definition: OpDef, within: str, x: Any, *affine: Any, epsilon: float) -> Tensor:
    """Check the arguments of a norm over the last axis, and apply it to rows."""
    op_name = definition.name
    x = require_float(op_name, x)
    epsilon = real_number(op_name, "epsilon", epsilon, 0)
    given = [None if each is None else require_float(op_name, each) for each in affine]
    require_same_dtype(op_name, x, *given)
    if x.ndim == 1 and x.lod is not None:
        raise ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, but [rows, width] is needed.",
            fix=f"use {within} within each sequence.",
        )
    require_rivals(op_name, x, within)
    fits = x.ndim > 0
    for each in given:
        if each is not None and fits is not False:
            fits = fits & (each.ndim == 1 and each.shape[0] == x.shape[-1])
    require(
        fits,
        lambda: ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, but [..., width] is needed.",
            *(
                f"The {role} has the shape {each.shape}."
                for role, each in zip(("weight", "bias"), given, strict=False)
                if each is not None
            ),
            fix="make the layer's width equal to the last size of its input.",
        ),
    )
    rows = x if x.ndim == 2 else reshaped(x, (product(x.shape[:-1]), x.shape[-1]))
    return reshaped(definition(rows, *given, epsilon=epsilon), x.shape, x.lod)


@replayed
def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, epsilon: float = 1e-5) -> Tensor:
    """Bring each vector of `x` [..., width] to mean 0 and variance 1, then scale and shift it.

    `weight` and `bias` are [width].
    """
    return _per_vector(_layer_norm, _SEQUENCE_NORM, x, weight, bias, epsilon=epsilon)


_SEQUENCE_SCALE = "x / ops.sqrt(ops.sequence_expand(ops.sequence_pool(x * x, '{}'), x))"
_SEQUENCE_RMS, _SEQUENCE_UNIT = map(_SEQUENCE_SCALE.format, ("mean", "sum"))


@fused_compound("rms_norm")
def _rms_norm(x: Tensor, scale: Tensor | None, *, epsilon: float) -> Tensor:
    """x [rows, width], scale [width] or None."""
    return x.clone(keep)


@wide_decomposition(_rms_norm)
def _by_root_mean_square(x: Tensor, scale: Tensor | None, *, epsilon: float) -> Tensor:
    result = x / sqrt(mean(x * x, 1, keepdims=True) + epsilon)
    return result if scale is None else result * view(scale, x.shape[1:], None)


@replayed
def rms_norm(x: Any, weight: Any = None, *, epsilon: float = 1e-6) -> Tensor:
    """Divide each vector of `x` [..., width] by its root mean square, then scale it.

    `weight` is [width]. `epsilon` is added to the mean square.
    """
    return _per_vector(_rms_norm, _SEQUENCE_RMS, x, weight, epsilon=epsilon)


@in_float32
def _unit_length(x: Tensor, axis: int, epsilon: float) -> Tensor:
    squares = sum(x * x, axis, keepdims=True)
    is_zero = squares == 0  # where the slope of sqrt is infinite
    return x / maximum(where(is_zero, 0, sqrt(where(is_zero, 1, squares))), epsilon)


@replayed
def normalize(x: Any, axis: int = -1, *, epsilon: float = 1e-12) -> Tensor:
    """`x` divided by its Euclidean length along `axis`, or by `epsilon` if that is larger."""
    op_name = "normalize"
    x, epsilon = require_float(op_name, x), real_number(op_name, "epsilon", epsilon, 0)
    axis = as_axis(op_name, axis, x.ndim)
    require_within_sequences(op_name, x, axis, _SEQUENCE_UNIT)
    if axis:
        require_rivals(op_name, x, _SEQUENCE_UNIT)
    return _unit_length(x, axis, epsilon)
