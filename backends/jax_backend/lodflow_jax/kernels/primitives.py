"""Every primitive."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lodflow_core.backend import Kernels, LoD, accumulator, is_floating, is_narrow
from lodflow_core.compiler import Op, Scalar, identical
from lodflow_jax.calls import Call
from lodflow_jax.kernels import reshapes
from lodflow_jax.padding import Array, lowest, places, resize, resize_axis, rows_at
from lodflow_jax.tables import Table, TableMaker, with_tables

KERNELS = Kernels()
kernel = KERNELS.add
DROPPED = np.iinfo(np.int32).max  # an index that scatters drop
_MAX_REPEATS = 1024  # rows that a scatter may add to one row without losing precision
_MAX_TERMS = 1 << 14  # the largest inner size whose summation order is left to XLA
_CHUNK = 1 << 12  # a larger inner size is summed in chunks of this many terms
_RUN = 128  # a long sequence is summed in chunks of this many rows


def _elementwise(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda call, *inputs: function(*map(call.broadcast_input, inputs, range(len(inputs))))


def _widened(x: Array) -> Array:
    return x.astype(accumulator(x.dtype))


def _divide(a: Array, b: Array) -> Array:
    # Given a constant or broadcast divisor, XLA multiplies by its reciprocal, and 41 / 41 is not 1.
    # The `where` prevents that rewrite.
    return a / jnp.where(a != a, a, b)


def _floor_divide(a: Array, b: Array) -> Array:
    if is_floating(a.dtype):
        return jnp.where(b == 0, a / b, jnp.floor_divide(a, b))
    return jnp.where(b == 0, jnp.zeros((), a.dtype), jnp.floor_divide(a, b))


for _name in (
    *("negative", "abs", "sign", "floor", "exp", "log", "log1p", "sqrt", "sin", "cos", "tanh"),
    *("add", "subtract", "multiply", "remainder", "power", "maximum", "minimum"),
    *("equal", "not_equal", "less", "less_equal", "logical_not", "logical_and", "logical_or"),
    "where",
):
    kernel(_name)(_elementwise(getattr(jnp, _name)))
kernel("divide")(_elementwise(_divide))
kernel("floor_divide")(_elementwise(_floor_divide))
kernel("sigmoid")(_elementwise(lambda x: lax.logistic(_widened(x)).astype(x.dtype)))
kernel("erf")(_elementwise(lax.erf))
kernel("copy")(_elementwise(jnp.copy))
kernel("reshape")(reshapes.reshape)


@kernel("cast")
def cast(call: Call, x: Array, *, dtype: np.dtype) -> Array:
    return x.astype(dtype)


@kernel("from_host")
def from_host(call: Call, value: Any, *shape: Any, dtype: np.dtype) -> Array:
    return call.tables[0] if shape else jnp.asarray(value).astype(dtype)


def _index_form(op: Op) -> list[Table]:
    label = f"an index map at {op.site.place}" if op.site else "an index map"
    return [Table(label, op.outputs[0].ndim, 0, op.attrs["dtype"])] if op.outputs[0].ndim else []


from_host.tables = TableMaker(_index_form, lambda value, *shape, dtype: [value])  # type: ignore[attr-defined]


@kernel("iota")
def iota(call: Call, count: Any) -> Array:
    return jnp.arange(call.padded_shape(call.shape)[0], dtype=np.int64)


_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(bits: Array) -> Array:
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def uniform_at(key: Array, places: Array) -> Array:
    """The random numbers of `key` at these flat places."""
    key = key.astype(np.uint64)
    stream = _mix(_mix(key[0] + _GOLDEN) + key[1])
    bits = _mix(stream + _GOLDEN * (places + 1).astype(np.uint64))
    return (bits >> 40).astype(np.int32).astype(np.float32) / (1 << 24)


@kernel("uniform")
def uniform(call: Call, key: Array, *shape: Any) -> Array:
    return uniform_at(key, call.flat_places(call.shape))


@kernel("transpose")
def transpose(call: Call, x: Array, *, axes: tuple[int, ...]) -> Array:
    return x.transpose(axes)


@kernel("broadcast_to")
def broadcast_to(call: Call, x: Array, *shape: Any) -> Array:
    return jnp.broadcast_to(call.broadcast_input(x, 0), call.padded_shape(call.shape))


@kernel("sum_to")
def sum_to(call: Call, x: Array, *sizes: Any) -> Array:
    have = call.op.inputs[0].shape
    want = (1,) * (x.ndim - len(call.shape)) + call.shape
    dtype, x = x.dtype, _widened(x)
    for axis, size in enumerate(want):
        if identical(size, 1):
            x = sum(call, x, axes=(axis,))
        elif isinstance(size, Scalar) and not identical(size, have[axis]):
            # If this size is 1 at run time, the axis was broadcast and must be summed.
            total = sum(call, x, axes=(axis,))
            x = jnp.where(call.size(size) == 1, total, resize_axis(x, axis, x.shape[axis] or 1))
    return x.reshape(x.shape[x.ndim - len(call.shape) :]).astype(dtype)


@kernel("narrow")
def narrow(call: Call, x: Array, start: Any, size: Any, *, axis: int) -> Array:
    padded_size = call.padded_shape(call.shape)[axis]
    if isinstance(start, int):
        return lax.slice_in_dim(x, min(start, x.shape[axis]), x.shape[axis], axis=axis)
    # Pad after the end, since XLA shifts a dynamic slice that does not fit.
    return lax.dynamic_slice_in_dim(
        resize_axis(x, axis, x.shape[axis] + padded_size), start, padded_size, axis
    )


def _placed(call: Call, parts: list[tuple[Array, Any]], axis: int) -> Array:
    """Zeros of the output's padded shape, with each part written in turn at its start."""
    shape = list(call.padded_shape(call.shape))
    shape[axis] += int(np.max([x.shape[axis] for x, _ in parts]))
    result = jnp.zeros(shape, parts[0][0].dtype)
    for x, start in parts:
        x = resize(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
        result = lax.dynamic_update_slice_in_dim(result, x, start, axis)
    return result


@kernel("widen")
def pad(call: Call, x: Array, start: Any, size: Any, *, axis: int) -> Array:
    x = call.masked(x, call.op.inputs[0].shape, [axis])
    if isinstance(start, int):
        return jnp.pad(x, [(start * (at == axis), 0) for at in range(x.ndim)])
    return _placed(call, [(x, start)], axis)


@kernel("concat")
def concat(call: Call, *parts: Array, axis: int) -> Array:
    sizes, shape = [x.shape[axis] for x in call.op.inputs], call.padded_shape(call.shape)
    if any(isinstance(size, Scalar) for size in sizes[:-1]):
        starts = jnp.cumsum(jnp.stack([jnp.asarray(call.size(size)) for size in (0, *sizes[:-1])]))
        return _placed(call, list(zip(parts, starts, strict=True)), axis)
    fitted = [resize(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :])) for x in parts]
    return jnp.concatenate(fitted, axis)


def _masked_input(call: Call, x: Array, axes: Any, fill: Any = 0) -> Array:
    return call.masked(x, call.op.inputs[0].shape, axes, fill)


@kernel("sum")
def sum(call: Call, x: Array, *, axes: tuple[int, ...]) -> Array:
    terms = _widened(_masked_input(call, x, axes))
    return jnp.sum(terms, axes, terms.dtype, keepdims=True).astype(x.dtype)


@kernel("max")
def greatest(call: Call, x: Array, *, axes: tuple[int, ...]) -> Array:
    fill = lowest(x.dtype)
    return jnp.max(_masked_input(call, x, axes, fill), axes, keepdims=True, initial=fill)


@kernel("min")
def least(call: Call, x: Array, *, axes: tuple[int, ...]) -> Array:
    fill = lowest(x.dtype, -1)
    return jnp.min(_masked_input(call, x, axes, fill), axes, keepdims=True, initial=fill)


@kernel("argmax")
def argmax(call: Call, x: Array, *, axis: int) -> Array:
    return jnp.argmax(_masked_input(call, x, [axis], lowest(x.dtype)), axis, keepdims=True)


@kernel("argsort")
def argsort(call: Call, x: Array, *, axis: int) -> Array:
    order = jnp.broadcast_to(places(x.shape, axis), x.shape)
    is_padding = order >= call.size(call.shape[axis])
    return lax.sort((is_padding, x, order), axis, is_stable=True, num_keys=2)[2]


@kernel("cumsum")
def cumsum(call: Call, x: Array, *, axis: int, reverse: bool) -> Array:
    return lax.cumsum(_widened(_masked_input(call, x, [axis])), axis, reverse).astype(x.dtype)


@kernel("matmul")
def matmul(call: Call, a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    rank, factors = a.ndim, []
    inner = (rank - 1 - transpose_a, rank - 2 + transpose_b)
    padded_size = min(a.shape[inner[0]], b.shape[inner[1]])
    for x, typed, axis in zip((a, b), call.op.inputs, inner, strict=True):
        x = call.aligned(call.masked(x, typed.shape, [axis]), typed.shape, call.shape[:-2])
        factors.append(resize_axis(x, axis, padded_size))
    a, b = factors
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    multiply = partial(
        jnp.matmul, precision=call.frame.precision, preferred_element_type=accumulator(a.dtype)
    )
    # A weight's gradient sums over all rows, so it is chunked early. The limit for other products
    # is above any vocabulary size.
    if padded_size <= _MAX_TERMS * (1 if transpose_a else 16):
        return multiply(a, b).astype(a.dtype)
    count, left = divmod(padded_size, _CHUNK)
    chunks = [
        x[..., left:, :].reshape(*x.shape[:-2], count, _CHUNK, x.shape[-1]) for x in (a.mT, b)
    ]
    total = multiply(chunks[0].mT, chunks[1]).sum(-3) + multiply(a[..., :left], b[..., :left, :])
    return total.astype(a.dtype)


@kernel("take")
def take(call: Call, x: Array, ids: Array) -> Array:
    return rows_at(x, ids)


def _targets(call: Call, ids: Array, position: int, count: int) -> Array:
    """`count` indices for a scatter, which drops the padding and the negative ids."""
    ids = resize(call.masked(ids, call.op.inputs[position].shape, [0], -1), (count,), -1)
    return jnp.where(ids < 0, DROPPED, ids)


def _first_places(targets: Array) -> Array:
    ordered, order = lax.sort((targets, jnp.arange(len(targets))), is_stable=True, num_keys=1)
    return rows_at(order, jnp.searchsorted(ordered, targets))


def _merged(rows: Array, targets: Array) -> Array:
    """`rows` with those of one target summed into the first, and the others zero."""
    totals = jnp.zeros(rows.shape, np.float64)
    return totals.at[_first_places(targets)].add(rows.astype(np.float64)).astype(rows.dtype)


def _coalesced(rows: Array, targets: Array) -> Array:
    """`rows` as at least float32, with duplicates pre-summed if a target is frequent.

    Only that case needs a sort.
    """
    rows = _widened(rows)
    if rows.dtype != np.float32 or len(rows) <= _MAX_REPEATS:
        return rows
    counts = jnp.zeros(len(rows), np.int32)
    counts = counts.at[targets % len(rows)].add((targets != DROPPED).astype(np.int32))
    return lax.cond(counts.max() > _MAX_REPEATS, _merged, lambda rows, _: rows, rows, targets)


@kernel("scatter_add")
def scatter_add(call: Call, rows: Array, ids: Array, height: Any) -> Array:
    targets = _targets(call, ids, 1, len(rows))
    result = jnp.zeros((call.padded_shape(call.shape)[0], *rows.shape[1:]), accumulator(rows.dtype))
    return result.at[targets].add(_coalesced(rows, targets), mode="drop").astype(rows.dtype)


@kernel("sgd_rows", accepts=lambda parameter, *rest: not is_narrow(parameter.dtype))
def sgd_rows(call: Call, parameter: Array, ids: Array, rows: Array, rate: Array) -> Array:
    """Not a primitive, but its decomposition would touch the whole table."""
    targets = _targets(call, ids, 1, len(rows))
    if call.failed is not None:
        targets = jnp.where(call.failed, DROPPED, targets)
    rows = resize(rows, (len(rows), *parameter.shape[1:]))
    return parameter.at[targets].add(-rate * _coalesced(rows, targets), mode="drop")


@kernel("first_occurrence")
def first_occurrence(call: Call, ids: Array, height: Any) -> Array:
    return jnp.where(ids < 0, -1, _first_places(_targets(call, ids, 0, len(ids))))


@kernel("check_range")
def check_range(call: Call, ids: Array, low: Any, limit: Any, lod: Any, *, report: Any) -> None:
    if ids.size:
        is_wrong = _masked_input(call, (ids < low) | (ids >= limit), range(ids.ndim), False).ravel()
        first = jnp.argmax(is_wrong)
        place = call.flat_places(call.op.inputs[0].shape).ravel()[first]
        call.fail_if(is_wrong[first], place, ids.ravel()[first])


def _segment_tables(x: None, lod: LoD) -> list[np.ndarray]:
    return [lod.row_ids(), lod.lengths()]


_with_segments = with_tables(
    _segment_tables,
    Table("the rows of a LoD", fill=DROPPED),
    Table("the sequences of a LoD", fill=0),
)


def _segments(call: Call, x: Array, fill: Any) -> Any:
    """An output full of `fill`, indexed by each row's sequence."""
    result = jnp.full((call.padded_shape(call.shape)[0], *x.shape[1:]), fill, x.dtype)
    return result.at[resize(call.tables[0], x.shape[:1], DROPPED)]


@kernel("segment_sum")
@_with_segments
def segment_sum(call: Call, x: Array, lod: Any) -> Array:
    wide = _widened(x)
    if wide.dtype != np.float32 or len(x) <= _MAX_REPEATS:
        return (
            _segments(call, wide, 0).add(wide, mode="drop", indices_are_sorted=True).astype(x.dtype)
        )
    # Sum in chunks that start at each sequence and every `_RUN` rows. Only the chunks' sums are
    # added in float64.
    count, owners = call.padded_shape(call.shape)[0], resize(call.tables[0], x.shape[:1], DROPPED)
    runs = jnp.where(owners == DROPPED, DROPPED, owners + places(owners.shape, 0) // _RUN)
    sums = jnp.zeros((count + len(x) // _RUN, *x.shape[1:]), np.float32)
    sums = sums.at[runs].add(wide, mode="drop", indices_are_sorted=True)
    owners = jnp.full(len(sums), DROPPED, owners.dtype).at[runs].min(owners, mode="drop")
    totals = jnp.zeros((count, *x.shape[1:]), np.float64)
    return totals.at[owners].add(sums.astype(np.float64), mode="drop").astype(x.dtype)


@kernel("segment_max")
@_with_segments
def segment_max(call: Call, x: Array, lod: Any) -> Array:
    result = _segments(call, x, lowest(x.dtype)).max(x, mode="drop", indices_are_sorted=True)
    is_filled = resize(call.tables[1], result.shape[:1]) > 0
    return jnp.where(is_filled.reshape(-1, *(1,) * (x.ndim - 1)), result, jnp.zeros((), x.dtype))
