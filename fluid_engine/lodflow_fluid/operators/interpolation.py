"""Op types that read images between their pixels: resizing and sampling on a grid."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lodflow_core import dtypes
from lodflow_core.host import index_op, size_max, size_op
from lodflow_core.ir import Dim
from lodflow_core.primitives import (
    as_size,
    from_host,
    iota,
    require_float,
    require_shape,
    reshaped,
    take,
)
from lodflow_core.tensor import Tensor
from lodflow_fluid.host_tensors import size_of
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._dense import (
    along,
    as_matrix,
    bare,
    on_images,
    require_axes,
    require_count,
    require_one_dtype,
    rows_of,
    sizes_from,
)
from lodflow_fluid.operators.shapes import taken_along
from lodflow_ops import functional as ops

_SHARPNESS = -0.75  # of the cubic kernel
_ROUNDING_SLACK = 1e-4  # so that a flat area keeps its value, on every backend


@size_op("scaled_size")
def _scaled_size(size: int, scale: float) -> int:
    return int(np.float32(size) * np.float32(scale)) if np.isfinite(scale) else 0


@index_op("source_places")
def _source_places(size: int, count: int, corners: bool, centres: bool) -> np.ndarray:
    """Where each of `count` new pixels lies among `size` old ones, rounded as Fluid rounds it."""
    ratio = np.float32(0 if count == 1 else (size - 1) / (count - 1) if corners else size / count)
    steps = np.arange(count, dtype=np.float32)
    return np.clip(ratio * (steps + 0.5) - 0.5 if centres else ratio * steps, 0, size - 1)


@index_op("cubic_places")
def _cubic_places(size: int, count: int, corners: bool) -> np.ndarray:
    """As `_source_places`, but a place may lie beyond the edge."""
    ratio = np.float32(0 if count == 1 else (size - 1) / (count - 1) if corners else size / count)
    steps = np.arange(count, dtype=np.float32)
    return ratio * steps if corners else ratio * (steps + 0.5) - 0.5


def _cubic_axis(x: Tensor, axis: int, size: Dim, count: Dim, corners: bool) -> Tensor:
    """Keys' cubic convolution over the four nearest pixels, with the edge repeated."""
    places = from_host(_cubic_places(size, count, corners), count, dtype=dtypes.FLOAT32)
    below, parts = ops.floor(places), []
    for step in (-1, 0, 1, 2):
        d = abs(ops.cast(places - below, x.dtype) - step)
        if step in (0, 1):
            weight = ((_SHARPNESS + 2) * d - (_SHARPNESS + 3)) * d * d + 1
        else:
            weight = _SHARPNESS * (((d - 5) * d + 8) * d - 4)
        index = ops.maximum(ops.minimum(ops.cast(below, dtypes.INT64) + step, size - 1), 0)
        parts.append(taken_along(x, index, axis) * along(weight, axis, x.ndim))
    return sum(parts[1:], parts[0])


def _resized_axis(
    x: Tensor, axis: int, count: Dim, method: str, corners: bool, mode: int
) -> Tensor:
    size = as_size("image_resize", "the image's size", x.shape[axis], 1)
    if method == "bicubic":
        return _cubic_axis(x, axis, size, count, corners)
    blend = method == "bilinear"
    centres = blend and mode == 0 and not corners
    places = from_host(_source_places(size, count, corners, centres), count, dtype=dtypes.FLOAT32)
    if not blend:
        return taken_along(x, ops.cast(places + 0.5 if corners else places, dtypes.INT64), axis)
    below = ops.cast(places, dtypes.INT64)
    share = along(ops.cast(places - ops.floor(places), x.dtype), axis, x.ndim)
    above = ops.minimum(below + 1, size - 1)
    return taken_along(x, below, axis) * (1 - share) + taken_along(x, above, axis) * share


def _register_resize(method: str) -> None:
    @operator(f"{method}_interp")
    def translate(
        X: Tensor,
        OutSize: Tensor | None = None,
        SizeTensor: Sequence[Tensor] = (),
        Scale: Tensor | None = None,
        *,
        data_layout: str = "NCHW",
        out_h: int = 0,
        out_w: int = 0,
        scale: float = 0.0,
        align_corners: bool = True,
        align_mode: int = 1,
    ) -> Tensor:
        op_name = "image_resize"

        def resize(x: Tensor) -> Tensor:
            sizes = sizes_from(op_name, (out_h, out_w), None if SizeTensor else OutSize, SizeTensor)
            if OutSize is None and not SizeTensor and (Scale is not None or scale > 0):
                factor = scale if Scale is None else size_of(Scale)
                sizes = [_scaled_size(size, factor) for size in x.shape[2:]]
            require_count(op_name, "out_shape", sizes, 2, "[height, width]")
            for axis, size in enumerate(sizes, 2):
                count = as_size(op_name, "the new size", size, 1)
                x = _resized_axis(x, axis, count, method, align_corners, align_mode)
            return x

        if method == "bilinear" and X.dtype == np.uint8:
            blended = on_images(op_name, ops.cast(X, dtypes.FLOAT32), data_layout, resize)
            return ops.cast(blended + _ROUNDING_SLACK, X.dtype)  # Fluid drops the fraction
        images = X if method == "nearest" else require_float(op_name, X)
        return on_images(op_name, images, data_layout, resize)


_register_resize("bicubic")
_register_resize("bilinear")
_register_resize("nearest")


@operator("affine_grid", outputs="Output")
def _affine_grid(
    Theta: Tensor, OutputShape: Tensor | None = None, *, output_shape: Sequence[int] = ()
) -> Tensor:
    op_name, images = "affine_grid", require_float("affine_grid", Theta).shape[0]
    require_shape(op_name, "theta", Theta, (images, 2, 3), "give one 2 by 3 matrix an image.")
    shape = sizes_from(op_name, output_shape, OutputShape)
    require_count(op_name, "out_shape", shape, 4, "[images, channels, height, width]")
    down, across = (
        ops.cast(iota(as_size(op_name, "a size", size)), Theta.dtype) * 2 / size_max(size - 1, 1)
        - 1
        for size in shape[2:]
    )
    by_x, by_y, shift = (reshaped(bare(Theta)[:, :, at], (images, 1, 1, 2)) for at in range(3))
    return by_x * along(across, 2, 4) + by_y * along(down, 1, 4) + shift


@operator("grid_sampler", outputs="Output")
def _grid_sampler(X: Tensor, Grid: Tensor) -> Tensor:
    op_name = "grid_sampler"
    require_one_dtype(op_name, require_float(op_name, X), Grid)
    require_axes(op_name, X, "images", "channels", "height", "width")
    require_axes(op_name, Grid, "images", "height", "width", "2", role="the grid")
    images, channels, height, width = X.shape
    wanted = (images, *Grid.shape[1:3], 2)
    require_shape(op_name, "the grid", Grid, wanted, "give each image a grid of (x, y) points.")
    pixels = as_matrix(ops.transpose(bare(X), (0, 2, 3, 1)), 3)
    x, y = ((bare(Grid)[..., at] + 1) * 0.5 * (size - 1) for at, size in enumerate((width, height)))
    left, top = (ops.stop_gradient(ops.floor(each)) for each in (x, y))
    starts, corners = along(iota(images) * height, 0, 3), []
    for row, y_share in ((top, top + 1 - y), (top + 1, y - top)):
        for column, x_share in ((left, left + 1 - x), (left + 1, x - left)):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            down, across = (
                ops.cast(ops.where(inside, at, 0), dtypes.INT64) for at in (row, column)
            )
            found = take(pixels, ops.where(inside, (starts + down) * width + across, -1))
            corners.append(found * ops.unsqueeze(y_share * x_share, -1))
    total = reshaped(sum(corners[1:], corners[0]), (*wanted[:3], channels))
    return rows_of(X, ops.transpose(total, (0, 3, 1, 2)))
