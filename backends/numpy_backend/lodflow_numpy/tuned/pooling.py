"""Pooling over windows of images, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import INT64, Array
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, Ints, is_given
from lodflow_numpy.tuned.jit.rows import clear
from lodflow_numpy.tuned.table import KERNELS, is_float

_PIXEL_WORK = 5 * threads.STREAMED


# fmt: off
@Loop
def _forward(
    begin: int, end: int, height: int, width: int, rows: int, columns: int, down: Ints,
    across: Ints, chosen: Ints, x: Floats, out: Floats,
) -> None:
    """Max pooling if `chosen` is given, which gets each maximum's index. Otherwise a sum."""
    for line in range(begin * rows, end * rows):
        plane = x + line // rows * height * width
        top, bottom = down[2 * (line % rows)], down[2 * (line % rows) + 1]
        for column in range(columns):
            place = line * columns + column
            left, right = across[2 * column], across[2 * column + 1]
            total, best = 0.0, top * width + left if top < bottom and left < right else -1
            if is_given(chosen) and best >= 0:
                highest, has_nan = plane[best], False
                for y in range(top, bottom):
                    for at in range(y * width + left, y * width + right):
                        is_higher = plane[at] > highest
                        best = at if is_higher else best
                        highest = plane[at] if is_higher else highest
                        has_nan |= plane[at] != plane[at]
                for y in range(bottom - 1, top - 1 if has_nan else bottom, -1):
                    for at in range(y * width + right - 1, y * width + left - 1, -1):
                        best = at if plane[at] != plane[at] else best
                total = plane[best]
            else:
                for y in range(top, bottom):
                    for at in range(y * width + left, y * width + right):
                        total += plane[at]
            out[place] = total
            if is_given(chosen):
                chosen[place] = best


@Loop
def _backward(
    begin: int, end: int, height: int, width: int, rows: int, columns: int, down: Ints,
    across: Ints, chosen: Ints, g: Floats, out: Floats,
) -> None:
    for number in range(begin, end):
        plane, first = out + number * height * width, number * rows * columns
        clear(plane, height * width)
        if is_given(chosen):
            for place in range(first, first + rows * columns):
                if chosen[place] >= 0:
                    plane[chosen[place]] += g[place]
            continue
        for row in range(rows):
            for y in range(down[2 * row], down[2 * row + 1]):
                for column in range(columns):
                    for at in range(across[2 * column], across[2 * column + 1]):
                        plane[y * width + at] += g[first + row * columns + column]
# fmt: on


def _bounds(places: Array, length: int) -> Array:
    """[windows, 2]: where each run of places starts and stops."""
    starts = places[:, 0].clip(0, length)
    stops = np.minimum(starts + (places >= 0).sum(1), length)
    return arrays.dense(np.stack([starts, stops], 1), INT64)


def _loop_arguments(x: Array, down: Array, across: Array) -> tuple[Any, ...]:
    """The output's shape, then the arguments of `run_range` that follow the loop."""
    batch, channels, height, width = x.shape
    return (
        (batch, channels, len(down), len(across)),
        *(batch * channels, x.size * _PIXEL_WORK, height, width, len(down), len(across)),
        *(_bounds(down, height), _bounds(across, width)),
    )


def _gradient(
    chosen: Array | None,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    mode: str,
) -> Any:
    x, (shape, *problem) = inputs[0], _loop_arguments(*inputs)
    g, out = arrays.dense(cotangents[0], x.dtype, shape), arrays.empty(x.shape, x.dtype)
    threads.run_range(_backward[x.dtype], *problem, arrays.optional(chosen, INT64, shape), g, out)
    return out, None, None


@KERNELS.add("pool2d", accepts=is_float, gradient=_gradient)
def pool2d(x: Array, down: Array, across: Array, *, mode: str, save: bool) -> Any:
    shape, *problem = _loop_arguments(x, down, across)
    out, chosen = (
        arrays.empty(shape, x.dtype),
        arrays.empty(shape, INT64) if mode == "max" else None,
    )
    threads.run_range(_forward[x.dtype], *problem, chosen, arrays.dense(x, x.dtype), out)
    return out, chosen
