"""Op types that pool, convolve, cut, join and pad sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.base import one_of, whole_number
from lodflow_core.errors import ArgumentError, IndexRangeError, LoDError, ShapeError
from lodflow_core.host import (
    check_op,
    check_same_lod,
    index_maps,
    index_op,
    product,
    require,
    size_max,
)
from lodflow_core.lod import Index, LoD, frozen
from lodflow_core.primitives import (
    RangeReport,
    checked_ids,
    column,
    index_tensor,
    iota,
    lengths_of,
    operand,
    require_float,
    require_integer,
    require_rank,
    require_same_dtype,
    require_shape,
    reshaped,
    scatter_add,
    spread,
    stretchable,
    subject,
    take,
    take_rows,
    to_host,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.host_tensors import size_of
from lodflow_fluid.op_table import Long, operator
from lodflow_fluid.operators._lod import (
    all_steps,
    as_column,
    innermost,
    lod_of,
    one_per_row,
    packed,
    padded_places,
)
from lodflow_fluid.var_types import numpy_dtype
from lodflow_ops import functional as ops
from lodflow_ops.linear import checked_linear
from lodflow_ops.patches import patch_sequences
from lodflow_ops.windows import as_pair, images_input, spans_on

POOL_MODES = {
    "AVERAGE": "mean",
    "SUM": "sum",
    "SQRT": "sqrt",
    "MAX": "max",
    "FIRST": "first",
    "LAST": "last",
}


def _declare_pool(op: Operator) -> None:
    x = op.input_var("X")
    op.output_var("Out").declare(shape=x.shape, dtype=x.dtype, lod_level=max(x.lod_level - 1, 0))


def _rows_of_maxima(x: Tensor, maxima: Tensor) -> Tensor:
    rows = x.shape[0]
    is_top = x.values == spread(maxima.values, index_maps.segments(x.lod), rows)
    places = ops.where(is_top, column(iota(rows), x.ndim), rows)
    first = ops.sequence_pool(view(places, x.shape, x.lod), "min", empty_value=-1)
    return ops.cast(first.values, "int32")


@operator("sequence_pool", outputs="Out MaxIndex", declare=_declare_pool)
def _sequence_pool(
    X: Tensor, *, pooltype: str = "AVERAGE", pad_value: float = 0.0, is_test: bool = False
) -> Any:
    mode = POOL_MODES[one_of("sequence_pool", "pool_type", pooltype, tuple(POOL_MODES))]
    lod_of("sequence_pool", X)
    pooled = ops.sequence_pool(X, mode, empty_value=pad_value)
    return pooled, (lambda: _rows_of_maxima(X, pooled)) if mode == "max" else None


@operator("sequence_softmax")
def _sequence_softmax(X: Tensor) -> Tensor:
    lod_of("sequence_softmax", X)
    one_per_row("sequence_softmax", "the input", X)
    return ops.sequence_softmax(X)


@index_op("windows_into_padding")
@index_maps.cached
def _windows_into_padding(lod: LoD, size: int, start: int) -> Index:
    """`window_rows` over the rows and then the padding rows, of which those above come first."""
    positions = lod.positions()[:, None] + (start + np.arange(size))
    beyond = np.where(positions < 0, positions, positions - lod.lengths()[lod.row_ids()][:, None])
    inside = index_maps.window_rows(lod, size, start, 1)
    return frozen(np.where(inside < 0, lod.rows + max(-start, 0) + beyond, inside))


@operator("sequence_conv")
def _sequence_conv(
    X: Tensor,
    Filter: Tensor,
    PaddingData: Tensor | None = None,
    *,
    contextLength: int,
    contextStart: int = 0,
    contextStride: int = 1,
    paddingTrainable: bool = False,
) -> Tensor:
    op_name = "sequence_conv"
    if contextStride != 1:
        raise ArgumentError(
            f"{op_name}: filter_stride is {contextStride}, but there is one output for every row.",
            fix="leave it at 1.",
        )
    lod, size = (
        index_maps.segments(lod_of(op_name, X)),
        whole_number(op_name, "filter_size", contextLength, 1),
    )
    require_rank(op_name, "the input", require_float(op_name, X), "rows", "features")
    rows, width = X.shape
    fix = "declare the input with the width that is fed."
    require_shape(op_name, "the filter", Filter, (size * width, Filter.shape[-1]), fix)
    if paddingTrainable:
        if PaddingData is None:
            raise ArgumentError(
                f"{op_name}: paddingTrainable is set, but there is no PaddingData.",
                fix="give both.",
            )
        count = max(-contextStart, 0) + max(contextStart + size - 1, 0)
        fix = "give one row for each step by which a window can leave its sequence."
        require_shape(op_name, "PaddingData", PaddingData, (count, width), fix)
        source = ops.concat([X.values, PaddingData.values])
        places = _windows_into_padding(lod, size, contextStart)
    else:
        source, places = X, index_maps.window_rows(lod, size, contextStart, 1)
    windows = take(source, index_tensor(places, rows, size))
    return checked_linear(op_name, reshaped(windows, (rows, size * width), X.lod), Filter, None)


@operator("row_conv")
def _row_conv(X: Tensor, Filter: Tensor) -> Tensor:
    op_name = "row_conv"
    x = all_steps(X) if X.ndim == 3 else innermost(op_name, X)
    require_rank(op_name, "the input", require_float(op_name, x), "rows", "features")
    require_same_dtype(op_name, x, Filter)
    size = Filter.shape[0]
    fix = "declare the input with the width that is fed."
    require_shape(op_name, "the filter", Filter, (size, x.shape[1]), fix)
    ahead = take(x, index_tensor(index_maps.window_rows(x.lod, size, 0, 1), x.shape[0], size))
    return reshaped(ops.sum(ahead * Filter, 1), X.shape, X.lod)


def _declare_concat(op: Operator) -> None:
    parts = op.input_vars("X")
    counts = [x.shape[0] for x in parts]
    op.output_var("Out").declare(
        shape=(-1 if min(counts) < 0 else sum(counts), *parts[0].shape[1:]),
        dtype=parts[0].dtype,
        lod_level=parts[0].lod_level,
    )


@operator("sequence_concat", declare=_declare_concat)
def _sequence_concat(X: Sequence[Tensor]) -> Tensor:
    for number, x in enumerate(X):
        lod_of("sequence_concat", x, f"input {number}")
    require_same_dtype("sequence_concat", *X)
    return ops.sequence_concat(list(X), level=0)


@check_op("check_slices")
def _check_slices(lod: LoD, offsets: Index, lengths: Index) -> None:
    have = lod.lengths()
    if not len(offsets) == len(lengths) == len(have):
        raise ShapeError(
            f"sequence_slice: there are {len(offsets)} offsets and {len(lengths)} lengths, for "
            f"{len(have)} sequences.",
            fix="give one of each for every sequence.",
        )
    wrong = (offsets < 0) | (lengths < 0) | (lengths > have - offsets)
    if wrong.any():
        at = int(np.argmax(wrong))
        raise IndexRangeError(
            f"sequence_slice: sequence {at} has length {have[at]}, so it has no slice of length "
            f"{lengths[at]} at the offset {offsets[at]}.",
            fix="keep each slice inside its sequence; offsets count from the sequence's start.",
        )


def _declare_slice(op: Operator) -> None:
    x = op.input_var("X")
    op.output_var("Out").declare(shape=x.shape, dtype=x.dtype, lod_level=0)


@operator("sequence_slice", declare=_declare_slice)
def _sequence_slice(X: Tensor, Offset: Tensor, Length: Tensor) -> Tensor:
    op_name = "sequence_slice"
    lod = lod_of(op_name, X)
    offsets, lengths = (
        to_host(one_per_row(op_name, role, require_integer(op_name, x, role)))
        for role, x in (("offset", Offset), ("length", Length))
    )
    _check_slices(lod, offsets, lengths)
    return take_rows(X, *index_maps.sliced_rows(lod, -1, offsets, lengths, False))


@operator("sequence_reverse", outputs="Y")
def _sequence_reverse(X: Tensor) -> Tensor:
    lod_of("sequence_reverse", X)
    return ops.sequence_reverse(X)


def _declare_pad(op: Operator) -> None:
    x, steps = op.input_var("X"), op.attr("padded_length")
    shape = (-1, 1 if steps == -1 else steps, *x.shape[1:])
    op.output_var("Out").declare(shape=shape, dtype=x.dtype, lod_level=0)
    op.output_var("Length").declare(shape=(-1,), dtype="int64", lod_level=0)


@operator("sequence_pad", outputs="Out Length", declare=_declare_pad)
def _sequence_pad(X: Tensor, PadValue: Tensor, *, padded_length: int = -1) -> Any:
    op_name = "sequence_pad"
    lod = index_maps.segments(lod_of(op_name, X), 0)
    longest = steps = lod.longest()
    if padded_length != -1:
        steps = whole_number(op_name, "maxlen", padded_length)
        require(
            longest <= steps,
            lambda: ShapeError(
                f"{op_name}: maxlen is {steps}, but a sequence has {longest} rows.",
                fix="raise maxlen, or leave it out to pad to the longest sequence.",
            ),
        )
    places = padded_places(lod, steps)
    rows = take(X, places)
    fill = reshaped(PadValue, ()) if X.ndim == 1 and PadValue.shape == (1,) else PadValue.values
    stretchable(op_name, "pad_value", fill, Tensor.spec(X.dtype, X.shape[1:]))
    is_real = reshaped(places >= 0, (*places.shape, *(1,) * (X.ndim - 1)))
    return ops.where(is_real, rows, fill), lengths_of(lod)


@operator("sequence_unpad")
def _sequence_unpad(X: Tensor, Length: Tensor) -> Tensor:
    rows = packed("sequence_unpad", X, Length)
    return as_column(rows) if rows.ndim == 1 else rows


@operator("sequence_mask", outputs="Y")
def _sequence_mask(
    X: Tensor, MaxLenTensor: Tensor | None = None, *, maxlen: int = -1, out_dtype: int
) -> Tensor:
    steps: Any = maxlen
    if MaxLenTensor is not None:
        steps = size_of(require_integer("sequence_mask", MaxLenTensor, "maxlen"))
        require(
            steps >= 0,
            lambda: ArgumentError(f"sequence_mask: maxlen is {steps}.", fix="give 0 or more."),
        )
    elif maxlen < 0:
        flat = reshaped(ops.cast(X, "int64"), (product(X.shape),))
        steps = size_max(to_host(ops.max(ops.concat([flat, ops.zeros(1, "int64")]))), 0)
    mask = ops.cast(iota(steps), X.dtype) < reshaped(X, (*X.shape, 1))
    return ops.cast(mask, numpy_dtype(out_dtype))


@operator("sequence_scatter")
def _sequence_scatter(X: Tensor, Ids: Tensor, Updates: Tensor) -> Tensor:
    op_name = "sequence_scatter"
    require_rank(op_name, "the input", X, "sequences", "width")
    require_same_dtype(op_name, X, Updates)
    lod, (count, width) = lod_of(op_name, Ids, "index"), X.shape
    ids = one_per_row(op_name, "index", require_integer(op_name, Ids, "index"))
    updates = one_per_row(op_name, "updates", Updates)
    check_same_lod(op_name, lod, updates.lod)
    require_shape(op_name, "updates", updates, ids.shape, "give one update for each index.")
    sequences = lod.count()
    require(
        sequences == count,
        lambda: LoDError(
            f"{op_name}: index has {sequences} sequences, but {subject(X)} has {count} rows.",
            fix="give one sequence of indices for each row.",
        ),
    )
    fix = "keep each index below the width of the input."
    report = RangeReport(op_name, "index", "a row of {limit} values", subject(ids, "index"), fix)
    owners = index_tensor(index_maps.lod_row_ids(lod), ids.shape[0])
    places = checked_ids(ids, width, report).values + owners * width
    added = scatter_add(view(updates, ids.shape, None), places, count * width)
    return X.values + reshaped(added, X.shape)


@operator("sequence_enumerate")
def _sequence_enumerate(X: Tensor, *, win_size: int, pad_value: int = 0) -> Tensor:
    op_name = "sequence_enumerate"
    lod, size = (
        index_maps.segments(lod_of(op_name, X)),
        whole_number(op_name, "win_size", win_size, 1),
    )
    places = index_tensor(index_maps.window_rows(lod, size, 0, 1), X.shape[0], size)
    windows = ops.where(places < 0, pad_value, take(one_per_row(op_name, "the input", X), places))
    return view(windows, windows.shape, X.lod)


@operator("sequence_erase")
def _sequence_erase(X: Tensor, *, tokens: Sequence[int] = ()) -> Tensor:
    lod_of("sequence_erase", X)
    ids = one_per_row("sequence_erase", "the input", X).values
    erased = index_tensor(np.array(tokens, np.int64), len(tokens))
    return ops.sequence_filter(X, ops.all(ops.cast(as_column(ids), "int64") != erased, 1))


def _declare_patches(op: Operator) -> None:
    x, (height, width) = op.input_var("X"), op.attr("kernels")
    shape = (x.shape[0], max(x.shape[1] * height * width, -1))
    op.output_var("Out").declare(shape=shape, dtype=x.dtype, lod_level=1)


@operator("im2sequence", declare=_declare_patches)
def _im2sequence(
    X: Tensor,
    Y: Tensor | None = None,
    *,
    kernels: Sequence[int],
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0, 0, 0),
    out_stride: Sequence[int] = (1, 1),
) -> Tensor:
    op_name = "im2sequence"
    x = images_input(op_name, X.values)
    up, left, down, right = paddings
    size, padding = as_pair(op_name, "filter_size", kernels), ((up, down), (left, right))
    sizes = None
    if Y is not None:
        fix = "give one (height, width) for each image."
        require_shape(op_name, "input_image_size", Y, (x.shape[0], 2), fix)
        steps = operand(op_name, as_pair(op_name, "out_stride", out_stride), np.dtype("int64"))
        sizes = (ops.cast(Y.values, "int64") + (steps - 1)) // steps
        # Fluid reads the whole of an image that is alone in its batch.
        whole = ops.stack([operand(op_name, each, sizes.dtype) for each in x.shape[2:]])
        sizes = ops.where(operand(op_name, x.shape[0], sizes.dtype) > 1, sizes, whole)
    return patch_sequences(op_name, x, spans_on(op_name, x, size, tuple(strides), padding), sizes)


@operator("fused_embedding_seq_pool")
def _embedding_and_pool(
    W: Tensor, Ids: Tensor, *, combiner: str = "sum", padding_idx: Long = -1
) -> Tensor:
    op_name = "fused_embedding_seq_pool"
    one_of(op_name, "combiner", combiner, ("sum",))
    ids = innermost(op_name, Ids)
    vectors = ops.embedding(ids, W, padding_id=None if padding_idx == -1 else padding_idx)
    pooled = ops.sequence_pool(vectors, "sum")
    return reshaped(pooled, (pooled.shape[0], product(pooled.shape[1:])))
