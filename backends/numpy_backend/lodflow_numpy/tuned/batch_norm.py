"""Batch normalisation of channels that are not the last axis, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lodflow_core.compiler import Tensor
from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, is_given, lanes
from lodflow_numpy.tuned.jit.rows import RUN, run_from, sum_above, sum_of_squares
from lodflow_numpy.tuned.jit.vectors import lane_sum, load, splat, store
from lodflow_numpy.tuned.table import KERNELS, is_float


# fmt: off
@Loop
def _forward(
    begin: int, end: int, batch: int, channels: int, area: int, epsilon: float, x: Floats,
    scale: Floats, shift: Floats, means: Floats, variances: Floats, out: Floats,
) -> None:
    for channel in range(begin, end):
        planes, total, squares = range(channel, batch * channels, channels), 0.0, 0.0
        origin = x[channel * area] if batch * area else 0.0  # shift first, to avoid cancellation
        origin = origin if abs(origin) < math.inf else 0.0
        for plane in planes:
            total += sum_above(x + plane * area, area, origin)
        means[channel] = origin + total / max(batch * area, 1)
        mean = means[channel]
        for plane in planes:
            squares += sum_of_squares(x + plane * area, area, mean, 0.0)
        variances[channel] = squares / max(batch * area, 1)
        inv_std = 1.0 / math.sqrt(variances[channel] + epsilon)
        gain = scale[channel] * inv_std if is_given(scale) else inv_std
        offset = shift[channel] if is_given(shift) else 0.0
        for plane in planes:
            for at in range(0, area, lanes(x)):
                left, place = area - at, plane * area + at
                store(out + place, left, (load(x + place, left) - mean) * gain + offset)


@Loop
def _backward(
    begin: int, end: int, batch: int, channels: int, area: int, epsilon: float, x: Floats,
    scale: Floats, means: Floats, variances: Floats, g: Floats, d_x: Floats, d_scale: Floats,
    d_shift: Floats,
) -> None:
    for channel in range(begin, end):
        planes, total, along = range(channel, batch * channels, channels), 0.0, 0.0
        mean, inv_std = means[channel], 1.0 / math.sqrt(variances[channel] + epsilon)
        for plane in planes:
            for first in range(0, area, RUN * lanes(x)):
                sums, products = splat(x, 0.0), splat(x, 0.0)
                for at in run_from(x, first, area):
                    left, place = area - at, plane * area + at
                    sums += load(g + place, left)
                    products += load(g + place, left) * (load(x + place, left) - mean)
                total += lane_sum(sums)
                along += lane_sum(products) * inv_std
        d_scale[channel], d_shift[channel] = along, total
        gain = scale[channel] * inv_std if is_given(scale) else inv_std
        level, tilt = total / (batch * area), along * inv_std / (batch * area)
        for plane in planes:
            for at in range(0, area, lanes(x)):
                left, place = area - at, plane * area + at
                grad = load(g + place, left) - level - (load(x + place, left) - mean) * tilt
                store(d_x + place, left, grad * gain)
# fmt: on


def _loop_arguments(x: Array, scale: Array | None, axis: int, epsilon: float) -> tuple[Any, ...]:
    """The arguments of `run_range` that follow the loop."""
    channels = x.shape[axis]
    return (
        *(channels, 2 * x.size * threads.STREAMED),
        *(math.prod(x.shape[:axis]), channels, math.prod(x.shape[axis + 1 :]), epsilon),
        *(arrays.dense(x, x.dtype), arrays.optional(scale, x.dtype, (channels,))),
    )


def _gradient(
    saved: None,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    axis: int,
    epsilon: float,
) -> tuple[Array, ...]:
    (x, scale, _), dtype, channels = inputs, inputs[0].dtype, (inputs[0].shape[axis],)
    results = tuple(arrays.empty(shape, dtype) for shape in (x.shape, channels, channels))
    threads.run_range(
        *(_backward[dtype], *_loop_arguments(x, scale, axis, epsilon)),
        *(arrays.dense(each, dtype, channels) for each in outputs[1:]),
        *(arrays.dense(cotangents[0], dtype, x.shape), *results),
    )
    return results


def _has_planes(x: Tensor, *rest: Any, axis: int, epsilon: float) -> bool:
    return axis < x.ndim - 1 and is_float(x)


@KERNELS.add("batch_norm", accepts=_has_planes, gradient=_gradient)
def batch_norm(
    x: Array, scale: Array | None, shift: Array | None, *, axis: int, epsilon: float, save: bool
) -> tuple[Array, Array, Array, None]:
    dtype, channels = x.dtype, (x.shape[axis],)
    out, mean, variance = (arrays.empty(shape, dtype) for shape in (x.shape, channels, channels))
    threads.run_range(
        *(_forward[dtype], *_loop_arguments(x, scale, axis, epsilon)),
        *(arrays.optional(shift, dtype, channels), mean, variance, out),
    )
    return out, mean, variance, None
