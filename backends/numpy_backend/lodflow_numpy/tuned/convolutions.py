"""Convolutions of images: patches, and products of a few images' patches at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow_core.compiler import Tensor
from lodflow_numpy.tuned import arrays, gemm, threads
from lodflow_numpy.tuned.arrays import Array, Shape
from lodflow_numpy.tuned.jit.compiler import Loop, inlined
from lodflow_numpy.tuned.jit.extension import Floats, lanes
from lodflow_numpy.tuned.jit.rows import clear
from lodflow_numpy.tuned.jit.vectors import lane_sum, load, splat, store
from lodflow_numpy.tuned.table import KERNELS, is_float

Pair = tuple[int, int]

# A chunk has as many images as keep its patches in the cache, but enough for a wide product.
_PATCH_BYTES = 1 << 19
_MIN_WINDOWS = 384
# The weight's gradient is summed in this many blocks of images, so threads do not change it.
_BLOCKS = 4
_IMAGES, _WEIGHT, _OUTPUTS = range(3)


@inlined
def _inside(first: int, stride: int, length: int, count: int) -> tuple[int, int]:
    """The span of the `count` places `first + i * stride` that lie within `length`."""
    low = min(max(-(first // stride), 0), count)
    return low, max(min(-((first - length) // stride), count), low)


# fmt: off
@Loop
def _unfold(
    begin: int, end: int, channels: int, batch: int, height: int, width: int, tall: int, wide: int,
    rows: int, columns: int, stride_y: int, stride_x: int, dil_y: int, dil_x: int, top: int,
    left: int, x: Floats, out: Floats,
) -> None:
    for tap in range(begin * tall * wide, end * tall * wide):
        channel, first_y = tap // (tall * wide), tap // wide % tall * dil_y - top
        first_x = tap % wide * dil_x - left
        low, high = _inside(first_x, stride_x, width, columns)
        for image in range(batch):
            plane = x + (image * channels + channel) * height * width
            for row in range(rows):
                y = first_y + row * stride_y
                target = out + ((tap * batch + image) * rows + row) * columns
                if not 0 <= y < height:
                    clear(target, columns)
                    continue
                source = plane + (y * width + first_x)
                clear(target, low)
                if stride_x == 1:
                    for at in range(low, high, lanes(x)):
                        store(target + at, high - at, load(source + at, high - at))
                else:
                    for at in range(low, high):
                        target[at] = source[at * stride_x]
                clear(target + high, columns - high)


@Loop
def _fold(
    begin: int, end: int, channels: int, batch: int, height: int, width: int, tall: int, wide: int,
    rows: int, columns: int, stride_y: int, stride_x: int, dil_y: int, dil_x: int, top: int,
    left: int, patches: Floats, out: Floats,
) -> None:
    for channel in range(begin, end):
        for image in range(batch):
            clear(out + (image * channels + channel) * height * width, height * width)
        for tap in range(channel * tall * wide, (channel + 1) * tall * wide):
            first_y, first_x = tap // wide % tall * dil_y - top, tap % wide * dil_x - left
            low, high = _inside(first_x, stride_x, width, columns)
            low_row, high_row = _inside(first_y, stride_y, height, rows)
            for image in range(batch):
                plane = out + (image * channels + channel) * height * width
                for row in range(low_row, high_row):
                    source = patches + ((tap * batch + image) * rows + row) * columns
                    target = plane + ((first_y + row * stride_y) * width + first_x)
                    if stride_x == 1:
                        for at in range(low, high, lanes(out)):
                            total = load(target + at, high - at) + load(source + at, high - at)
                            store(target + at, high - at, total)
                    else:
                        for at in range(low, high):
                            target[at * stride_x] += source[at]


@Loop
def _depthwise(
    begin: int, end: int, channels: int, batch: int, height: int, width: int, tall: int, wide: int,
    rows: int, columns: int, stride_y: int, stride_x: int, dil_y: int, dil_x: int, top: int,
    left: int, multiplier: int, wanted: int, x: Floats, weight: Floats, y: Floats,
) -> None:
    """A depthwise convolution or one of its gradients, with `multiplier` outputs a channel.

    `wanted` selects which of `x`, `weight` and `y` is accumulated from the other two.
    """
    for number in range(begin * multiplier * batch, end * multiplier * batch):
        output, image = number // batch, number % batch
        plane = x + (image * channels + output // multiplier) * height * width
        result = y + (image * channels * multiplier + output) * rows * columns
        for tap in range(tall * wide):
            first_y, first_x = tap // wide * dil_y - top, tap % wide * dil_x - left
            low, high = _inside(first_x, stride_x, width, columns)
            low_row, high_row = _inside(first_y, stride_y, height, rows)
            factor, sums, total = weight[output * tall * wide + tap], splat(x, 0.0), 0.0
            for row in range(low_row, high_row):
                pixels = plane + ((first_y + row * stride_y) * width + first_x)
                line = result + row * columns
                for at in range(low, high if stride_x == 1 else low, lanes(x)):
                    ours, theirs = load(pixels + at, high - at), load(line + at, high - at)
                    if wanted == _OUTPUTS:
                        store(line + at, high - at, theirs + ours * factor)
                    elif wanted == _IMAGES:
                        store(pixels + at, high - at, ours + theirs * factor)
                    else:
                        sums += ours * theirs
                for at in range(low, low if stride_x == 1 else high):
                    if wanted == _OUTPUTS:
                        line[at] += pixels[at * stride_x] * factor
                    elif wanted == _IMAGES:
                        pixels[at * stride_x] += line[at] * factor
                    else:
                        total += pixels[at * stride_x] * line[at]
            if wanted == _WEIGHT:
                weight[output * tall * wide + tap] += total + lane_sum(sums)
# fmt: on


def _by_plane(
    wanted: int, x: Array, weight: Array, y: Array, *, stride: Pair, dilation: Pair, before: Pair
) -> Array:
    """Run `_depthwise`, and return the array that it added to."""
    (batch, channels, *image_size), sizes = x.shape, (*weight.shape[2:], *y.shape[2:])
    multiplier = len(weight) // max(channels, 1)
    shapes = (
        x.shape,
        (channels * multiplier, 1, *sizes[:2]),
        (batch, channels * multiplier, *sizes[2:]),
    )
    operands = list(map(arrays.dense, (x, weight, y), [x.dtype] * 3, shapes))
    threads.run_range(
        *(_depthwise[x.dtype], channels, y.size * sizes[0] * sizes[1] * threads.STREAMED // 2),
        *(
            channels,
            batch,
            *image_size,
            *sizes,
            *stride,
            *dilation,
            *before,
            multiplier,
            wanted,
            *operands,
        ),
    )
    return operands[wanted]


def _move(
    loop: Loop, source: Array, out: Array, *, stride: Pair, dilation: Pair, before: Pair
) -> Array:
    """Run `_unfold` or `_fold`. One array holds images, and the other their patches."""
    images, patches = sorted((source, out), key=np.ndim)
    (batch, channels, *image_size), sizes = images.shape, (*patches.shape[1:3], *patches.shape[4:])
    threads.run_range(
        *(loop[out.dtype], channels, patches.size * threads.STREAMED),
        *(channels, batch, *image_size, *sizes, *stride, *dilation, *before),
        *(arrays.dense(source, out.dtype), out),
    )
    return out


@KERNELS.add("unfold", accepts=is_float)
def unfold(x: Array, *sizes: int, **steps: Pair) -> Array:
    out = arrays.empty((x.shape[1], *sizes[:2], len(x), *sizes[2:]), x.dtype)
    return _move(_unfold, x, out, **steps)


@KERNELS.add("fold", accepts=is_float)
def fold(patches: Array, *image_size: int, **steps: Pair) -> Array:
    out = arrays.empty((patches.shape[3], len(patches), *image_size), patches.dtype)
    return _move(_fold, patches, out, **steps)


def _is_tuned(first: Tensor, weight: Tensor, *rest: Any, groups: int, **steps: Pair) -> bool:
    """Accept one group or depthwise. The decomposition gives other group counts to BLAS."""
    return is_float(first) and (
        groups == 1 or (isinstance(weight.shape[1], int) and weight.shape[1] == 1)
    )


def _matrix(x: Array, row_axes: int) -> Array:
    return x.reshape(math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:]))


def _by_channel(y: Array) -> Array:
    """[N, O, rows, columns] as [O, N * rows * columns]; for one image, without a copy."""
    return _matrix(y.swapaxes(0, 1), 1)


def _chunks(y_shape: Shape, weight_shape: Shape, dtype: np.dtype) -> list[slice]:
    windows, depth = max(math.prod(y_shape[2:]), 1), max(math.prod(weight_shape[1:]), 1)
    size = max(_PATCH_BYTES // (windows * depth * dtype.itemsize), -(-_MIN_WINDOWS // windows))
    return [slice(first, first + size) for first in range(0, y_shape[0], size)]


def _run(task: Callable[[int], None], parts: int, y_shape: Shape, weight_shape: Shape) -> None:
    work = math.prod(y_shape) * math.prod(weight_shape[1:])
    threads.run_parts(task, parts, threads.count_for(work, parts))


@KERNELS.add("conv2d", accepts=_is_tuned)
def conv2d(
    x: Array, weight: Array, bias: Array | None, *windows: int, groups: int, **steps: Pair
) -> Array:
    out = arrays.empty((len(x), len(weight), *windows), x.dtype)
    bias = arrays.optional(bias, x.dtype, (len(weight),))
    if groups > 1:
        out[...] = 0 if bias is None else bias[:, None, None]
        return _by_plane(_OUTPUTS, x, weight, out, **steps)
    filters, chunks = _matrix(weight, 1), _chunks(out.shape, weight.shape, x.dtype)

    def convolve(part: int) -> None:
        target = out[chunks[part]].swapaxes(0, 1)
        patches = _matrix(unfold(x[chunks[part]], *weight.shape[2:], *windows, **steps), 3)
        if target.shape[1] == 1:
            gemm.multiply(filters, patches, out=_matrix(target, 1))
        else:
            target[...] = gemm.multiply(filters, patches).reshape(target.shape)
        if bias is not None:
            with np.errstate(all="ignore"):  # errstate is per thread
                target += bias[:, None, None, None]

    _run(convolve, len(chunks), out.shape, weight.shape)
    return out


@KERNELS.add("conv2d_transpose", accepts=_is_tuned)
def conv2d_transpose(
    y: Array, weight: Array, *image_size: int, groups: int, **steps: Pair
) -> Array:
    if groups > 1:
        images = arrays.zeros((len(y), groups, *image_size), y.dtype)
        return _by_plane(_IMAGES, images, weight, y, **steps)
    out = arrays.empty((len(y), weight.shape[1], *image_size), y.dtype)
    filters, chunks = _matrix(weight, 1).T, _chunks(y.shape, weight.shape, y.dtype)

    def spread(part: int) -> None:
        some = y[chunks[part]]
        patches = gemm.multiply(filters, _by_channel(some))
        patches = patches.reshape(*weight.shape[1:], len(some), *y.shape[2:])
        _move(_fold, patches, out[chunks[part]], **steps)

    _run(spread, len(chunks), y.shape, weight.shape)
    return out


@KERNELS.add("conv2d_weight_backward", accepts=lambda x, *rest, **attrs: _is_tuned(*rest, **attrs))
def conv2d_weight_backward(
    x: Array, y: Array, weight: Array, *, groups: int, **steps: Pair
) -> Array:
    shape = weight.shape
    if len(x) != len(y):
        raise ValueError(f"A kernel was given {len(x)} images and the gradients of {len(y)}.")
    if groups > 1:
        return _by_plane(_WEIGHT, x, arrays.zeros(shape, x.dtype), y, **steps)
    chunks = _chunks(y.shape, shape, x.dtype)
    blocks = min(len(chunks), _BLOCKS)
    sums = arrays.zeros((blocks, math.prod(shape[1:]), shape[0]), x.dtype)

    def correlate(block: int) -> None:
        for chunk in chunks[block::blocks]:
            patches = _matrix(unfold(x[chunk], *shape[2:], *y.shape[2:], **steps), 3)
            with np.errstate(all="ignore"):
                sums[block] += gemm.multiply(patches, _by_channel(y[chunk]).T)

    _run(correlate, blocks, y.shape, shape)
    return arrays.dense(sums.sum(0).T, x.dtype).reshape(shape)
