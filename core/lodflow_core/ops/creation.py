"""Ops that make tensors from sizes: constants, ranges and random numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_core import dtypes, random_state
from lodflow_core.errors import ArgumentError, api
from lodflow_core.host import size_max
from lodflow_core.ops.elementwise import cast, cos, log1p, sqrt, where
from lodflow_core.ops.inputs import (
    as_shape,
    as_size,
    as_tensor,
    flag,
    operand,
    possible,
    real_number,
    require_float,
    whole_number,
)
from lodflow_core.ops.precision import widened
from lodflow_core.ops.shapes import broadcast_to, stretch, stretchable
from lodflow_core.registry import compound, primitive
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import snapshot, view
from lodflow_core.values import Dim


@api
def full(shape: Any, value: Any, dtype: Any = None) -> Tensor:
    """A tensor of `shape` filled with `value`, whose type it has unless `dtype` is given."""
    if dtype is None:
        return broadcast_to(as_tensor("full", value), shape)
    dtype = dtypes.as_dtype(dtype)
    fill = cast(value, dtype) if isinstance(value, Tensor) else operand("full", value, dtype)
    return broadcast_to(fill, shape)


@api
def zeros(shape: Any, dtype: Any = "float32") -> Tensor:
    """Zeros of `shape`."""
    return full(shape, 0, dtype)


@api
def ones(shape: Any, dtype: Any = "float32") -> Tensor:
    """Ones of `shape`."""
    return full(shape, 1, dtype)


def filled(shape: tuple[Dim, ...], value: float, dtype: np.dtype, lod: Any = None) -> Tensor:
    """`full` for sizes that need no check."""
    return view(stretch(operand("full", value, dtype), shape), shape, lod)


@api
def zeros_like(x: Any) -> Tensor:
    """Zeros with the shape, type and LoD of `x`."""
    x = as_tensor("zeros_like", x)
    return filled(x.shape, 0, x.dtype, x.lod)


@api
def ones_like(x: Any) -> Tensor:
    """Ones with the shape, type and LoD of `x`."""
    x = as_tensor("ones_like", x)
    return filled(x.shape, 1, x.dtype, x.lod)


@primitive("iota")
def iota(count: Dim) -> Tensor:
    """0, 1, ..., count - 1 as int64."""
    return Tensor.spec(dtypes.INT64, possible("A range", (count,)))


@api
def arange(start: Any, stop: Any = None, step: int = 1, dtype: Any = "int64") -> Tensor:
    """The integers of Python's `range(start, stop, step)`, or of `range(start)`: [count]."""
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop = as_size("arange", "start", start, None), as_size("arange", "stop", stop, None)
    if whole_number("arange", "step", step, None) == 0:
        raise ArgumentError("arange: step is 0.", fix="give an int other than 0.")
    span = stop + -1 * start
    values = iota(size_max(span if step == 1 else -(-span // step), 0))
    values = values if step == 1 else values * step
    return cast(values if isinstance(start, int) and start == 0 else values + start, dtype)


@primitive("uniform")
def uniform(key: Tensor, *shape: Dim) -> Tensor:
    """float32 in [0, 1), the same on every backend.

    With `mix` the SplitMix64 finaliser, G = 0x9E3779B97F4A7C15 and arithmetic modulo 2**64, the
    element at flat index i is `(mix(stream + G * (i + 1)) >> 40) / 2**24`, where
    `stream = mix(mix(key[0] + G) + key[1])`.
    """
    return Tensor.spec(dtypes.FLOAT32, shape)


def _random_type(what: str, shape: Any, dtype: Any) -> Tensor:
    return require_float(what, Tensor.spec(dtypes.as_dtype(dtype), as_shape(what, shape)), "dtype")


def _draw(like: Tensor) -> Tensor:
    return cast(uniform(random_state.next_key(), *like.shape), dtypes.accumulator(like.dtype))


@api
def random_uniform(shape: Any, low: Any = 0.0, high: Any = 1.0, dtype: Any = "float32") -> Tensor:
    """Numbers of `shape` drawn evenly between `low` and `high`, with 24 random bits each."""
    like = _random_type("random_uniform", shape, dtype)
    low = stretchable("random_uniform", "low", low, like)
    high = stretchable("random_uniform", "high", high, like)
    low, high = widened(low), widened(high)
    return cast(_draw(like) * (high - low) + low, like.dtype)


@api
def random_normal(shape: Any, mean: Any = 0.0, std: Any = 1.0, dtype: Any = "float32") -> Tensor:
    """Numbers of `shape` drawn from a normal distribution."""
    like = _random_type("random_normal", shape, dtype)
    mean = stretchable("random_normal", "mean", mean, like)
    std = stretchable("random_normal", "std", std, like)
    radius = sqrt(-2 * log1p(-_draw(like)))
    return cast(radius * cos(2 * math.pi * _draw(like)) * widened(std) + widened(mean), like.dtype)


@compound("dropout")
def masked_by_key(x: Tensor, key: Tensor, *, rate: float) -> Tensor:
    return Tensor.spec(x.dtype, x.shape, x.lod)


@masked_by_key.decomposition
def _dropout(x: Tensor, key: Tensor, *, rate: float) -> Tensor:
    return where(uniform(key, *x.shape) >= rate, x * keep_scale(rate), 0)


masked_by_key.gradient(lambda g, y, x, key, rate: lambda: masked_by_key(g, key, rate=rate))


def keep_scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def dropout_rate(what: str, rate: Any) -> float:
    return real_number(what, "the dropout rate", rate, 0, 1)


@api
def dropout(x: Any, rate: float = 0.5, *, training: bool = True) -> Tensor:
    """Zero each element of `x` with probability `rate`, and scale the rest by 1 / (1 - rate)."""
    x, rate = require_float("dropout", x), dropout_rate("dropout", rate)
    drops = flag("dropout", "training", training) and rate > 0
    return snapshot(masked_by_key(x, random_state.next_key(), rate=rate) if drops else x)
