"""Op types that pick or place entries by position: slices, lookups, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lodflow_core.errors import ArgumentError, IndexRangeError, ShapeError
from lodflow_core.host import host_op, product, require
from lodflow_core.ir import Dim, Scalar, Symbol, identical
from lodflow_core.primitives import (
    RangeReport,
    along_last_axis,
    as_axis,
    as_size,
    checked_ids,
    first_occurrence,
    index_tensor,
    iota,
    narrow,
    require_integer,
    require_shape,
    reshaped,
    scatter_add,
    subject,
    take,
    to_host,
)
from lodflow_core.tensor import Tensor
from lodflow_fluid.host_tensors import size_of
from lodflow_fluid.op_table import Long, operator
from lodflow_fluid.operators._dense import (
    as_matrix,
    bare,
    checked_indices,
    flat,
    lod_if_rows_stay,
    require_axes,
    require_count,
    require_one_dtype,
    rows_of,
    sizes_from,
)
from lodflow_fluid.operators.shapes import taken_along
from lodflow_fluid.var_types import numpy_dtype
from lodflow_ops import functional as ops

_TO_THE_END = 10_000_000  # what Fluid's own `x[a:]` passes as the end


@host_op("fluid_slice_extent", lambda *inputs: (Scalar(), Scalar()))
def _extent(size: int, start: int, end: int, stride: int) -> tuple[int, int]:
    if stride == 0:
        raise ArgumentError("strided_slice: a stride is 0.", fix="give an int other than 0.")
    picked = range(size)[start:end:stride]
    return max(picked.start, 0), len(picked)


def _sliced(
    op_name: str,
    X: Tensor,
    axes: Sequence[int],
    bounds: dict[str, Sequence[Dim]],
    dropped: Sequence[int],
) -> Tensor:
    for name, values in bounds.items():
        require_count(op_name, name, values, len(axes), "one for each of axes")
    x, dropped = bare(X), [as_axis(op_name, axis, X.ndim) for axis in dropped]
    for listed, start, end, stride in zip(axes, *bounds.values(), strict=True):
        axis = as_axis(op_name, listed, x.ndim)
        size, is_open = x.shape[axis], isinstance(end, int) and end >= _TO_THE_END
        end = 2**62 if is_open and identical(end, _TO_THE_END) else end
        if axis in dropped:
            x = narrow(x, _position(op_name, start, size), 1, axis=axis)
        elif not identical(stride, 1):
            first, count = _extent(size, start, end, stride)
            x = taken_along(x, first + iota(count) * stride, axis)
        elif not (
            identical(start, 0) and is_open and isinstance(size, Scalar) and end >= 2**31 - 1
        ):
            x = narrow(x, *_extent(size, start, end, 1), axis=axis)
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in dropped) or (1,)
    cuts_rows = any(axis % X.ndim == 0 for axis in axes)
    return reshaped(x, shape, None if cuts_rows else X.lod)


def _bounds(
    listed: Sequence[int], whole: Tensor | None, parts: Sequence[Tensor], flags: Sequence[int]
) -> Sequence[Dim]:
    """The slice's bounds. Where an axis's flag is 1, its attribute gives a static value."""
    found = sizes_from("slice", listed, whole, parts)
    if not len(parts) == len(listed) == len(flags):
        return found
    return [
        own if flag == 1 else size for own, size, flag in zip(listed, found, flags, strict=True)
    ]


def _position(op_name: str, index: Dim, size: Dim) -> Dim:
    require(
        (index >= -size) & (index < size),
        lambda: IndexRangeError(
            f"{op_name}: index {index} is outside an axis of size {size}.",
            fix="keep the index below the size; negative ones count from the end.",
        ),
    )
    return index if isinstance(index, int) and index >= 0 else index % size


@operator("slice")
def _slice(
    Input: Tensor,
    StartsTensor: Tensor | None = None,
    EndsTensor: Tensor | None = None,
    StartsTensorList: Sequence[Tensor] = (),
    EndsTensorList: Sequence[Tensor] = (),
    *,
    axes: Sequence[int] = (),
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    infer_flags: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> Tensor:
    bounds: dict[str, Sequence[Dim]] = {
        "starts": _bounds(starts, StartsTensor, StartsTensorList, infer_flags),
        "ends": _bounds(ends, EndsTensor, EndsTensorList, infer_flags),
        "strides": [1] * len(axes),
    }
    return _sliced("slice", Input, axes, bounds, decrease_axis)


@operator("strided_slice")
def _strided_slice(
    Input: Tensor,
    StartsTensor: Tensor | None = None,
    EndsTensor: Tensor | None = None,
    StridesTensor: Tensor | None = None,
    StartsTensorList: Sequence[Tensor] = (),
    EndsTensorList: Sequence[Tensor] = (),
    StridesTensorList: Sequence[Tensor] = (),
    *,
    axes: Sequence[int] = (),
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    strides: Sequence[int] = (),
    infer_flags: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> Tensor:
    bounds: dict[str, Sequence[Dim]] = {
        "starts": _bounds(starts, StartsTensor, StartsTensorList, infer_flags),
        "ends": _bounds(ends, EndsTensor, EndsTensorList, infer_flags),
        "strides": _bounds(strides, StridesTensor, StridesTensorList, infer_flags),
    }
    return _sliced("strided_slice", Input, axes, bounds, decrease_axis)


def _cropped(op_name: str, X: Tensor, offsets: Sequence[Dim], sizes: Sequence[Dim]) -> Tensor:
    """A size of -1 takes the rest of its axis."""
    offsets = offsets or [0] * X.ndim
    for name, values in (("offsets", offsets), ("shape", sizes)):
        require_count(op_name, name, values, X.ndim, f"one for each axis of {X.shape}")
    x = bare(X)
    for axis, (offset, asked) in enumerate(zip(offsets, sizes, strict=True)):
        size = X.shape[axis] - offset if identical(asked, -1) else asked
        require(
            (offset >= 0) & (size >= 0) & (offset + size <= X.shape[axis]),
            lambda: ShapeError(
                f"{op_name}: a box of shape {list(sizes)} at {list(offsets)} leaves the shape "
                f"{X.shape}.",
                fix="keep each offset plus its size within the input.",
            ),
        )
        x = narrow(x, offset, size, axis=axis)
    return x


@operator("crop")
def _crop(
    X: Tensor,
    Y: Tensor | None = None,
    Offsets: Tensor | None = None,
    *,
    offsets: Sequence[int] = (),
    shape: Sequence[int] = (),
) -> Tensor:
    return _cropped(
        "crop", X, sizes_from("crop", offsets, Offsets), shape if Y is None else Y.shape
    )


@operator("crop_tensor")
def _crop_tensor(
    X: Tensor,
    Shape: Tensor | None = None,
    Offsets: Tensor | None = None,
    ShapeTensor: Sequence[Tensor] = (),
    OffsetsTensor: Sequence[Tensor] = (),
    *,
    offsets: Sequence[int] = (),
    shape: Sequence[int] = (),
) -> Tensor:
    op_name = "crop_tensor"
    corner = sizes_from(op_name, offsets, Offsets, OffsetsTensor)
    return _cropped(op_name, X, corner, sizes_from(op_name, shape, Shape, ShapeTensor))


def without_last_axis(op_name: str, ids: Tensor) -> Tensor:
    """Drop the trailing axis of size 1 that the older op types put on ids. Flat ids pass too."""
    if ids.ndim == 1:
        return ids
    require(
        ids.shape[-1] == 1,
        lambda: ShapeError(
            f"layers.{op_name}: {subject(ids, 'the ids')} has the shape {ids.shape}, but the last "
            "size must be 1.",
            fix=f"use fluid.{op_name}, which takes ids of any shape, or add an axis of size 1.",
        ),
    )
    ids_only = reshaped(ids, ids.shape[:-1], ids.lod)
    ids_only.name = ids.name
    return ids_only


@operator("lookup_table_v2")
def _lookup_table_v2(
    W: Tensor,
    Ids: Tensor,
    *,
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: Long = -1,
) -> Tensor:
    return ops.embedding(Ids, W, padding_id=None if padding_idx == -1 else padding_idx)


@operator("lookup_table")
def _lookup_table(
    W: Tensor,
    Ids: Tensor,
    *,
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: Long = -1,
) -> Tensor:
    ids = without_last_axis("embedding", Ids)
    return ops.embedding(ids, W, padding_id=None if padding_idx == -1 else padding_idx)


def _one_hot(ids: Tensor, given: Tensor | None, depth: int, dtype: int, lenient: bool) -> Tensor:
    classes = as_size("one_hot", "depth", depth if given is None else size_of(given), 1)
    if not lenient:
        return ops.one_hot(ids, classes, numpy_dtype(dtype))
    ids = require_integer("one_hot", ids, "the ids")
    return ops.cast(ops.unsqueeze(ids, -1) == iota(classes), numpy_dtype(dtype))


@operator("one_hot_v2")
def _one_hot_appending(
    X: Tensor,
    depth_tensor: Tensor | None = None,
    *,
    depth: int = -1,
    dtype: int = 5,
    allow_out_of_range: bool = False,
) -> Tensor:
    return _one_hot(X, depth_tensor, depth, dtype, allow_out_of_range)


@operator("one_hot")
def _one_hot_replacing(
    X: Tensor,
    depth_tensor: Tensor | None = None,
    *,
    depth: int = -1,
    dtype: int = 5,
    allow_out_of_range: bool = False,
) -> Tensor:
    ids = without_last_axis("one_hot", X)
    return _one_hot(ids, depth_tensor, depth, dtype, allow_out_of_range)


def _index_vector(op_name: str, index: Tensor, size: Dim) -> Tensor:
    require(
        product(index.shape[1:]) == 1,
        lambda: ShapeError(
            f"{op_name}: {subject(index, 'the index')} has the shape {index.shape}, but [n] or "
            "[n, 1] is needed.",
            fix="flatten it, or use layers.gather_nd or layers.scatter_nd_add for coordinates.",
        ),
    )
    return reshaped(checked_indices(op_name, index, size), index.shape[:1])


@operator("gather")
def _gather(X: Tensor, Index: Tensor, *, overwrite: bool = True) -> Tensor:
    return take(X, _index_vector("gather", Index, X.shape[0]))


@operator("index_select")
def _index_select(X: Tensor, Index: Tensor, *, dim: int = 0) -> Tensor:
    axis = as_axis("index_select", dim, X.ndim)
    picked = taken_along(X, _index_vector("index_select", Index, X.shape[axis]), axis)
    return rows_of(X, picked) if axis else picked


@operator("index_sample")
def _index_sample(X: Tensor, Index: Tensor) -> Tensor:
    require_axes("index_sample", X, "rows", "columns")
    wanted = (X.shape[0], Index.shape[-1])
    require_shape("index_sample", "the index", Index, wanted, "give indices for each row.")
    return along_last_axis(bare(X), checked_indices("index_sample", Index, X.shape[1]))


def _flat_places(op_name: str, x: Tensor, index: Tensor) -> tuple[Tensor, int]:
    """For coordinates [..., k] into the first k axes of `x`: places in those axes as one, and k."""
    count = int(index.shape[-1])
    if not 0 < count <= x.ndim:
        raise ShapeError(
            f"{op_name}: the index has the shape {index.shape}, so {count} coordinates, for the "
            f"shape {x.shape}.",
            fix=f"give the index a last axis of 1 to {x.ndim} coordinates.",
        )
    places = None
    for axis in range(count):
        column = narrow(bare(index), axis, 1, axis=index.ndim - 1)
        column.name = index.name
        column = checked_indices(op_name, column, x.shape[axis])
        places = column if places is None else places * x.shape[axis] + column
    assert places is not None
    return reshaped(places, index.shape[:-1]), count


@operator("gather_nd")
def _gather_nd(X: Tensor, Index: Tensor) -> Tensor:
    places, count = _flat_places("gather_nd", X, Index)
    picked = take(reshaped(X, (product(X.shape[:count]), *X.shape[count:])), places)
    return lod_if_rows_stay(X, reshaped(picked, picked.shape or (1,)))


@operator("scatter_nd_add")
def _scatter_nd_add(X: Tensor, Index: Tensor, Updates: Tensor) -> Tensor:
    op_name = "scatter_nd_add"
    require_one_dtype(op_name, X, Updates)
    places, count = _flat_places(op_name, X, Index)
    wanted = (*places.shape, *X.shape[count:]) or (1,)
    require_shape(
        op_name, "updates", Updates, wanted, "give one slice of the input for each index."
    )
    rows = reshaped(Updates, (product(places.shape), *X.shape[count:]))
    return X + reshaped(scatter_add(rows, flat(places), product(X.shape[:count])), X.shape)


@operator("scatter")
def _scatter(X: Tensor, Ids: Tensor, Updates: Tensor, *, overwrite: bool = True) -> Tensor:
    require_one_dtype("scatter", X, Updates)
    height = X.shape[0]
    ids = _index_vector("scatter", Ids, height)
    count = ids.shape[0]
    wanted = (count, *X.shape[1:])
    require_shape("scatter", "updates", Updates, wanted, "give one row for each index.")
    if overwrite:  # of several updates to one row, the last counts
        backwards = count - 1 - iota(count)
        is_last = take(first_occurrence(take(ids, backwards), height) == iota(count), backwards)
        ids = ops.where(is_last, ids, -1)
    hits = scatter_add(ops.ones_like(ids), ids, height)
    written = scatter_add(reshaped(Updates, wanted), ids, height)
    return ops.where(reshaped(hits > 0, (height, *(1,) * (X.ndim - 1))), written, bare(X))


@operator("multiplex")
def _multiplex(Ids: Tensor, X: Sequence[Tensor]) -> Tensor:
    require_one_dtype("multiplex", *X)
    rows = X[0].shape[0]
    ids = _index_vector("multiplex", Ids, len(X))
    require_shape("multiplex", "the index", ids, (rows,), "give one index for each row.")
    stacked = ops.stack([bare(x) for x in X], 1)
    return reshaped(take(as_matrix(stacked, 2), iota(rows) * len(X) + ids), X[0].shape)


@host_op("true_coordinates", lambda mask: (Symbol(), Scalar()))
def _true_coordinates(mask: np.ndarray) -> tuple[np.ndarray, int]:
    found = np.ascontiguousarray(np.argwhere(mask), np.int64)
    return found, len(found)


@operator("where_index")
def _where_index(Condition: Tensor) -> Tensor:
    found, count = _true_coordinates(to_host(ops.stop_gradient(Condition)))
    return index_tensor(found, count, Condition.ndim)


@operator("shard_index")
def _shard_index(
    X: Tensor, *, index_num: int = 1, nshards: int = 1, shard_id: int = 0, ignore_value: int = -1
) -> Tensor:
    if not 0 <= shard_id < nshards:
        raise ArgumentError(
            f"shard_index: there is no shard {shard_id} among {nshards}.",
            fix="give a shard_id from 0 to nshards - 1.",
        )
    report = RangeReport("shard_index", "id", "index_num, {limit}", subject(X), "raise index_num.")
    ids = checked_ids(require_integer("shard_index", X, "the ids"), index_num, report)
    size = -(-index_num // nshards)
    return rows_of(
        X, ops.cast(ops.where(ids // size == shard_id, ids % size, ignore_value), X.dtype)
    )
