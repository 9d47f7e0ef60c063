"""Convolutions by XLA's native op, on padded images."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lodflow_core.backend import Kernels, is_narrow
from lodflow_core.compiler import Tensor
from lodflow_jax.calls import Call
from lodflow_jax.padding import Array, resize

KERNELS = Kernels()
Pair = tuple[int, int]


def _convolution(
    call: Call, windows: Sequence[int], *, stride: Pair, dilation: Pair, before: Pair, groups: int
) -> Callable[[Array, Array], Array]:
    def convolve(x: Array, weight: Array) -> Array:
        if 0 in (*x.shape, *weight.shape, *windows):
            return jnp.zeros((len(x), len(weight), *windows), x.dtype)
        padding = []
        for axis, count in enumerate(windows):
            reach = (count - 1) * stride[axis] + (weight.shape[2 + axis] - 1) * dilation[axis] + 1
            padding.append((before[axis], max(reach - before[axis] - x.shape[2 + axis], 0)))
        y = lax.conv_general_dilated(
            *(x, weight, stride, padding, None, dilation),
            feature_group_count=groups,
            precision=call.frame.precision,
        )
        return resize(y, (*y.shape[:2], *windows))

    return convolve


def _operand(call: Call, data: Array, position: int, padded_sizes: Sequence[int]) -> Array:
    """An input with its padding zeroed, resized to `padded_sizes`."""
    return resize(call.masked(data, call.op.inputs[position].shape, range(4)), padded_sizes)


def _has_fixed_weight(x: Tensor, weight: Tensor, *rest: Any, groups: int, **steps: Pair) -> bool:
    """Whether the weight has no padding on the axes where it would change the result.

    Padded channels would shift the groups. A padded window would multiply pixels outside the true
    window by zero, which turns an infinity or a NaN there into NaN.
    """
    is_fixed = all(isinstance(size, int) for size in weight.shape[0 if groups > 1 else 2 :])
    return is_fixed and not is_narrow(x.dtype)  # float16 is offered again as float32


@KERNELS.add("conv2d", accepts=_has_fixed_weight)
def conv2d(
    call: Call, x: Array, weight: Array, bias: Array | None, *windows: Any, **attrs: Any
) -> Array:
    x = _operand(call, x, 0, (len(x), weight.shape[1] * attrs["groups"], *x.shape[2:]))
    convolve = _convolution(call, call.padded_shape(call.shape)[2:], **attrs)
    y = convolve(x, _operand(call, weight, 1, weight.shape))
    return y if bias is None else y + resize(bias, y.shape[1:2])[:, None, None]


def _transposed(function: Callable[[Array], Array], shape: Sequence[int], y: Array) -> Array:
    return jax.linear_transpose(function, jax.ShapeDtypeStruct(tuple(shape), y.dtype))(y)[0]


@KERNELS.add("conv2d_transpose", accepts=_has_fixed_weight)
def conv2d_transpose(call: Call, y: Array, weight: Array, *image_size: Any, **attrs: Any) -> Array:
    y = _operand(call, y, 0, (len(y), len(weight), *y.shape[2:]))
    weight = _operand(call, weight, 1, weight.shape)
    convolve = _convolution(call, y.shape[2:], **attrs)
    shape = (len(y), weight.shape[1] * attrs["groups"], *call.padded_shape(call.shape)[2:])
    return _transposed(lambda x: convolve(x, weight), shape, y)


@KERNELS.add(
    "conv2d_weight_backward", accepts=lambda x, *rest, **attrs: _has_fixed_weight(*rest, **attrs)
)
def conv2d_weight_backward(call: Call, x: Array, y: Array, weight: Array, **attrs: Any) -> Array:
    shape = weight.shape
    x = _operand(call, x, 0, (len(y), shape[1] * attrs["groups"], *x.shape[2:]))
    y = _operand(call, y, 1, (len(y), shape[0], *y.shape[2:]))
    convolve = _convolution(call, y.shape[2:], **attrs)
    return _transposed(lambda weight: convolve(x, weight), shape, y)
