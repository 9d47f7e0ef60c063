"""Reshaping between shapes whose padding lies in different places."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np

from lodflow_core.compiler import Scalar, Shape, identical
from lodflow_jax.calls import Call
from lodflow_jax.padding import Array, resize_axis


def _shared_length(first: Shape, second: Shape) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((at for at, pair in enumerate(pairs) if not identical(*pair)), len(pairs))


def _is_compact(shape: Shape) -> bool:
    """Whether the real elements come before all padding when the array is flattened."""
    sizes = [size for size in shape if not identical(size, 1)]
    return not any(isinstance(size, Scalar) for size in sizes[1:])


def _real_places(call: Call, shape: Shape, count: int) -> Array:
    """Where the first `count` real elements lie in the flattened, padded array."""
    rest, place, stride = jnp.arange(count, dtype=np.int64), jnp.zeros(count, np.int64), 1
    for size, padded_size in zip(shape[::-1], call.padded_shape(shape)[::-1], strict=True):
        rest, index = jnp.divmod(rest, jnp.maximum(call.size(size), 1))
        place, stride = place + index * stride, stride * padded_size
    return place


def reshape(call: Call, x: Array, *sizes: object) -> Array:
    old, new = call.op.inputs[0].shape, call.shape
    if x.size == 0 or 0 in call.padded_shape(new):
        return jnp.zeros(call.padded_shape(new), x.dtype)
    # Only the axes between those that both shapes begin and end with need any work.
    head = _shared_length(old, new)
    tail = _shared_length(old[head:][::-1], new[head:][::-1])
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    before, after = x.shape[:head], x.shape[x.ndim - tail :]
    flat, count = x.reshape(*before, -1, *after), math.prod(call.padded_shape(new))
    if not _is_compact(old):
        flat = jnp.take(flat, _real_places(call, old, count), axis=head, mode="clip")
    if not _is_compact(new):
        return jnp.take(flat, call.flat_places(new), axis=head, mode="clip")
    return resize_axis(flat, head, count).reshape((*before, *call.padded_shape(new), *after))
