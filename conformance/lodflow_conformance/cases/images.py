"""Convolutions, pooling, patches and batch normalisation. Images change size with the batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow import ops
from lodflow.errors import ArgumentError, IndexRangeError, ShapeError
from lodflow_conformance.batches import Draw
from lodflow_conformance.packed import Array, Packed, keeping_lod, rows_of, stacked, with_values
from lodflow_conformance.records import Case, ErrorCase


def _images(draw: Draw, channels: int, height: int = 5, width: int = 7) -> Array:
    return draw.floats(draw.count(), channels, height + draw.rows % 2, width + draw.rows % 3)


def _two(value: Any) -> Any:
    return value if isinstance(value, tuple) else (value, value)


def _places(
    extents: Any, size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, ceil: Any = False
) -> list[list[range]]:
    """For each axis, the places that each window covers, whether inside the image or not."""
    axes = []
    for extent, length, step, pads, gap in zip(
        extents, *map(_two, (size, stride, padding, dilation)), strict=True
    ):
        reach = (length - 1) * gap + 1
        if pads == "same":
            total = max((math.ceil(extent / step) - 1) * step + reach - extent, 0)
            pads = total // 2, total - total // 2
        before, after = _two(pads)
        starts = list(range(-before, extent + after - reach + 1, step))
        if ceil and starts[-1] + reach < extent + after and starts[-1] + step < extent:
            starts.append(starts[-1] + step)
        axes.append([range(start, start + reach, gap) for start in starts])
    return axes


def _taps(extents: Any, down: list[range], across: list[range]) -> Any:
    """(window, place in the window, pixel) for every pixel that a window covers."""
    for row, column in np.ndindex(len(down), len(across)):
        for at in np.ndindex(len(down[row]), len(across[column])):
            pixel = down[row][at[0]], across[column][at[1]]
            if 0 <= pixel[0] < extents[0] and 0 <= pixel[1] < extents[1]:
                yield (..., row, column), (..., *at), (..., *pixel)


def _ungrouped(weight: Array, groups: int) -> Array:
    rows, columns = len(weight) // groups, weight.shape[1]
    whole = np.zeros((len(weight), columns * groups, *weight.shape[2:]))
    for row in range(len(weight)):
        whole[row, row // rows * columns :][:columns] = weight[row]
    return whole


def _conv2d(x: Array, weight: Array, bias: Any = 0, groups: int = 1, **options: Any) -> Array:
    down, across = _places(x.shape[2:], weight.shape[2:], **options)
    weight, y = _ungrouped(weight, groups), np.zeros((len(x), len(weight), len(down), len(across)))
    for window, tap, pixel in _taps(x.shape[2:], down, across):
        y[window] += x[pixel] @ weight[tap].T
    return y + np.reshape(bias, (-1, 1, 1))


def _conv2d_transpose(
    y: Array, weight: Array, bias: Any, extents: Any, groups: int = 1, **options: Any
) -> Array:
    down, across = _places(extents, weight.shape[2:], **options)
    weight = _ungrouped(weight, groups)
    x = np.zeros((len(y), weight.shape[1], *extents))
    for window, tap, pixel in _taps(extents, down[: y.shape[2]], across[: y.shape[3]]):
        x[pixel] += y[window] @ weight[tap]
    return x + np.reshape(bias, (-1, 1, 1))


def _conv_case(name: str, inputs: Any, **options: Any) -> Case:
    return Case(
        name,
        inputs,
        lambda *xs: ops.conv2d(*xs, **options),
        keeping_lod(lambda *xs: _conv2d(*xs, **options)),
    )


def _reduce_windows(x: Array, mode: str, down: Any, across: Any, area: int = 0) -> Array:
    y = np.zeros((*x.shape[:2], len(down), len(across)))
    for row, column in np.ndindex(y.shape[2:]):
        rows, columns = (
            slice(max(each.start, 0), max(each.stop, 0)) for each in (down[row], across[column])
        )
        window = x[..., rows, columns]
        if count := math.prod(window.shape[2:]):
            total = window.max((2, 3)) if mode == "max" else window.sum((2, 3)) / (area or count)
            y[..., row, column] = total
    return y


def _pool2d(
    x: Array,
    mode: str,
    size: Any = None,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
) -> Array:
    size = size or x.shape[2:]
    down, across = _places(x.shape[2:], size, stride or size, padding, ceil=ceil_mode)
    return _reduce_windows(x, mode, down, across, area=0 if exclusive else math.prod(_two(size)))


def _adaptive_pool2d(x: Array, mode: str, output_size: Any) -> Array:
    down, across = (
        [range(at * extent // count, math.ceil((at + 1) * extent / count)) for at in range(count)]
        for extent, count in zip(x.shape[2:], _two(output_size), strict=True)
    )
    return _reduce_windows(x, mode, down, across)


def _pool_case(
    name: str, inputs: Any, *arguments: Any, gradient: bool = True, **options: Any
) -> Case:
    op: Callable[..., Any] = getattr(ops, name.partition("/")[0])
    reference: Any = _pool2d if op is ops.pool2d else _adaptive_pool2d
    return Case(
        name,
        inputs,
        lambda x: [op(x, mode, *arguments, **options) for mode in ("max", "mean")],
        keeping_lod(
            lambda x: [reference(x, mode, *arguments, **options) for mode in ("max", "mean")]
        ),
        gradient=gradient,
    )


def _special(x: Array) -> Array:
    x[:, 0], x[:, 1, 2, 2] = -np.inf, np.nan
    return x


def _im2sequence(x: Any, sizes: Any = None, *, size: Any, **options: Any) -> Packed:
    images, rows, lengths = rows_of(x), [], []
    for number, image in enumerate(images):
        extents = image.shape[1:] if sizes is None else sizes[number]
        down, across = _places(extents, size, **options)
        patches = np.zeros((len(down), len(across), len(image), *size))
        for window, tap, pixel in _taps(extents, down, across):
            patches[window[1:]][tap] = image[pixel]
        lengths.append(len(down) * len(across))
        rows += [patch.ravel() for row in patches for patch in row]
    outer = x.lengths if isinstance(x, Packed) else []
    return Packed(stacked(rows, (images.shape[1] * math.prod(size),)), [*outer, lengths])


def _patch_case(name: str, inputs: Any, **options: Any) -> Case:
    return Case(
        name,
        inputs,
        lambda x, sizes=None: ops.im2sequence(x, sizes=sizes, **options),
        lambda *xs: _im2sequence(*xs, **options),
    )


def _statistics(x: Any, axis: int = 1) -> list[Array]:
    rows = np.moveaxis(rows_of(x), axis, -1).reshape(-1, rows_of(x).shape[axis])
    return [rows.mean(0), rows.var(0)] if len(rows) else [np.zeros(rows.shape[1])] * 2


def _batch_norm(
    x: Any, weight: Any = 1, bias: Any = 0, *statistics: Array, axis: int = 1, epsilon: float = 1e-5
) -> Any:
    mean, variance = statistics or _statistics(x, axis)
    y = (np.moveaxis(rows_of(x), axis, -1) - mean) / np.sqrt(variance + epsilon) * weight + bias
    return with_values(x, np.moveaxis(y, -1, axis))


_X = np.ones((2, 3, 4, 5), np.float32)

CASES = [
    _conv_case("conv2d", lambda d: (_images(d, 3), d.floats(4, 3, 3, 3), d.floats(4)), padding=1),
    _conv_case(
        "conv2d/strided_dilated_and_lopsided",
        lambda d: (_images(d, 2, 6, 37), d.floats(19, 2, 2, 3)),
        stride=(3, 2),
        padding=((0, 2), (3, 1)),
        dilation=(2, 3),
    ),
    _conv_case(
        "conv2d/groups_and_same_padding",
        lambda d: (_images(d, 6), d.floats(4, 3, 4, 3), d.floats(4)),
        stride=2,
        padding="same",
        groups=2,
    ),
    _conv_case(
        "conv2d/depthwise",
        lambda d: (_images(d, 5, 3, 20), d.floats(10, 1, 3, 3), d.floats(10)),
        padding=(1, 4),
        groups=5,
    ),
    _conv_case(
        "conv2d/one_pixel_window_on_frames",
        lambda d: (d.sequences(19, 2, 3, depth=2), d.floats(7, 19, 1, 1), d.floats(7)),
    ),
    _conv_case(
        "conv2d/many_channels", lambda d: (_images(d, 37, 3, 3), d.floats(67, 37, 3, 3, scale=0.1))
    ),
    Case(
        "conv2d_transpose",
        lambda d: (_images(d, 4, 2, 3), d.floats(4, 3, 3, 2), d.floats(6)),
        lambda *xs: ops.conv2d_transpose(
            *xs, stride=(2, 3), padding=(1, 0), dilation=(1, 2), groups=2, output_padding=(1, 2)
        ),
        lambda y, weight, bias: _conv2d_transpose(
            *(y, weight, bias, (2 * y.shape[2], 3 * y.shape[3] + 2)),
            groups=2,
            stride=(2, 3),
            padding=(1, 0),
            dilation=(1, 2),
        ),
    ),
    Case(
        "conv2d_transpose/same_padding",
        lambda d: (_images(d, 2, 2, 3), d.floats(2, 3, 5, 2)),
        lambda *xs: ops.conv2d_transpose(*xs, stride=(2, 3), padding="same"),
        lambda y, weight: _conv2d_transpose(
            y, weight, 0, (2 * y.shape[2], 3 * y.shape[3]), stride=(2, 3), padding="same"
        ),
    ),
    _pool_case("pool2d", lambda d: _images(d, 3), 2),
    _pool_case(
        "pool2d/overlapping_with_ceil_mode",
        lambda d: _images(d, 2),
        (3, 2),
        stride=2,
        padding=1,
        ceil_mode=True,
    ),
    _pool_case(
        "pool2d/padding_counts", lambda d: _images(d, 2), 3, padding="same", exclusive=False
    ),
    _pool_case(
        "pool2d/windows_of_padding_alone",
        lambda d: d.sequences(2, 3, 3),
        (2, 4),
        stride=1,
        padding=((2, 0), (1, 5)),
    ),
    _pool_case("pool2d/whole_image", lambda d: _images(d, 3)),
    _pool_case(
        "pool2d/nan_and_infinity", lambda d: _special(_images(d, 2)), 2, padding=1, gradient=False
    ),
    _pool_case("adaptive_pool2d", lambda d: _images(d, 2), (2, 3)),
    _pool_case("adaptive_pool2d/enlarging", lambda d: _images(d, 2, 1, 2), 5),
    _patch_case("im2sequence", lambda d: _images(d, 2), size=(3, 2), stride=(2, 1), padding=1),
    _patch_case("im2sequence/columns_of_frames", lambda d: d.sequences(3, 4, 5), size=(4, 1)),
    _patch_case(
        "im2sequence/own_sizes",
        lambda d: (_images(d, 2), d.integers(0, 6, d.count(), 2)),
        size=(2, 3),
        stride=(1, 2),
        padding=((0, 1), (1, 1)),
    ),
    Case(
        "batch_norm",
        lambda d: (_images(d, 3) + 2, d.floats(3), d.floats(3)),
        lambda *xs: ops.batch_norm(*xs)[0],
        _batch_norm,
    ),
    Case(
        "batch_norm/rows_without_weights",
        lambda d: d.sequences(19),
        lambda x: ops.batch_norm(x, epsilon=0.1)[0],
        lambda x: _batch_norm(x, epsilon=0.1),
    ),
    Case(
        "batch_norm/channels_last",
        lambda d: (d.floats(d.count(), 2, 3, 5), d.floats(5)),
        lambda *xs: ops.batch_norm(*xs, axis=-1)[0],
        lambda *xs: _batch_norm(*xs, axis=-1),
    ),
    Case(
        "batch_norm/statistics_far_from_zero",
        lambda d: (_images(d, 3) * 64).round() / 64 + 1024,
        lambda x: ops.batch_norm(x)[1],
        _statistics,
        gradient=False,
    ),
    Case(
        "batch_norm/given_statistics",
        lambda d: (_images(d, 3), *(d.floats(3) for _ in range(3)), d.floats(3, positive=True)),
        lambda x, weight, bias, *given: ops.batch_norm(x, weight, bias, statistics=given)[0],
        _batch_norm,
    ),
    ErrorCase(
        "conv2d/channels_last",
        (_X, np.ones((2, 5, 1, 1), np.float32)),
        lambda *xs: ops.conv2d(*xs),
        ShapeError,
        "conv2d: ... takes images of 5 channels.",
    ),
    ErrorCase(
        "conv2d/image_too_small",
        (_X, np.ones((2, 3, 3, 3), np.float32)),
        lambda *xs: ops.conv2d(*xs, dilation=2),
        ShapeError,
        "images of 4 by 5 are too small for a window of 5 by 5.",
    ),
    ErrorCase(
        "conv2d/four_paddings",
        (_X, np.ones((2, 3, 3, 3), np.float32)),
        lambda *xs: ops.conv2d(*xs, padding=[1, 0, 1, 0]),
        ArgumentError,
        "conv2d: padding is a list of 4.",
    ),
    ErrorCase(
        "pool2d/no_channel_axis",
        (_X[:, 0],),
        lambda x: ops.pool2d(x, "max", 2),
        ShapeError,
        "pool2d: ... but [batch, channels, height, width] is needed.",
    ),
    ErrorCase(
        "im2sequence/size_beyond_the_image",
        (_X, np.array([[4, 5], [4, 10]])),
        lambda x, sizes: ops.im2sequence(x, (4, 1), sizes=sizes),
        IndexRangeError,
        "im2sequence: the size of image 1 is given as 4 by 10, but the images are 4 by 5.",
    ),
    ErrorCase(
        "batch_norm/other_channels",
        (_X, np.ones(5, np.float32)),
        lambda *xs: ops.batch_norm(*xs),
        ShapeError,
        "batch_norm: ... but the weight (5,).",
    ),
]
