"""Where the windows of a convolution or a pooling lie on images [N, C, H, W]."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lodflow_core.base import one_of, whole_number
from lodflow_core.errors import ArgumentError, ShapeError
from lodflow_core.host import require, size_max
from lodflow_core.ir import Dim
from lodflow_core.primitives import require_float, subject
from lodflow_core.tensor import Tensor

Pair = tuple[int, int]
Padding = tuple[Pair, Pair] | str


class Span(NamedTuple):
    """The windows along one axis. Window i starts at `i * stride - before`."""

    length: Dim  # of the image
    size: Dim
    stride: int
    dilation: int
    before: Dim
    after: Dim

    @property
    def reach(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    @property
    def slack(self) -> Dim:
        """How far a window can move on the padded image."""
        return self.length + (self.before + self.after - self.reach)

    @property
    def windows(self) -> Dim:
        return self.slack // self.stride + 1


def images_input(op_name: str, x: Any) -> Tensor:
    """`x` as a float tensor, checked to be [N, C, H, W]."""
    x = require_float(op_name, x)
    if x.ndim != 4:
        raise ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, but [batch, channels, height, "
            "width] is needed.",
            fix="add a channel axis with x[:, None], or a batch axis with x[None].",
        )
    return x


def two_of(op_name: str, name: str, value: Any) -> tuple[Any, Any]:
    """One value for both axes, or one for each."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, list | tuple):
        return value, value
    if len(value) != 2:
        raise ArgumentError(
            f"{op_name}: {name} is a list of {len(value)}.", fix="give one int, or (height, width)."
        )
    return value[0], value[1]


def as_pair(op_name: str, name: str, value: Any, least: int = 1) -> Pair:
    """An int or a pair of ints as (height, width), each at least `least`."""
    first, second = two_of(op_name, name, value)
    return whole_number(op_name, name, first, least), whole_number(op_name, name, second, least)


def as_padding(op_name: str, padding: Any) -> Padding:
    """((top, bottom), (left, right)), or "same"."""
    if isinstance(padding, str):
        if one_of(op_name, "padding", padding, ("same", "valid")) == "same":
            return padding
        padding = 0
    if isinstance(padding, list | tuple) and len(padding) != 2:
        raise ArgumentError(
            f"{op_name}: padding is a list of {len(padding)}.",
            fix="give one int, (height, width), ((top, bottom), (left, right)) or 'same'.",
        )
    down, across = two_of(op_name, "padding", padding)
    return as_pair(op_name, "padding", down, 0), as_pair(op_name, "padding", across, 0)


def _padded_to_same(span: Span) -> Span:
    total = span.reach - 1
    if span.stride > 1:
        total = size_max(total - (span.length - 1) % span.stride, 0)
    return span._replace(before=total // 2, after=total - total // 2)


def spans_on(
    op_name: str, x: Tensor, size: tuple[Dim, ...], stride: Any, padding: Any, dilation: Any = 1
) -> list[Span]:
    """Check the window arguments for `x`, and return the vertical and the horizontal span."""
    strides, dilations = as_pair(op_name, "stride", stride), as_pair(op_name, "dilation", dilation)
    pads, spans = as_padding(op_name, padding), []
    for axis in (0, 1):
        span = Span(x.shape[2 + axis], size[axis], strides[axis], dilations[axis], 0, 0)
        if isinstance(pads, str):
            spans.append(_padded_to_same(span))
        else:
            spans.append(span._replace(before=pads[axis][0], after=pads[axis][1]))
    return spans


def require_room(op_name: str, x: Tensor, down: Span, across: Span) -> None:
    """Require that at least one window fits the padded image."""
    require(
        (down.slack >= 0) & (across.slack >= 0),
        lambda: ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, and images of {down.length} by "
            f"{across.length} are too small for a window of {down.reach} by {across.reach}.",
            fix="use larger images, more padding or a smaller window; the last two axes are the "
            "height and the width.",
        ),
    )
