"""Random tensors, which are the same on every backend."""

from __future__ import annotations

import math

from lodflow_core import dtypes
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import api
from lodflow_core.ir.registry import primitive
from lodflow_core.ir.values import Dim
from lodflow_core.primitives import random_state
from lodflow_core.primitives.elementwise import cos, log1p, sqrt
from lodflow_core.primitives.inputs import as_shape, require_float
from lodflow_core.primitives.promotion import cast, widened
from lodflow_core.primitives.shapes import stretchable
from lodflow_core.tensor import ShapeLike, Tensor, TensorLike


@primitive("uniform")
def uniform(key: Tensor, *shape: Dim) -> Tensor:
    """float32 in [0, 1), the same on every backend.

    With `mix` the SplitMix64 finaliser, G = 0x9E3779B97F4A7C15 and arithmetic modulo 2**64, the
    element at flat index i is `(mix(stream + G * (i + 1)) >> 40) / 2**24`, where
    `stream = mix(mix(key[0] + G) + key[1])`.
    """
    return Tensor.spec(dtypes.FLOAT32, shape)


def _random_type(op_name: str, shape: ShapeLike, dtype: DTypeLike) -> Tensor:
    return require_float(
        op_name, Tensor.spec(dtypes.as_dtype(dtype), as_shape(op_name, shape)), "dtype"
    )


def _draw(like: Tensor) -> Tensor:
    return cast(uniform(random_state.next_key(), *like.shape), dtypes.accumulator(like.dtype))


@api
def random_uniform(
    shape: ShapeLike, low: TensorLike = 0.0, high: TensorLike = 1.0, dtype: DTypeLike = "float32"
) -> Tensor:
    """Numbers of `shape` drawn evenly between `low` and `high`, with 24 random bits each."""
    like = _random_type("random_uniform", shape, dtype)
    low = stretchable("random_uniform", "low", low, like)
    high = stretchable("random_uniform", "high", high, like)
    low, high = widened(low), widened(high)
    return cast(_draw(like) * (high - low) + low, like.dtype)


@api
def random_normal(
    shape: ShapeLike, mean: TensorLike = 0.0, std: TensorLike = 1.0, dtype: DTypeLike = "float32"
) -> Tensor:
    """Numbers of `shape` drawn from a normal distribution."""
    like = _random_type("random_normal", shape, dtype)
    mean = stretchable("random_normal", "mean", mean, like)
    std = stretchable("random_normal", "std", std, like)
    radius = sqrt(-2 * log1p(-_draw(like)))
    return cast(radius * cos(2 * math.pi * _draw(like)) * widened(std) + widened(mean), like.dtype)
