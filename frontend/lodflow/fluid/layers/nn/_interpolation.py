"""Layers that resize images, or read them on a grid."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._arguments import known_sizes, require_variable
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import variable_or
from lodflow_core.base import one_of, real_number
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph.variable import Variable

__all__ = [
    "affine_grid",
    "grid_sampler",
    "image_resize",
    "image_resize_short",
    "interpolate",
    "resize_bilinear",
    "resize_nearest",
]


@api
def image_resize(
    input: Variable,
    out_shape: Any = None,
    scale: Any = None,
    name: str | None = None,
    resample: str = "BILINEAR",
    actual_shape: Variable | None = None,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Variable:
    """Images resized to `out_shape` [height, width], or by `scale`. Either may be a variable.

    Without `align_corners`, `align_mode` 0 lines up the pixels' centres and 1 their corners.
    """
    op_name = "image_resize"
    method = one_of(op_name, "resample", resample, ("BICUBIC", "BILINEAR", "NEAREST")).lower()
    if align_mode not in (0, 1):
        raise ArgumentError(f"{op_name}: align_mode is {align_mode!r}.", fix="give 0 or 1.")
    helper = LayerHelper(f"{method}_interp", name=name)
    attrs = {"out_d": -1, "out_h": -1, "out_w": -1, "interp_method": method}
    attrs.update(align_corners=align_corners, align_mode=align_mode, data_layout=data_format)
    if out_shape is not None:
        inputs, sizes = helper.sizes("out_shape", out_shape, "OutSize", "SizeTensor")
        if "OutSize" not in inputs and len(sizes) != 2:
            raise ArgumentError(f"{op_name}: out_shape is {sizes}.", fix="give [height, width].")
        attrs.update(zip(("out_h", "out_w"), sizes, strict=False))
    elif isinstance(scale, Variable):
        inputs = {"Scale": scale}
    elif scale is not None or actual_shape is not None:
        inputs = {}
        attrs["scale"] = None if scale is None else real_number(op_name, "scale", scale, 0)
    else:
        raise ArgumentError(f"{op_name}: there is no new size.", fix="give out_shape or scale.")
    if actual_shape is not None:
        inputs["OutSize"] = actual_shape
    return helper.emit(f"{method}_interp", {"X": input, **inputs}, attrs)


interpolate = image_resize


@api
def resize_bilinear(
    input: Variable,
    out_shape: Any = None,
    scale: Any = None,
    name: str | None = None,
    actual_shape: Variable | None = None,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Variable:
    """`image_resize`, blending the four nearest pixels."""
    settings = (actual_shape, align_corners, align_mode, data_format)
    return image_resize(input, out_shape, scale, name, "BILINEAR", *settings)


@api
def resize_nearest(
    input: Variable,
    out_shape: Any = None,
    scale: Any = None,
    name: str | None = None,
    actual_shape: Variable | None = None,
    align_corners: bool = True,
    data_format: str = "NCHW",
) -> Variable:
    """`image_resize`, copying the nearest pixel."""
    settings = (actual_shape, align_corners, 1, data_format)
    return image_resize(input, out_shape, scale, name, "NEAREST", *settings)


@api
def image_resize_short(input: Variable, out_short_len: int, resample: str = "BILINEAR") -> Variable:
    """Images resized in proportion, so that their shorter side is `out_short_len`."""
    op_name = "image_resize_short"
    sizes = known_sizes(op_name, require_variable(op_name, "the input", input), slice(2, None))
    ratio = real_number(op_name, "out_short_len", out_short_len, 1) / min(sizes)
    return image_resize(input, [int(size * ratio + 0.5) for size in sizes], resample=resample)


@api
def affine_grid(theta: Variable, out_shape: Any, name: str | None = None) -> Variable:
    """The points of images of `out_shape`, moved by `theta` [images, 2, 3]: a grid to sample on."""
    inputs, attrs = variable_or(out_shape, "OutputShape", "output_shape")
    return LayerHelper("affine_grid", name=name).emit(
        "affine_grid", {"Theta": theta, **inputs}, attrs, "Output"
    )


@api
def grid_sampler(x: Variable, grid: Variable, name: str | None = None) -> Variable:
    """Images read bilinearly at `grid` [images, height, width, 2]: (x, y) from -1 to 1."""
    return LayerHelper("grid_sampler", name=name).emit(
        "grid_sampler", {"X": x, "Grid": grid}, outputs="Output"
    )
