"""Rotary position embeddings."""

from __future__ import annotations

from typing import Any

from lodflow_core import dtypes
from lodflow_core.base import flag
from lodflow_core.errors import ShapeError, api
from lodflow_core.host import merge_lods, require, size_max
from lodflow_core.ir import compound
from lodflow_core.primitives import (
    cast,
    concat,
    cos,
    narrow,
    require_float,
    require_integer,
    require_rank,
    require_shape,
    reshaped,
    sin,
    subject,
    sum,
    wide_decomposition,
    widened,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import keep, view


@compound("rotary")
def _rotary(x: Tensor, positions: Tensor, frequencies: Tensor, *, interleaved: bool) -> Tensor:
    """x [rows, heads * 2 * pairs], positions [rows], and float32 or float64 frequencies [pairs]."""
    return x.clone(keep)


def _pair_axis(interleaved: bool) -> int:
    return 3 if interleaved else 2


def _halves(x: Tensor, pairs: Any, interleaved: bool) -> list[Tensor]:
    """The first and the second element of every pair, each with size 1 at `_pair_axis`."""
    head = (pairs, 2) if interleaved else (2, pairs)
    x = reshaped(x, (x.shape[0], x.shape[1] // (2 * pairs), *head))
    return [narrow(x, at, 1, axis=_pair_axis(interleaved)) for at in (0, 1)]


def _column(positions: Tensor, like: Tensor) -> Tensor:
    return reshaped(cast(positions, like.dtype), (positions.shape[0], 1))


@wide_decomposition(_rotary)
def _rotate(x: Tensor, positions: Tensor, frequencies: Tensor, *, interleaved: bool) -> Tensor:
    first, second = _halves(x, frequencies.shape[0], interleaved)
    angles = cast(_column(positions, frequencies) * frequencies, x.dtype)
    angles = reshaped(angles, (x.shape[0], 1, *first.shape[2:]))
    cosine, sine = cos(angles), sin(angles)
    turned = [first * cosine - second * sine, second * cosine + first * sine]
    return reshaped(concat(turned, _pair_axis(interleaved)), x.shape)


@_rotary.gradient
def _rotary_gradient(
    g: Tensor, y: Tensor, x: Tensor, positions: Tensor, frequencies: Tensor, *, interleaved: bool
) -> Any:
    def for_frequencies() -> Tensor:
        (pairs,) = frequencies.shape
        (g1, g2), (y1, y2) = (_halves(widened(each), pairs, interleaved) for each in (g, y))
        slopes = reshaped(sum(g2 * y1 - g1 * y2, 1), (x.shape[0], pairs))
        return cast(sum(slopes * _column(positions, slopes), 0), frequencies.dtype)

    return (
        lambda: _rotary(g, positions, -frequencies, interleaved=interleaved),
        None,
        for_frequencies,
    )


@api
def rotary(x: Any, positions: Any, frequencies: Any, *, interleaved: bool = False) -> Tensor:
    """Turn pairs of elements in each head of `x` [rows, heads * head_width] by their position.

    `positions` is integer [rows], such as `sequence_positions(x)`, and `frequencies` is
    [head_width / 2]. Pair i is elements i and i + head_width / 2, as in Llama, or 2i and 2i + 1 if
    `interleaved`. Its angle is `position * frequencies[i]`, a float32 product unless both `x` and
    `frequencies` are float64.
    """
    op_name = "rotary"
    x = require_float(op_name, x)
    positions = require_integer(op_name, positions, "the positions")
    frequencies = require_float(op_name, frequencies, "the frequencies")
    require_rank(op_name, "the input", x, "rows", "heads * head_width")
    require_rank(op_name, "the array of frequencies", frequencies, "head_width / 2")
    fix = "give one position for each row, such as ops.sequence_positions(x)."
    merge_lods(op_name, x.lod, positions.lod)
    require_shape(op_name, "the array of positions", positions, x.shape[:1], fix)
    head_width = 2 * frequencies.shape[0]
    require(
        (head_width > 0) & (x.shape[1] % size_max(head_width, 1) == 0),
        lambda: ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, whose rows are not heads of "
            f"{head_width} elements.",
            fix="give one frequency for each pair of elements in a head: head_width / 2.",
        ),
    )
    if frequencies.dtype != dtypes.FLOAT32 and not x.dtype == frequencies.dtype == dtypes.FLOAT64:
        frequencies = cast(frequencies, dtypes.FLOAT32)
    return _rotary(
        x,
        view(positions, x.shape[:1], None),
        view(frequencies, frequencies.shape, None),
        interleaved=flag(op_name, "interleaved", interleaved),
    )
