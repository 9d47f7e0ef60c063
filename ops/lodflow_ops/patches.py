"""Cutting images into patches.

Window i of an axis starts at `i * stride - before`, and whatever lies outside an image is zero.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core.errors import ArgumentError, IndexRangeError, api
from lodflow_core.host import host_op, index_maps, product
from lodflow_core.ir import Dim, Scalar, Shape, Symbol, SymbolicLoD, compound
from lodflow_core.lod import Index, LoD, frozen, offsets_of
from lodflow_core.primitives import (
    cast,
    iota,
    pad,
    replaced,
    require_integer,
    require_shape,
    reshaped,
    scatter_add,
    take,
    take_rows,
    to_host,
    transpose,
    where,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.windows import (
    Pair,
    Span,
    as_padding,
    as_pair,
    images_input,
    require_room,
    spans_on,
)


@compound("unfold")
def unfolded(x: Tensor, *sizes: Dim, stride: Pair, dilation: Pair, before: Pair) -> Tensor:
    """x [N, C, H, W] and sizes (kh, kw, rows, columns) give [C, kh, kw, N, rows, columns]."""
    return Tensor.spec(x.dtype, (x.shape[1], *sizes[:2], x.shape[0], *sizes[2:]))


@compound("fold")
def folded(patches: Tensor, *image_size: Dim, stride: Pair, dilation: Pair, before: Pair) -> Tensor:
    """The transpose of `unfold`: patches added up into images of extents (H, W)."""
    return Tensor.spec(patches.dtype, (patches.shape[3], patches.shape[0], *image_size))


unfolded.gradient(lambda g, y, x, *sizes, **steps: lambda: folded(g, *x.shape[2:], **steps))
folded.gradient(
    lambda g, y, x, *image_size, **steps: lambda: unfolded(g, *x.shape[1:3], *x.shape[4:], **steps)
)


def _pixels(image_size: Shape, sizes: Shape, stride: Pair, dilation: Pair, before: Pair) -> Tensor:
    """[kh, kw, rows, columns]: the flat pixel at each place of each window; -1 outside."""

    def along(axis: int) -> Tensor:
        offsets = iota(sizes[axis]) * dilation[axis] - before[axis]
        starts = iota(sizes[2 + axis]) * stride[axis]
        ones: Shape = (1, 1, 1, 1)
        offsets = reshaped(offsets, replaced(ones, axis, sizes[axis]))
        return offsets + reshaped(starts, replaced(ones, 2 + axis, sizes[2 + axis]))

    down, across = along(0), along(1)
    inside = ((down >= 0) & (down < image_size[0])) & ((across >= 0) & (across < image_size[1]))
    return where(inside, down * image_size[1] + across, -1)


@unfolded.decomposition
def _take_pixels(x: Tensor, *sizes: Dim, **steps: Pair) -> Tensor:
    batch, channels, height, width = x.shape
    planes = reshaped(transpose(x, (2, 3, 1, 0)), (height * width, channels, batch))
    return transpose(take(planes, _pixels((height, width), sizes, **steps)), (4, 0, 1, 5, 2, 3))


@folded.decomposition
def _add_pixels(patches: Tensor, *image_size: Dim, **steps: Pair) -> Tensor:
    channels, batch = patches.shape[0], patches.shape[3]
    sizes = (*patches.shape[1:3], *patches.shape[4:])
    count = product(sizes)
    rows = reshaped(transpose(patches, (1, 2, 4, 5, 0, 3)), (count, channels, batch))
    pixels = reshaped(_pixels(image_size, sizes, **steps), (count,))
    planes = reshaped(
        scatter_add(rows, pixels, product(image_size)), (*image_size, channels, batch)
    )
    return transpose(planes, (3, 2, 0, 1))


def static_steps(x: Tensor, spans: list[Span]) -> tuple[Tensor, dict[str, Any]]:
    """Returns `x` and the static attributes: stride, dilation and leading padding.

    Padding that depends on a traced size cannot be an attribute, so it is applied to `x`.
    """
    for axis, span in enumerate(spans, 2):
        if isinstance(span.before, Scalar):
            x = pad(x, span.before, span.length + span.before, axis=axis)
    return x, {
        "stride": tuple(span.stride for span in spans),
        "dilation": tuple(span.dilation for span in spans),
        "before": tuple(0 if isinstance(span.before, Scalar) else span.before for span in spans),
    }


def _patches(op_name: str, x: Tensor, spans: list[Span]) -> Tensor:
    down, across = spans
    require_room(op_name, x, down, across)
    x, steps = static_steps(x, spans)
    return unfolded(x, down.size, across.size, down.windows, across.windows, **steps)


def unfold(x: Any, size: Any, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Tensor:
    """The windows of `conv2d` as columns: [N, C, H, W] to [N, C * kh * kw, windows]."""
    op_name = "unfold"
    x = images_input(op_name, x)
    spans = spans_on(op_name, x, as_pair(op_name, "size", size), stride, padding, dilation)
    patches = _patches(op_name, x, spans)
    shape = (x.shape[0], product(patches.shape[:3]), product(patches.shape[4:]))
    return reshaped(transpose(patches, (3, 0, 1, 2, 4, 5)), shape, x.lod)


@host_op("equal_sequences", lambda count, length: SymbolicLoD(1))
def equal_sequences(count: int, length: int) -> LoD:
    """The LoD of `count` sequences that each have `length` rows."""
    return LoD._trusted([np.arange(count + 1) * length], None)


@host_op("windows_within", lambda *inputs: (Symbol(), SymbolicLoD(1)))
def _windows_within(
    sizes: Index, stride: Pair, height: int, width: int, *slacks: int
) -> tuple[Index, LoD]:
    """The indices and the LoD of the windows that lie within each image's own size."""
    image_size = np.array([height, width])
    wrong = ((sizes < 0) | (sizes > image_size)).any(1)
    if wrong.any():
        at = int(np.argmax(wrong))
        raise IndexRangeError(
            f"im2sequence: the size of image {at} is given as {sizes[at, 0]} by {sizes[at, 1]}, "
            f"but the images are {height} by {width}.",
            fix="give each image's (height, width) at this layer, after any strides before it.",
        )
    rows, columns = np.array(slacks) // stride + 1
    counts = np.maximum((slacks - (image_size - sizes)) // stride + 1, 0)
    is_kept = (np.arange(rows) < counts[:, :1])[:, :, None] & (np.arange(columns) < counts[:, 1:])[
        :, None
    ]
    return frozen(np.flatnonzero(is_kept)), LoD._trusted([offsets_of(counts.prod(1))], None)


def patch_sequences(op_name: str, x: Tensor, spans: list[Span], sizes: Tensor | None) -> Tensor:
    """`im2sequence`, in which a window may read pixels beyond its image's own size."""
    patches = _patches(op_name, x, spans)
    shape = product(patches.shape[3:]), product(patches.shape[:3])
    rows = reshaped(transpose(patches, (3, 4, 5, 0, 1, 2)), shape)
    if sizes is None:
        return view(rows, shape, equal_sequences(x.shape[0], product(patches.shape[4:])))
    stride, slacks = tuple(span.stride for span in spans), (span.slack for span in spans)
    given = to_host(cast(sizes, "int64"))
    return take_rows(rows, *_windows_within(given, stride, *x.shape[2:], *slacks))


@api
def im2sequence(
    x: Any, size: Any, *, stride: Any = 1, padding: Any = 0, sizes: Any = None
) -> Tensor:
    """Each image of `x` [N, C, H, W] as a sequence of its windows: [windows, C * kh * kw].

    Windows of `size` (kh, kw) lie as in `conv2d` and are read row by row, so `size=(H, 1)` gives
    the columns of a line of text. For images that were filled up to one size, `sizes` [N, 2] is
    each one's own height and width. A LoD over the images stays as the outer levels.
    """
    op_name = "im2sequence"
    x = images_input(op_name, x)
    spans = spans_on(op_name, x, as_pair(op_name, "size", size), stride, padding)
    if sizes is not None:
        if as_padding(op_name, padding) == "same" and any(span.stride > 1 for span in spans):
            raise ArgumentError(
                f"{op_name}: with a stride, padding='same' would differ from image to image.",
                fix="give the padding in numbers.",
            )
        sizes = require_integer(op_name, sizes, "sizes", dense=True).values
        fix = "give one (height, width) for each image."
        require_shape(op_name, "sizes", sizes, (x.shape[0], 2), fix)
        sizes = view(sizes, (x.shape[0], 2), None)
        # without padding, no window leaves its image
        if as_padding(op_name, padding) != ((0, 0), (0, 0)):
            heights, widths = (reshaped(sizes[:, at], (x.shape[0], 1, 1, 1)) for at in (0, 1))
            is_own = (iota(x.shape[2])[:, None] < heights) & (iota(x.shape[3]) < widths)
            x = where(is_own, x, 0)
    rows = patch_sequences(op_name, x, spans, sizes)
    lod = rows.lod if x.lod is None else index_maps.nested_lods(x.lod, rows.lod)
    return view(rows, rows.shape, lod)
