"""Op types that draw random numbers.

As in Fluid, an op with a seed of its own draws the same numbers in every run. With seed 0 it draws
from the process's stream, which `lodflow.seed` restarts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base import one_of
from lodflow_core.errors import ArgumentError, DTypeError
from lodflow_core.host import product
from lodflow_core.ir import Shape
from lodflow_core.primitives import (
    as_axis,
    as_shape,
    as_size,
    iota,
    random_state,
    require_float,
    reshaped,
    uniform,
)
from lodflow_core.tensor import Tensor
from lodflow_fluid.op_table import Long, operator
from lodflow_fluid.operators._dense import bare, flat, one_number, require_axes, sizes_from
from lodflow_fluid.operators.creation import batch_shape
from lodflow_fluid.var_types import numpy_dtype
from lodflow_ops import functional as ops
from lodflow_ops.dropout import dropout_rate, masked_by_key


def _key(seed: int, draw: int = 0) -> Tensor:
    # The process's counter is never negative, so a seeded op shares no numbers with its stream.
    return Tensor.wrap(np.array([seed, -1 - draw], np.int64)) if seed else random_state.next_key()


def _chances(op_name: str, shape: Shape, dtype: int, seed: int, draw: int = 0) -> Tensor:
    """Numbers in [0, 1), with 24 random bits each."""
    kind = numpy_dtype(dtype)
    if kind.kind != "f":
        raise DTypeError(
            f"{op_name}: the result would be {kind}, but only floats are drawn.",
            fix="use float32; give an integer parameter the Constant or NumpyArray initializer.",
        )
    return ops.cast(uniform(_key(seed, draw), *shape or (1,)), kind)


def fine_uniform(shape: Shape, seed: int) -> Tensor:
    """Uniform float64 in [0, 1) with 48 random bits, enough to sample among many classes."""
    high, low = (ops.cast(uniform(_key(seed, draw), *shape), dtypes.FLOAT64) for draw in (0, 1))
    return high + low * 2.0**-24


def _with_diagonal(x: Tensor, count: int, step: int, value: float) -> Tensor:
    if count <= 0:
        return x
    places = iota(product(x.shape))
    is_diagonal = (places % (step + 1) == 0) & (places < count * (step + 1))
    return reshaped(ops.where(is_diagonal, value, flat(x)), x.shape)


def _normal(op_name: str, shape: Shape, dtype: int, seed: int, mean: float, std: float) -> Tensor:
    radius = ops.sqrt(-2 * ops.log1p(-_chances(op_name, shape, dtype, seed)))
    return radius * ops.cos(2 * math.pi * _chances(op_name, shape, dtype, seed, 1)) * std + mean


@operator("uniform_random")
def _uniform_random(
    ShapeTensor: Tensor | None = None,
    ShapeTensorList: Sequence[Tensor] = (),
    *,
    shape: Sequence[Long] = (),
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
    diag_num: int = 0,
    diag_step: int = 0,
    diag_val: float = 1.0,
    dtype: int = 5,
) -> Tensor:
    op_name = "uniform_random"
    sizes = as_shape(op_name, sizes_from(op_name, shape, ShapeTensor, ShapeTensorList))
    values = _chances(op_name, sizes, dtype, seed) * (max - min) + min
    return _with_diagonal(values, diag_num, diag_step, diag_val)


@operator("uniform_random_batch_size_like")
def _uniform_random_batch_size_like(
    Input: Tensor,
    *,
    shape: Sequence[int] = (),
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    min: float = -1.0,
    max: float = 1.0,
    seed: int = 0,
    diag_num: int = 0,
    diag_step: int = 0,
    diag_val: float = 1.0,
    dtype: int = 5,
) -> Tensor:
    op_name = "uniform_random_batch_size_like"
    size = Input.shape[as_axis(op_name, input_dim_idx, Input.ndim)]
    chances = _chances(op_name, batch_shape(op_name, shape, output_dim_idx, size), dtype, seed)
    return _with_diagonal(chances * (max - min) + min, diag_num, diag_step, diag_val)


@operator("gaussian_random")
def _gaussian_random(
    ShapeTensor: Tensor | None = None,
    ShapeTensorList: Sequence[Tensor] = (),
    *,
    shape: Sequence[Long] = (),
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    dtype: int = 5,
) -> Tensor:
    op_name = "gaussian_random"
    sizes = as_shape(op_name, sizes_from(op_name, shape, ShapeTensor, ShapeTensorList))
    return _normal(op_name, sizes, dtype, seed, mean, std)


@operator("gaussian_random_batch_size_like")
def _gaussian_random_batch_size_like(
    Input: Tensor,
    *,
    shape: Sequence[int] = (),
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    mean: float = 0.0,
    std: float = 1.0,
    seed: int = 0,
    dtype: int = 5,
) -> Tensor:
    op_name = "gaussian_random_batch_size_like"
    size = Input.shape[as_axis(op_name, input_dim_idx, Input.ndim)]
    return _normal(
        op_name, batch_shape(op_name, shape, output_dim_idx, size), dtype, seed, mean, std
    )


@operator("truncated_gaussian_random")
def _truncated_gaussian_random(
    *, shape: Sequence[int] = (), mean: float = 0.0, std: float = 1.0, seed: int = 0, dtype: int = 5
) -> Tensor:
    """Within two deviations of the mean, by inverting the distribution function."""
    op_name = "truncated_gaussian_random"
    target = (2 * _chances(op_name, as_shape(op_name, shape), dtype, seed) - 1) * math.erf(
        math.sqrt(2)
    )
    # A closed form that is within 0.2% of the inverse of erf, then one step of Newton's method.
    logarithm = ops.log1p(-target * target) * (1 / 0.147)
    middle = 2 / (math.pi * 0.147) + logarithm * (0.147 / 2)
    square = -logarithm / (ops.sqrt(middle * middle - logarithm) + middle)
    root = ops.sign(target) * ops.sqrt(square)
    root = root - (ops.erf(root) - target) * ops.exp(square) * (math.sqrt(math.pi) / 2)
    return ops.clip(root * math.sqrt(2), -2, 2) * std + mean


@operator("randint")
def _randint(
    ShapeTensor: Tensor | None = None,
    ShapeTensorList: Sequence[Tensor] = (),
    *,
    shape: Sequence[Long] = (),
    low: int = 0,
    high: int = 0,
    dtype: int = 3,
    seed: int = 0,
) -> Tensor:
    if low >= high:
        raise ArgumentError(f"randint: low is {low} and high is {high}.", fix="give low < high.")
    sizes = as_shape("randint", sizes_from("randint", shape, ShapeTensor, ShapeTensorList))
    steps = ops.floor(fine_uniform(sizes or (1,), seed) * (high - low))
    return ops.cast(steps + low, numpy_dtype(dtype))


@operator("randperm")
def _randperm(*, n: int = 0, dtype: int = 3, seed: int = 0) -> Tensor:
    order = ops.argsort(fine_uniform((as_size("randperm", "n", n),), seed))
    return ops.cast(order, numpy_dtype(dtype))


@operator("sampling_id")
def _sampling_id(X: Tensor, *, min: float = 0.0, max: float = 1.0, seed: int = 0) -> Tensor:
    require_axes("sampling_id", require_float("sampling_id", X), "rows", "classes")
    if not min < max:
        raise ArgumentError(f"sampling_id: min is {min} and max {max}.", fix="give min < max.")
    drawn = ops.cast(uniform(_key(seed), X.shape[0], 1), X.dtype) * (max - min) + min
    return ops.minimum(ops.sum(ops.cumsum(bare(X)) <= drawn, 1), X.shape[1] - 1)


@operator("dropout", outputs="Out Mask")
def _dropout(
    X: Tensor,
    Seed: Tensor | None = None,
    *,
    dropout_prob: float = 0.5,
    is_test: bool = False,
    fix_seed: bool = False,
    seed: int = 0,
    dropout_implementation: str = "downgrade_in_infer",
) -> tuple[Tensor, Any]:
    x, rate = require_float("dropout", X), dropout_rate("dropout", dropout_prob)
    styles = ("downgrade_in_infer", "upscale_in_train")
    upscales = (
        one_of("dropout", "dropout_implementation", dropout_implementation, styles) == styles[1]
    )
    if is_test or rate == 0:
        return x if upscales or rate == 0 else x * (1 - rate), lambda: ops.ones(x.shape, "uint8")
    if Seed is not None:
        key = ops.cast(one_number("dropout", "the seed", Seed), dtypes.INT64) * [1, 0] - [0, 1]
    else:
        key = Tensor.wrap(np.array([seed, -1], np.int64)) if fix_seed else _key(0)
    scaled = masked_by_key(x, key, rate=rate)
    return (
        scaled if upscales else scaled * (1 - rate),
        lambda: ops.cast(uniform(key, *x.shape) >= rate, "uint8"),
    )
