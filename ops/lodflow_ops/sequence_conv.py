"""Convolution along sequences."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core.base import one_of, whole_number
from lodflow_core.dispatch import replayed
from lodflow_core.errors import ShapeError
from lodflow_core.host import host_op, index_maps, require, spans
from lodflow_core.ir import Symbol, SymbolicLoD, identical
from lodflow_core.lod import Index, LoD, frozen
from lodflow_core.primitives import (
    in_float32,
    index_tensor,
    multiply_matrices,
    require_float,
    require_rank,
    require_same_dtype,
    require_shape,
    reshaped,
    sequence_input,
    subject,
    sum,
    take,
    transpose,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.linear import checked_linear

Padding = str | int | tuple[int, int]


def padding_sizes(op_name: str, padding: Any, reach: Any) -> tuple[Any, Any]:
    """The zeros before and after a sequence, for a name, an int for both sides, or a pair."""
    if isinstance(padding, str):
        name = one_of(op_name, "padding", padding, ("same", "causal", "valid"))
        before = {"same": reach // 2, "causal": reach, "valid": 0}[name]
        return before, 0 if name == "valid" else reach - before
    is_pair = isinstance(padding, tuple | list) and len(padding) == 2
    before, after = padding if is_pair else (padding, padding)
    return whole_number(op_name, "padding", before), whole_number(op_name, "padding", after)


@host_op("strided_windows", lambda lod, *sizes: (Symbol(), SymbolicLoD(lod.depth)))
@index_maps.cached
def _strided_windows(
    lod: LoD, level: int, size: int, before: int, after: int, stride: int, dilation: int
) -> tuple[Index, LoD]:
    """The rows in each window, [windows, size], and the LoD of the windows."""
    offsets = lod.row_offsets(level)
    lengths = np.diff(offsets)
    counts = (lengths + before + after - (size - 1) * dilation - 1) // stride + 1
    counts = np.where(lengths > 0, np.maximum(counts, 0), 0)
    steps = spans(np.zeros_like(counts), counts)[1] * stride
    firsts, lengths = np.repeat(offsets[:-1], counts), np.repeat(lengths, counts)
    positions = steps[:, None] + (dilation * np.arange(size) - before)
    inside = (positions >= 0) & (positions < lengths[:, None])
    # Below `level`, a window belongs to the inner sequence of the row that it has stepped to.
    inner = np.searchsorted(firsts + np.minimum(steps, lengths - 1), lod.offsets[-1])
    index = np.where(inside, firsts[:, None] + positions, -1)
    return frozen(index), index_maps.derive([*lod.offsets[:-1], inner], lod)


@in_float32
def _grouped(windows: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """windows [rows, size, inputs] and weight [size, inputs / groups, outputs]: [rows, outputs]."""
    rows, (size, share, outputs) = windows.shape[0], weight.shape
    windows = reshaped(windows, (rows, size, groups, share))
    weight = reshaped(weight, (size, share, groups, outputs // groups))
    if identical(share, 1):  # depthwise, where the matrices would be tiny
        result = sum(windows * reshaped(weight, (size, groups, outputs // groups)), 1)
    else:
        left = reshaped(transpose(windows, (2, 0, 1, 3)), (groups, rows, size * share))
        right = reshaped(transpose(weight, (2, 0, 1, 3)), (groups, size * share, outputs // groups))
        result = transpose(multiply_matrices(left, right), (1, 0, 2))
    result = reshaped(result, (rows, outputs))
    return result if bias is None else result + view(bias, (outputs,), None)


@replayed
def sequence_conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    padding: Padding = "same",
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    level: int = -1,
) -> Tensor:
    """Convolve along each sequence: `x` [rows, inputs] to [windows, outputs].

    `weight` is [size, inputs / groups, outputs] and `bias` [outputs]. A window never reaches into
    another sequence of `level`, and one starts at every `stride` rows. `padding` says which zeros
    surround a sequence:

    - "same" centres a window on its row (an even one reaches further ahead), and "causal" ends it
      there. Both give ceil(length / stride) windows.
    - "valid" adds none, so a sequence shorter than a window becomes empty.
    - A pair is the zeros before and after; (p, p) is PyTorch's `padding=p`.
    - An int is the zeros before. With a stride above 1 as many follow, as in PyTorch; otherwise
      as many as keep the length.

    An empty sequence stays empty.
    """
    op_name = "sequence_conv"
    x, level = sequence_input(op_name, require_float(op_name, x), level)
    weight = require_float(op_name, weight, "the weight")
    require_rank(op_name, "the input", x, "rows", "features")
    require_rank(op_name, "the weight", weight, "size", "inputs", "outputs")
    stride, dilation, groups = (
        whole_number(op_name, name, value, 1)
        for name, value in (("stride", stride), ("dilation", dilation), ("groups", groups))
    )
    size, inputs, outputs = weight.shape[0], weight.shape[1] * groups, weight.shape[2]
    require(
        (x.shape[1] == inputs) & (size > 0) & (outputs % groups == 0),
        lambda: ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, but the weight {weight.shape} takes "
            f"rows of {inputs} features.",
            f"Its outputs must be a multiple of the {groups} groups too." if groups > 1 else "",
            fix="the weight is [size, inputs / groups, outputs], with a size of 1 or more.",
        ),
    )
    reach = (size - 1) * dilation
    if stride == 1 and isinstance(padding, int | np.integer):
        before, keeps_rows = whole_number(op_name, "padding", padding, None), True
    else:
        before, after = padding_sizes(op_name, padding, reach)
        keeps_rows = stride == 1 and (
            padding != "valid" if isinstance(padding, str) else identical(before + after, reach)
        )
    if keeps_rows:
        places = index_maps.window_rows(index_maps.segments(x.lod, level), size, -before, dilation)
        lod, rows = x.lod, x.shape[0]
    else:
        places, lod = _strided_windows(x.lod, level, size, before, after, stride, dilation)
        rows = lod.rows
    windows = take(x, index_tensor(places, rows, size))
    if groups == 1:
        flat = reshaped(windows, (rows, size * inputs), lod)
        return checked_linear(op_name, flat, reshaped(weight, (size * inputs, outputs)), bias)
    if bias is not None:
        bias = require_float(op_name, bias, "the bias")
        require_shape(op_name, "the bias", bias, (outputs,), "give one bias for each output.")
    require_same_dtype(op_name, x, weight, bias)
    return view(_grouped(windows, weight, bias, groups), (rows, outputs), lod)
