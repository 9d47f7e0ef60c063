"""Op types for text matching, on one grid of its own size for each pair of sequences.

A batch of grids is [values, 1]: for each pair, [channels, rows, columns] laid out flat. Two other
tensors give each grid's rows and columns, by the lengths of their sequences.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, LoDError
from lodflow_core.host import check_op, host_op, index_op, size_max
from lodflow_core.ir import Scalar, Symbol, SymbolicLoD
from lodflow_core.lod import Index, LoD, frozen, offsets_of
from lodflow_core.primitives import (
    index_tensor,
    narrow,
    require_float,
    require_rank,
    require_same_dtype,
    require_shape,
    reshaped,
    take,
    take_rows,
)
from lodflow_core.tensor import Tensor
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._lod import as_column, innermost, one_per_row
from lodflow_ops import functional as ops
from lodflow_ops.labels import paired_sequences


def _cells(channels: int, heights: Index, widths: Index) -> tuple[LoD, Index, Index, Index, Index]:
    """The LoD of a batch of grids, and each value's pair, channel, row and column."""
    lod = LoD._trusted([offsets_of(channels * heights * widths)], None)
    pairs = lod.row_ids()
    lines, columns = np.divmod(lod.positions(), widths[pairs])
    return lod, pairs, *np.divmod(lines, heights[pairs]), columns


@check_op("check_grids")
def _check_grids(op_name: str, lod: LoD, channels: int, rows: LoD, columns: LoD) -> None:
    sizes = channels * rows.lengths() * columns.lengths()
    if not np.array_equal(lod.lengths(), sizes):
        raise LoDError(
            f"{op_name}: the input has {lod!r}, but grids of {channels} channels by the lengths of "
            f"row and col need {LoD._trusted([offsets_of(sizes)], None)!r}.",
            fix="pass the sequences and the number of channels that the grids were made from.",
        )


def _grids(op_name: str, x: Tensor, channels: int, row: Tensor, column: Tensor) -> tuple[Any, ...]:
    """The flat values of `x`, and the LoDs of its rows and columns."""
    x = one_per_row(op_name, "the input", innermost(op_name, require_float(op_name, x)))
    sides = {"rows": innermost(op_name, row, "row"), "columns": innermost(op_name, column, "col")}
    rows, columns, _ = paired_sequences(op_name, **sides)
    _check_grids(
        op_name, x.lod, whole_number(op_name, "the channel count", channels, 1), rows, columns
    )
    return x, rows, columns


@host_op("matched_rows", lambda *inputs: (Symbol(), Symbol(), SymbolicLoD(1)))
def _matched_rows(channels: int, left: LoD, right: LoD) -> tuple[Index, Index, LoD]:
    lod, pairs, channel, row, column = _cells(channels, left.lengths(), right.lengths())
    ours = (left.offsets[0][pairs] + row) * channels + channel
    return frozen(ours), frozen(right.offsets[0][pairs] + column), lod


@operator("match_matrix_tensor", outputs="Out Tmp")
def _match_matrix_tensor(X: Tensor, Y: Tensor, W: Tensor, *, dim_t: int = 1) -> Any:
    op_name = "match_matrix_tensor"
    for role, x in (("x", X), ("y", Y)):
        require_rank(op_name, role, require_float(op_name, x, role), "rows", "features")
    require_same_dtype(op_name, X, Y, W)
    shape = (X.shape[1], dim_t, Y.shape[1])
    require_shape(op_name, "the weight", W, shape, "declare x and y with the widths that are fed.")
    sides = {"left texts": innermost(op_name, X, "x"), "right texts": innermost(op_name, Y, "y")}
    *places, lod = _matched_rows(dim_t, *paired_sequences(op_name, **sides)[:2])
    projected = ops.matmul(X.values, reshaped(W, (shape[0], dim_t * shape[2])))
    left = take_rows(reshaped(projected, (X.shape[0] * dim_t, shape[2])), places[0], lod)
    products = ops.sum(left * take_rows(Y, places[1], lod), 1)
    return as_column(products), lambda: ops.reshape(projected, (-1, 1))


@host_op("grid_windows", lambda *inputs: (Symbol(), Scalar(), Symbol(), SymbolicLoD(1)))
def _grid_windows(
    rows: LoD, columns: LoD, inputs: int, outputs: int, size: tuple[int, int], step: tuple[int, int]
) -> tuple[Index, int, Index, LoD]:
    """The values under each window, their count, and how to reorder [windows, outputs] to grids."""
    heights, widths = rows.lengths(), columns.lengths()
    new_heights, new_widths = -(-heights // step[0]), -(-widths // step[1])
    windows, pairs, _, row, column = _cells(1, new_heights, new_widths)
    channel, down, across = np.indices((inputs, *size)).reshape(3, 1, -1)
    down = row[:, None] * step[0] + down - size[0] // 2
    across = column[:, None] * step[1] + across - size[1] // 2
    height, width = heights[pairs, None], widths[pairs, None]
    starts = offsets_of(inputs * heights * widths)[pairs, None]
    is_inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
    places = np.where(is_inside, starts + (channel * height + down) * width + across, -1)
    lod, pairs, channel, row, column = _cells(outputs, new_heights, new_widths)
    order = (windows.offsets[0][pairs] + row * new_widths[pairs] + column) * outputs + channel
    return frozen(places), windows.rows, frozen(order), lod


@operator("var_conv_2d", outputs="Out Col")
def _var_conv_2d(
    X: Tensor,
    ROW: Tensor,
    COLUMN: Tensor,
    W: Tensor,
    *,
    InputChannel: int = 1,
    OutputChannel: int = 1,
    StrideH: int = 1,
    StrideW: int = 1,
    KernelH: int = 1,
    KernelW: int = 1,
) -> Any:
    op_name = "var_conv_2d"
    x, *sides = _grids(op_name, X, InputChannel, ROW, COLUMN)
    size = tuple(whole_number(op_name, "filter_size", each, 1) for each in (KernelH, KernelW))
    step = tuple(whole_number(op_name, "stride", each, 1) for each in (StrideH, StrideW))
    width = InputChannel * math.prod(size)
    require_shape(op_name, "the weight", W, (OutputChannel, width), "let the layer create it.")
    places, count, order, lod = _grid_windows(*sides, InputChannel, OutputChannel, size, step)
    products = ops.matmul(take(x, index_tensor(places, count, width)), ops.transpose(W))
    return {"Out": as_column(take_rows(reshaped(products, (count * OutputChannel,)), order, lod))}


@index_op("grid_lines")
def _grid_lines(rows: LoD, columns: LoD, channels: int, width: int) -> Index:
    """[rows, channels, width]: the values in each row of each grid, and then -1."""
    pairs = rows.row_ids()
    heights, widths = rows.lengths()[pairs, None], columns.lengths()[pairs, None]
    grids = offsets_of(channels * rows.lengths() * columns.lengths())[pairs, None]
    starts = grids + (np.arange(channels) * heights + rows.positions()[:, None]) * widths
    across = np.arange(width)
    return frozen(np.where(across < widths[:, None], starts[..., None] + across, -1))


@operator("sequence_topk_avg_pooling", outputs="Out pos")
def _topk_average(
    X: Tensor, ROW: Tensor, COLUMN: Tensor, *, topks: Sequence[int], channel_num: int
) -> Any:
    op_name = "sequence_topk_avg_pooling"
    if not topks or min(topks) < 1:
        raise ArgumentError(f"{op_name}: topks is {list(topks)}.", fix="give ints of 1 or more.")
    x, rows, columns = _grids(op_name, X, channel_num, ROW, COLUMN)
    count, width = ROW.shape[0], size_max(columns.longest(), max(topks))
    places = index_tensor(_grid_lines(rows, columns, channel_num, width), count, channel_num, width)
    best = ops.top_k(ops.where(places < 0, -math.inf, take(x, places)), max(topks))[1]
    largest = take(x, ops.gather_along(places, best))  # zeros where a row is too short
    means = [ops.sum(narrow(largest, 0, k, axis=2), 2) / k for k in topks]
    return {"Out": reshaped(ops.stack(means, 2), (count, channel_num * len(topks)), rows)}
