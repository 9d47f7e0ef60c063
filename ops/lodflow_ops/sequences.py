"""Ops that move rows within and between sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.base import flag
from lodflow_core.dispatch import replayed
from lodflow_core.errors import DTypeError, ShapeError, api
from lodflow_core.host import check_same_lod, index_maps, require, size_op
from lodflow_core.ir import Scalar
from lodflow_core.primitives import (
    as_size,
    as_tensor,
    concat,
    index_tensor,
    lengths_of,
    require_integer,
    sequence_input,
    spread,
    subject,
    take_rows,
    tensor_list,
    to_host,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view


@replayed
def sequence_lengths(x: Any, *, level: int = -1) -> Tensor:
    """Each sequence's length at `level`: int64 [sequences], with the LoD levels outside it."""
    x, level = sequence_input("sequence_lengths", x, level)
    lengths = lengths_of(x.lod, level)
    return view(lengths, lengths.shape, index_maps.levels(x.lod, 0, level))


@replayed
def sequence_positions(x: Any, *, level: int = -1) -> Tensor:
    """Each row's position among the rows of its sequence at `level`: int64 [rows], with the LoD."""
    x, level = sequence_input("sequence_positions", x, level)
    positions = index_maps.lod_positions(index_maps.segments(x.lod, level))
    return view(index_tensor(positions, x.shape[0]), x.shape[:1], x.lod)


@replayed
def sequence_expand(x: Any, like: Any, *, level: int = -1) -> Tensor:
    """Repeat row i of `x` [sequences, ...] for every row of sequence i of `like` at `level`.

    The result is [rows of like, ...] with the LoD of `like`: the reverse of `sequence_pool`.
    """
    x = as_tensor("sequence_expand", x, dense=True)
    like, level = sequence_input("sequence_expand", like, level, "`like`")
    count = like.lod.count(level)
    require(
        x.ndim > 0 and x.shape[0] == count,
        lambda: ShapeError(
            f"sequence_expand: {subject(x)} has the shape {x.shape}, but {subject(like, '`like`')} "
            f"has {count} sequences at level {level}.",
            fix="give one row for each sequence, or another level=; ops.sequence_repeat repeats "
            "whole sequences.",
        ),
    )
    rows = spread(x, index_maps.segments(like.lod, level), like.shape[0])
    return view(rows, rows.shape, like.lod)


def _host_integers(op_name: str, name: str, value: Any) -> Any:
    if isinstance(value, int | np.integer | Scalar):
        return as_size(op_name, name, value, None)
    return to_host(require_integer(op_name, value, name, dense=True))


@size_op("index_length")
def _index_length(index: Any) -> int:
    return len(index)


@api
def sequence_repeat(x: Any, repeats: Any) -> Tensor:
    """Repeat each outermost sequence of `x` (each row, if it has no LoD); 0 times drops it.

    `repeats` is one count, or one for each. Every copy is a sequence of its own.
    """
    x, repeats = (
        as_tensor("sequence_repeat", x),
        _host_integers("sequence_repeat", "repeats", repeats),
    )
    if x.lod is not None:
        return take_rows(
            x,
            *index_maps.picked_sequences(x.lod, index_maps.repeated_range(x.lod.count(0), repeats)),
        )
    if x.ndim == 0:
        raise ShapeError("sequence_repeat: a scalar has no rows.", fix="use ops.broadcast_to.")
    index = index_maps.repeated_range(x.shape[0], repeats)
    return take_rows(x, index, None, _index_length(index))


@replayed
def sequence_concat(tensors: Sequence[Any], *, level: int = -1) -> Tensor:
    """Join sequence i of every tensor into one, at `level`. Outer levels must be equal."""
    parts = tensor_list("sequence_concat", tensors)
    for number, x in enumerate(parts):
        sequence_input("sequence_concat", x, level, f"input {number}")
    index_maps.require_one_depth("sequence_concat", [x.lod.depth for x in parts])
    rows = concat([x.values for x in parts])
    index, lod = index_maps.interleaved_rows(level, *(x.lod for x in parts))
    return take_rows(rows, index, lod, rows.shape[0])


@replayed
def sequence_reverse(x: Any, *, level: int = -1) -> Tensor:
    """Reverse the items of each sequence of `level`. Inner sequences keep their own order."""
    x, level = sequence_input("sequence_reverse", x, level)
    index, lod = index_maps.reversed_rows(x.lod, level)
    is_innermost = level + 1 in (0, x.lod.depth)
    return take_rows(x, index, x.lod if is_innermost else lod, x.shape[0])


@api
def sequence_slice(
    x: Any, start: Any = 0, length: Any = None, *, level: int = -1, clip: bool = False
) -> Tensor:
    """From each sequence of `level`, `length` items from `start`; by default, all that follow.

    Each is one int or one a sequence; a negative start counts from the end. A slice that leaves
    its sequence is an error, unless `clip` cuts it short.
    """
    op_name = "sequence_slice"
    x, level = sequence_input(op_name, x, level)
    start = _host_integers(op_name, "start", start)
    length = None if length is None else _host_integers(op_name, "length", length)
    return take_rows(
        x, *index_maps.sliced_rows(x.lod, level, start, length, flag(op_name, "clip", clip))
    )


@api
def sequence_filter(x: Any, keep: Any) -> Tensor:
    """The rows of `x` where `keep` [rows] is true, each staying in its sequence."""
    x, _ = sequence_input("sequence_filter", x, -1)
    keep = as_tensor("sequence_filter", keep)
    if keep.dtype.kind != "b":
        raise DTypeError(
            f"sequence_filter: keep is {keep.dtype}, not bool.", fix="compare: x != 0."
        )
    check_same_lod("sequence_filter", x.lod, keep.lod)
    return take_rows(x, *index_maps.filtered_rows(x.lod, to_host(keep)))
