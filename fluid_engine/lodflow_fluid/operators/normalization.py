"""Op types that normalise, and the position encoding."""

from __future__ import annotations

from typing import Any

from lodflow_core import dtypes
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ShapeError
from lodflow_core.host import product, require, size_max
from lodflow_core.ir import Dim, Scalar
from lodflow_core.primitives import (
    as_axis,
    iota,
    move_axis,
    narrow,
    require_float,
    reshaped,
    subject,
)
from lodflow_core.tensor import Tensor
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._dense import (
    along,
    as_matrix,
    bare,
    flat,
    is_channels_last,
    number_from,
    on_images,
    require_axes,
    require_one_dtype,
    rows_of,
)
from lodflow_fluid.operators.shapes import padded
from lodflow_ops import functional as ops


def _require_width(op_name: str, x: Tensor, width: Dim, *parameters: Tensor | None) -> None:
    require_one_dtype(op_name, require_float(op_name, x), *parameters)
    for size in [product(each.shape) for each in parameters if each is not None]:
        require(
            size == width,
            lambda size=size: ShapeError(  # type: ignore[misc]
                f"{op_name}: {subject(x)} has the shape {x.shape}, so {width} features, but the "
                f"layer has {size}.",
                fix="feed the sizes that the layer was built for.",
            ),
        )


def _channel_axis(op_name: str, x: Tensor, layout: str, *parameters: Tensor | None) -> int:
    if x.ndim < 2:
        require_axes(op_name, x, "samples", "channels", "...")
    axis = x.ndim - 1 if is_channels_last(op_name, layout) else 1
    _require_width(op_name, x, x.shape[axis], *parameters)
    return axis


def _by_channel(x: Tensor, axis: int, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    x = x if scale is None else x * along(scale, axis, x.ndim)
    return x if shift is None else x + along(shift, axis, x.ndim)


def _variance(rows: Tensor) -> Tensor:
    return ops.mean(ops.square(rows - ops.mean(rows, 1, keepdims=True)), 1)


@operator("layer_norm", outputs="Mean Variance Y")
def _layer_norm(
    X: Tensor,
    Scale: Tensor | None = None,
    Bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> tuple[Any, Any, Tensor]:
    rows = as_matrix(X, as_axis("layer_norm", begin_norm_axis, X.ndim))
    _require_width("layer_norm", X, rows.shape[1], Scale, Bias)
    scale, shift = (None if each is None else flat(each) for each in (Scale, Bias))
    result = reshaped(ops.layer_norm(rows, scale, shift, epsilon=epsilon), X.shape, X.lod)
    return lambda: ops.mean(rows, 1), lambda: _variance(rows), result


@operator("batch_norm", outputs="Y MeanOut VarianceOut SavedMean SavedVariance ReserveSpace")
def _batch_norm(
    X: Tensor,
    Scale: Tensor,
    Bias: Tensor,
    Mean: Tensor,
    Variance: Tensor,
    MomentumTensor: Tensor | None = None,
    *,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> dict[str, Any]:
    axis = _channel_axis("batch_norm", X, data_layout, Scale, Bias, Mean, Variance)
    is_frozen = use_global_stats or (is_test and not trainable_statistics)
    moving = (ops.stop_gradient(Mean), ops.stop_gradient(Variance))
    y, (mean, variance) = ops.batch_norm(
        bare(X), Scale, Bias, statistics=moving if is_frozen else None, axis=axis, epsilon=epsilon
    )
    new = [Mean, Variance]
    if not is_frozen:
        kept = number_from("batch_norm", "the momentum", MomentumTensor, momentum, X)
        others = X.shape[:axis] + X.shape[axis + 1 :]
        if all(isinstance(size, Scalar) or size == 1 for size in others):
            # One value a channel has no variance, so Fluid lets it pass and learns nothing.
            is_alone = product(others) == 1
            y, kept = (
                ops.where(is_alone, bare(X), y),
                ops.where(is_alone, ops.ones((), X.dtype), kept),
            )
        new = [
            ops.stop_gradient(kept * old + (1 - kept) * seen)
            for old, seen in zip(moving, (mean, variance), strict=True)
        ]
    return {
        "Y": rows_of(X, y),
        "MeanOut": new[0],
        "VarianceOut": new[1],
        "SavedMean": mean,
        "SavedVariance": lambda: 1 / ops.sqrt(variance + epsilon),
    }


@operator("group_norm", outputs="Mean Variance Y")
def _group_norm(
    X: Tensor,
    Scale: Tensor | None = None,
    Bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    groups: int = 1,
    data_layout: str = "NCHW",
) -> tuple[Any, Any, Tensor]:
    axis = _channel_axis("group_norm", X, data_layout, Scale, Bias)
    require(
        groups > 0 and X.shape[axis] % groups == 0,
        lambda: ArgumentError(
            f"group_norm: {X.shape[axis]} channels do not divide into {groups} groups.",
            fix="make groups a divisor of the number of channels.",
        ),
    )
    x = move_axis(bare(X), axis, 1)
    rows = reshaped(x, (x.shape[0] * groups, product(x.shape[1:]) // groups))
    y = move_axis(reshaped(ops.layer_norm(rows, epsilon=epsilon), x.shape), 1, axis)
    return (
        lambda: reshaped(ops.mean(rows, 1), (x.shape[0], groups)),
        lambda: reshaped(_variance(rows), (x.shape[0], groups)),
        rows_of(X, _by_channel(y, axis, Scale, Bias)),
    )


@operator("instance_norm", outputs="SavedMean SavedVariance Y")
def _instance_norm(
    X: Tensor, Scale: Tensor | None = None, Bias: Tensor | None = None, *, epsilon: float = 1e-5
) -> tuple[Any, Any, Tensor]:
    _channel_axis("instance_norm", X, "NCHW", Scale, Bias)
    rows = as_matrix(X, 2)
    y = _by_channel(reshaped(ops.layer_norm(rows, epsilon=epsilon), X.shape), 1, Scale, Bias)
    return lambda: ops.mean(rows, 1), lambda: 1 / ops.sqrt(_variance(rows) + epsilon), rows_of(X, y)


@operator("affine_channel")
def _affine_channel(
    X: Tensor, Scale: Tensor, Bias: Tensor, *, data_layout: str = "AnyLayout"
) -> Tensor:
    return _by_channel(X, _channel_axis("affine_channel", X, data_layout, Scale, Bias), Scale, Bias)


@operator("lrn", outputs="MidOut Out")
def _lrn(
    X: Tensor,
    *,
    n: int = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    data_format: str = "AnyLayout",
) -> tuple[Tensor, Tensor]:
    def energy(x: Tensor) -> Tensor:
        squares = padded(x * x, 1, (n - 1) // 2, n // 2, 0)
        first, *others = (narrow(squares, at, x.shape[1], axis=1) for at in range(n))
        return sum(others, first) * alpha + k

    whole_number("lrn", "n", n, 1)
    divisor = on_images("lrn", require_float("lrn", X), data_format, energy)
    return divisor, X * divisor**-beta


@operator("add_position_encoding")
def _add_position_encoding(X: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    op_name, width = "add_position_encoding", require_float("add_position_encoding", X).shape[-1]
    require(
        X.ndim == (3 if X.lod is None else 2) and width % 2 == 0,
        lambda: ShapeError(
            f"{op_name}: {subject(X)} has the shape {X.shape}.",
            fix="give [batch, time, width], or [rows, width] with a LoD, and an even width.",
        ),
    )
    positions = iota(X.shape[1]) if X.lod is None else bare(ops.sequence_positions(X))
    half = width // 2
    steps = ops.cast(iota(half), dtypes.FLOAT64)
    exponents = steps / size_max(half - 1, 1) + ops.cast(half == 1, dtypes.FLOAT64)
    angles = ops.cast(reshaped(positions, (X.shape[-2], 1)), dtypes.FLOAT64) / 10000**exponents
    encoding = ops.cast(ops.concat([ops.sin(angles), ops.cos(angles)], 1), X.dtype)
    return alpha * X + beta * reshaped(encoding, X.shape[-2:])
