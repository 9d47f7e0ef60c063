"""`gather`, `gather_along` and Python's subscripts."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core.base.arguments import whole_number
from lodflow_core.dispatch.replay import replayed
from lodflow_core.errors import ArgumentError, ArgumentTypeError, IndexRangeError, ShapeError
from lodflow_core.host import index_maps
from lodflow_core.host.sizes import host_op, merge_lods, product, size_op
from lodflow_core.ir.values import Dim, Scalar, Symbol
from lodflow_core.primitives.axis_checks import require_last_is_not_rows
from lodflow_core.primitives.creation import iota
from lodflow_core.primitives.elementwise import where
from lodflow_core.primitives.inputs import (
    as_axis,
    as_size,
    as_tensor,
    index_tensor,
    require_integer,
    require_shape,
    subject,
    to_host,
)
from lodflow_core.primitives.range_checks import RangeReport, checked_ids
from lodflow_core.primitives.rows import take, take_rows
from lodflow_core.primitives.shapes import move_axis, narrow, reshaped, unsqueeze
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_core.tracing.builder import snapshot, view


def _wrapped_indices(op_name: str, indices: TensorLike, size: Dim) -> Tensor:
    indices = require_integer(op_name, indices, "the indices", dense=True)
    fix = "keep each index below the size; negative ones count from the end."
    report = RangeReport(
        op_name, "index", "an axis of size {limit}", subject(indices, "the indices"), fix
    )
    indices = checked_ids(indices, size, report, low=-size)
    return where(indices < 0, indices + size, indices)


@replayed
def gather(x: TensorLike, indices: TensorLike, axis: int = 0) -> Tensor:
    """The entries of `x` along `axis` at `indices`, whose axes take that axis's place.

    Along axis 0 this picks rows, and the result has the LoD of `indices`.
    """
    x = as_tensor("gather", x)
    axis = as_axis("gather", axis, x.ndim)
    indices = _wrapped_indices("gather", indices, x.shape[axis])
    picked = take(move_axis(x, axis, 0), indices)
    if axis == 0:
        return picked
    for moved in range(axis):
        picked = move_axis(picked, indices.ndim + moved, moved)
    return view(picked, picked.shape, x.lod)


def along_last_axis(x: Tensor, indices: Tensor) -> Tensor:
    """`gather_along` for indices that are known to be in range."""
    lead, width = x.shape[:-1], x.shape[-1]
    starts = reshaped(iota(product(lead)) * width, (*lead, 1))
    flat = starts + view(indices, (*lead, indices.shape[-1]), None)
    picked = take(reshaped(x, (product(x.shape),)), flat)
    return view(
        picked, picked.shape, merge_lods("gather_along", x.lod, indices.lod) if lead else None
    )


@replayed
def gather_along(x: TensorLike, indices: TensorLike) -> Tensor:
    """From each vector of `x` [..., n], the elements at its own `indices` [..., k]: [..., k]."""
    x = as_tensor("gather_along", x)
    require_last_is_not_rows(
        "gather_along", x, -1, "ops.gather_along(ops.sequence_pad(x), indices)"
    )
    indices = _wrapped_indices(
        "gather_along", indices, x.shape[as_axis("gather_along", -1, x.ndim)]
    )
    wanted = (*x.shape[:-1], indices.shape[-1] if indices.ndim == x.ndim else 1)
    require_shape("gather_along", "the indices", indices, wanted, "give indices for each vector.")
    return along_last_axis(x, indices)


@size_op("resolve_index")
def _resolve_index(index: int, size: int) -> int:
    if -size <= index < size:
        return int(index % size)
    return int(index_maps.resolve_indices("indexing", index, size, "element"))


@host_op("slice_extent", lambda *inputs: (Scalar(), Scalar()))
def _slice_extent(
    size: int, start: int | None, stop: int | None, step: int | None
) -> tuple[int, int]:
    picked = range(size)[start:stop:step]
    return picked.start, len(picked)


@host_op("true_places", lambda *inputs: (Symbol(), Scalar()))
def _true_places(mask: Any, size: int) -> tuple[Any, int]:
    places = index_maps.resolve_indices("indexing", mask, size, "element")
    return places, len(places)


def _slice_parts(key: slice) -> tuple[Any, Any, int]:
    start, stop = key.start, key.stop
    start = None if start is None else as_size("indexing", "a slice's bound", start, None)
    stop = None if stop is None else as_size("indexing", "a slice's bound", stop, None)
    step = 1 if key.step is None else whole_number("indexing", "a slice's step", key.step, None)
    if step == 0:
        raise ArgumentError("indexing: a slice's step is 0.", fix="give an int other than 0.")
    return start, stop, step


def _is_position(key: object) -> bool:
    return isinstance(key, (int, np.integer, Scalar)) and not isinstance(key, bool)


def _index_array(key: Any) -> Tensor:
    if isinstance(key, bool | float | str):
        raise ArgumentTypeError(
            f"indexing: {key!r} is not an index.", fix="use ints, slices, a list of ints or a mask."
        )
    indices = as_tensor("indexing", key, dense=True)
    return (
        indices if indices.dtype.kind == "b" else require_integer("indexing", indices, "an index")
    )


def _index_axis(x: Tensor, axis: int, key: Any) -> tuple[Tensor, int]:
    """Apply one index to a dense axis. Also returns how many axes stand in its place."""
    size, lod = x.shape[axis], x.lod if axis else None
    if _is_position(key):
        picked = narrow(
            x, _resolve_index(as_size("indexing", "the index", key, None), size), 1, axis=axis
        )
        return reshaped(picked, (*x.shape[:axis], *x.shape[axis + 1 :]), lod), 0
    if isinstance(key, slice):
        start, stop, step = _slice_parts(key)
        if start is None and stop is None and step == 1:
            return x, 1
        first, count = _slice_extent(size, start, stop, step)
        if step == 1:
            return narrow(x, first, count, axis=axis), 1
        places = index_maps.sliced_range(size, start, stop, step)
    elif (indices := _index_array(key)).dtype.kind == "b":
        places, count = _true_places(to_host(indices), size)
    else:
        return gather(x, indices, axis), indices.ndim
    picked = move_axis(take(move_axis(x, axis, 0), index_tensor(places, count)), 0, axis)
    return view(picked, picked.shape, lod), 1


def _index_sequences(x: Tensor, key: Any) -> Tensor:
    if isinstance(key, slice):
        parts = _slice_parts(key)
        if parts[0] is None and parts[1] is None and parts[2] == 1:
            return x
        chosen, is_one = index_maps.sliced_range(x.lod.count(0), *parts), False
    elif _is_position(key):
        chosen, is_one = as_size("indexing", "the index", key, None), True
    else:
        indices = _index_array(key)
        if indices.ndim > 1 or indices.lod is not None:
            raise ShapeError(
                f"indexing: sequences are picked by a flat list or mask, not by {indices.shape}"
                f"{'' if indices.lod is None else ' with a LoD'}.",
                fix="to keep rows within sequences use ops.sequence_filter; to pick rows, .values.",
            )
        chosen, is_one = to_host(indices), indices.ndim == 0
    rows, lod = index_maps.picked_sequences(x.lod, chosen)
    return take_rows(x, rows, index_maps.levels(lod, 1, None) if is_one else lod, lod.rows)


@replayed
def getitem(x: Tensor, key: Any) -> Tensor:
    """`x[key]`. With a LoD, the first index picks sequences and the others index within rows."""
    keys = list(key) if isinstance(key, tuple) else [key]
    real, arrays, dots = 0, 0, []
    for at, each in enumerate(keys):
        if each is Ellipsis:
            dots.append(at)
        elif each is not None:
            real += 1
            arrays += not (isinstance(each, slice) or _is_position(each))
    if real > x.ndim or len(dots) > 1:
        raise IndexRangeError(
            f"indexing: too many indices for the shape {x.shape}.",
            fix="give at most one an axis"
            + ("." if x.lod is None else "; item j of sequence i is x[i][j]."),
        )
    if arrays > 1:
        raise ArgumentError(
            "indexing: only one index may be a list or a tensor.",
            fix="index in two steps, or pair indices with ops.gather_along.",
        )
    if dots:
        keys[dots[0] : dots[0] + 1] = [slice(None)] * (x.ndim - real)
    axis = 0
    for each in keys:
        if each is None:
            x, added = unsqueeze(x, axis), 1
        elif axis == 0 and x.lod is not None:
            x, added = _index_sequences(x, each), 1
        else:
            x, added = _index_axis(x, axis, each)
        axis += added
    return snapshot(x)
