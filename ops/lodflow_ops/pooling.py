"""Pooling over windows of images."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_core.autodiff import fused_compound
from lodflow_core.base import flag, one_of
from lodflow_core.dispatch import replayed
from lodflow_core.errors import ArgumentError, ShapeError, api
from lodflow_core.host import index_op, require, size_op
from lodflow_core.ir import Dim
from lodflow_core.lod import Index, frozen
from lodflow_core.primitives import (
    argmax,
    in_float32,
    index_tensor,
    iota,
    maximum,
    mean,
    move_axis,
    reshaped,
    subject,
    sum,
    take,
    unsqueeze,
    where,
    wide_decomposition,
)
from lodflow_core.tensor import Tensor
from lodflow_ops.windows import Span, as_padding, as_pair, images_input, require_room, spans_on

POOL_MODES = ("max", "mean")


@fused_compound("pool2d")
def _pool2d(x: Tensor, down: Tensor, across: Tensor, *, mode: str) -> Tensor:
    """The "max" or "sum" of x [N, C, H, W] over windows; 0 for an empty one.

    `down` and `across` are int64 [windows, longest]. Each row lists a window's consecutive indices
    on that axis, padded with -1. NaN wins a maximum, and the gradient goes to the first greatest
    pixel.
    """
    return Tensor.spec(x.dtype, (*x.shape[:2], down.shape[0], across.shape[0]), x.lod)


@wide_decomposition(_pool2d)
def _pool_each_axis(x: Tensor, down: Tensor, across: Tensor, *, mode: str) -> Tensor:
    for places in (across, down):  # each moves the last axis to the front
        windows = take(move_axis(x, 3, 0), places)
        if mode == "max":
            inside = reshaped(places >= 0, (*places.shape, 1, 1, 1))
            first = argmax(where(inside, windows, -math.inf), 1, keepdims=True)
            order = reshaped(iota(places.shape[1]), (places.shape[1], 1, 1, 1))
            windows = where(order == first, windows, 0)
        x = sum(windows, 1)
    return move_axis(move_axis(x, 0, 3), 0, 3)


def _runs(starts: Index, ends: Index, longest: int) -> Index:
    places = starts[:, None] + np.arange(longest)
    return frozen(np.where(places < ends[:, None], places, -1))


@index_op("strided_places")
def _strided_places(
    length: int, count: int, size: int, stride: int, before: int, longest: int
) -> Index:
    starts = np.arange(count) * stride - before
    return _runs(np.maximum(starts, 0), np.minimum(starts + size, length), longest)


@index_op("adaptive_places")
def _adaptive_places(length: int, count: int, longest: int) -> Index:
    edges = np.arange(count + 1) * length
    return _runs(edges[:-1] // count, -(-edges[1:] // count), longest)


@size_op("longest_adaptive_window")
def _longest_adaptive_window(length: int, count: int) -> int:
    return -(-length // count) + (length % count > 0 and count > 1)


@size_op("ceiled_windows")
def _ceiled_windows(slack: int, stride: int, end: int) -> int:
    """A last window that hangs over the edge counts if it starts before the image's `end`."""
    whole = max(slack // stride + 1, 0)
    return whole + (slack % stride > 0 and whole * stride < end)


def _places(span: Span, count: Dim) -> Tensor:
    longest = span.size
    if isinstance(span.length, int) and isinstance(longest, int):
        longest = max(min(longest, span.length), 1)
    places = _strided_places(span.length, count, span.size, span.stride, span.before, longest)
    return index_tensor(places, count, longest)


@in_float32
def _window_means(x: Tensor, down: Tensor, across: Tensor, areas: Tensor | int) -> Tensor:
    return _pool2d(x, down, across, mode="sum") / areas


def _pooled(x: Tensor, mode: str, down: Tensor, across: Tensor) -> Tensor:
    if mode == "max":
        return _pool2d(x, down, across, mode="max")
    areas = unsqueeze(sum(down >= 0, 1), 1) * sum(across >= 0, 1)
    return _window_means(x, down, across, maximum(areas, 1))


def _adaptive(op_name: str, x: Tensor, mode: str, counts: tuple[int, int]) -> Tensor:
    require(
        (x.shape[2] > 0) & (x.shape[3] > 0),
        lambda: ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, so its images have no pixels.",
            fix="use larger images, or fewer strides before this.",
        ),
    )
    if mode == "mean" and counts == (1, 1):
        return mean(x, (2, 3), keepdims=True)
    places = []
    for length, count in zip(x.shape[2:], counts, strict=True):
        longest = _longest_adaptive_window(length, count)
        places.append(index_tensor(_adaptive_places(length, count, longest), count, longest))
    return _pooled(x, mode, *places)


@replayed
def pool2d(
    x: Any,
    mode: str,
    size: Any = None,
    *,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
) -> Tensor:
    """The "max" or "mean" of each window of `size` on images `x` [N, C, H, W]: [N, C, H', W'].

    Without a size, the window is the whole image. `stride` is the size by default, and `padding` is
    as for `conv2d`. `ceil_mode` adds a last window that hangs over the edge. Padding never wins a
    maximum, and counts in a mean only without `exclusive`; a window of nothing else gives 0. The
    gradient of a maximum goes to the first pixel that holds it.
    """
    op_name = "pool2d"
    x, mode = images_input(op_name, x), one_of(op_name, "mode", mode, POOL_MODES)
    ceil_mode, exclusive = (
        flag(op_name, "ceil_mode", ceil_mode),
        flag(op_name, "exclusive", exclusive),
    )
    if size is None:
        if stride is not None or as_padding(op_name, padding) != ((0, 0), (0, 0)):
            raise ArgumentError(
                f"{op_name}: there is a stride or padding, but no size.",
                fix="give the window's size, or none of the three to pool each whole image.",
            )
        return _adaptive(op_name, x, mode, (1, 1))
    size = as_pair(op_name, "size", size)
    spans = spans_on(op_name, x, size, size if stride is None else stride, padding)
    if ceil_mode:
        require_room(op_name, x, *(s._replace(after=s.after + s.stride - 1) for s in spans))
        counts = [_ceiled_windows(s.slack, s.stride, s.before + s.length) for s in spans]
    else:
        require_room(op_name, x, *spans)
        counts = [span.windows for span in spans]
    places = map(_places, spans, counts)
    if mode == "mean" and not exclusive:
        return _window_means(x, *places, math.prod(size))
    return _pooled(x, mode, *places)


@api
def adaptive_pool2d(x: Any, mode: str, output_size: Any) -> Tensor:
    """Pool images `x` [N, C, H, W] of any size to `output_size` (h, w), by "max" or "mean".

    Row i of the result covers the rows from floor(i * H / h) up to ceil((i + 1) * H / h).
    """
    op_name = "adaptive_pool2d"
    x, mode = images_input(op_name, x), one_of(op_name, "mode", mode, POOL_MODES)
    return _adaptive(op_name, x, mode, as_pair(op_name, "output_size", output_size))
