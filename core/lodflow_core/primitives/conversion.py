"""Tensors from nested lists, arrays and padded arrays, and back."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base.arguments import flag, whole_number
from lodflow_core.base.thread_state import override
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import ArgumentError, LoDError, LodflowError, api, plural
from lodflow_core.host import index_maps
from lodflow_core.host.sizes import product, require
from lodflow_core.ir.values import Scalar, identical
from lodflow_core.lod import MAX_DEPTH, LoD
from lodflow_core.primitives.creation import full
from lodflow_core.primitives.inputs import (
    as_tensor,
    check_covers,
    given_lod,
    lod_of,
    require_float,
    with_lod,
)
from lodflow_core.primitives.padding import known_depth, sequence_pad, sequence_unpad
from lodflow_core.primitives.parsing import (
    HasGradients,
    importer_of,
    is_list,
    needs_ops,
    parse,
    require_shallow,
    too_flat,
)
from lodflow_core.primitives.promotion import cast
from lodflow_core.primitives.shapes import concat, stack, stretchable
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_core.tracing.builder import leaf, snapshot


def _join_tensors(data: Any) -> Tensor:
    """Nested lists of tensors, joined by ops. Each tensor with rows is a sequence."""
    parts = [x if isinstance(x, Tensor) else from_data(x) for x in data]
    if all(x.ndim == 0 for x in parts):
        return stack(parts)
    sequences = []
    for x in parts:
        count = x.lod.count(0) if x.lod is not None else x.shape[0] if x.ndim else None
        if count is None:
            raise LoDError(
                "tensor: the list holds both scalars and sequences.",
                fix="nest every item equally deep; x[None] is a sequence of one.",
            )
        lod = index_maps.lod_from_lengths(count)
        sequences.append(with_lod(x, lod if x.lod is None else index_maps.nested_lods(lod, x.lod)))
    # An empty list has no type of its own, so it takes that of its neighbours.
    like = next(x for x in sequences if needs_ops(x))
    for at, item in enumerate(data):
        if is_list(item) and not len(item):
            lod = LoD.from_lengths([[0]] + [[]] * (like.lod.depth - 1))
            sequences[at] = Tensor.wrap(np.empty((0, *like.shape[1:]), like.dtype), lod)
    return concat(sequences)


def _with_depth(x: Tensor, depth: int) -> Tensor:
    """Turn axes into LoD levels, or levels of equal lengths into axes."""
    current = 0 if x.lod is None else known_depth("tensor", x.lod)
    if x.ndim <= depth - current > 0:
        raise too_flat(depth)
    for _ in range(current, depth):
        lengths = full(x.shape[:1], x.shape[1], dtypes.INT64)
        x = sequence_unpad(x, lengths)
    for _ in range(depth, current):
        rows, x = x.shape[0], sequence_pad(x)
        require(
            rows == product(x.shape[:2]),
            lambda: LoDError(
                f"tensor: the sequences differ in length, so they need more than "
                f"{plural(depth, 'LoD level')}.",
                fix="pad them with ops.sequence_pad, or take the packed rows with .values.",
            ),
        )
    return x


def _converted(x: Tensor, dtype: np.dtype | None, lod_depth: int | None) -> Tensor:
    x = snapshot(x) if dtype is None else cast(snapshot(x), dtype)
    return x if lod_depth is None else _with_depth(x, lod_depth)


def from_data(
    data: Any, dtype: np.dtype | None = None, lod_depth: int | None = None, dense: bool = False
) -> Tensor:
    """Like `parse`, but also for data that needs ops, such as lists of traced tensors."""
    if lod_depth is not None and importer_of(data) is not None:
        with override(builder=None):
            x = _with_depth(parse(data, dtype), lod_depth)
        x.storage, x.device = np.asarray(x), None
        return x
    with contextlib.suppress(HasGradients):
        return parse(data, dtype, lod_depth, dense)
    require_shallow(list(data))
    return _converted(_join_tensors(data), dtype, lod_depth)


@api
def tensor(
    data: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    lengths: Any = None,
    offsets: Any = None,
    lod: LoD | None = None,
    lod_depth: int | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make a tensor from a copy of `data`.

    - Nested lists of integers are sequences, whatever their lengths: `[[4, 8], [], [15]]`.
    - Nested lists of floats get a LoD level down to the deepest that varies in length, so
      `[[1., 2.], [3., 4.]]` is a matrix.
    - In a list of arrays [length, ...], each array is a sequence.
    - Arrow list arrays, Awkward arrays and PyTorch's nested tensors keep their nesting.
    - `lod_depth` sets the number of levels instead; 0 gives a dense tensor.
    - Packed rows [rows, ...] are cut by `lengths`, `offsets` (one list, or one a level) or `lod`.

    Python floats become float32 and ints int64; arrays keep their type unless `dtype` is given.
    Gradients flow through to tensors in `data`, unless `requires_grad` makes the result a source.

    >>> words = tensor([[4, 8, 15], [], [16, 23]])
    >>> words.shape, words.lod
    ((5,), LoD([[0, 3, 3, 5]]))
    >>> tensor([4, 8, 15], lengths=[1, 2]).tolist()
    [[4], [8, 15]]
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if lod_depth is not None:
        lod_depth = whole_number("tensor", "lod_depth", lod_depth)
        if lod_depth > MAX_DEPTH:
            raise ArgumentError(
                f"tensor: lod_depth is {lod_depth}.", fix=f"give an int from 0 to {MAX_DEPTH}."
            )
    chosen = given_lod("tensor", lengths=lengths, offsets=offsets, lod=lod, lod_depth=lod_depth)
    data = as_tensor("tensor", data) if isinstance(data, Scalar) else data
    if isinstance(data, Tensor):
        result = _converted(data, dtype, lod_depth)
    else:
        result = from_data(data, dtype, lod_depth if chosen is None else 0)
        if not is_list(data) and result.block is None and not result.requires_grad:
            result.storage = np.array(result.storage, order="C")
    if chosen is not None:
        check_covers("tensor", chosen, result)
        result = with_lod(result, chosen)
    if flag("tensor", "requires_grad", requires_grad):
        result = leaf(require_float("tensor(requires_grad=True)", result), needs_grad=True)
    return result


def variable_array(value: Any, dtype: DTypeLike | None) -> np.ndarray:
    """A fresh dense copy of `value`, as the storage of a new Variable."""
    if isinstance(value, Tensor):
        value = (value if value.lod is None else _with_depth(value, 0)).numpy()
    with override(grad_enabled=False):
        found = from_data(value, None if dtype is None else dtypes.as_dtype(dtype), 0)
    return np.array(found, order="C")


def to_padded(x: Tensor, value: float) -> tuple[np.ndarray, Any]:
    """NumPy arrays (padded [sequences, longest, ...], lengths); see `Tensor.to_padded`."""
    lod = lod_of(x, "to_padded")
    rows = np.asarray(x)
    sizes = [lod.longest(level) for level in range(lod.depth)]
    with override(builder=None):
        row = Tensor.spec(x.dtype, x.shape[1:])
        fill = np.asarray(stretchable("to_padded", "value", value, row))
    padded = np.full((lod.count(0), *sizes, *rows.shape[1:]), fill)
    padded[index_maps.padded_rows(lod, *sizes) >= 0] = rows
    lengths = [lod.lengths(level).copy() for level in range(lod.depth)]
    return padded, lengths[0] if lod.depth == 1 else lengths


@api
def from_padded(padded: TensorLike, lengths: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Make a tensor from `padded` [sequences, longest, ...] and `lengths` [sequences].

    For more levels, `padded` has a further axis a level and `lengths` is one list a level.
    """
    padded = tensor(padded, dtype, lod_depth=0)
    if padded.ndim == 1 and identical(padded.shape[0], 0):  # `[]` is a batch of no sequences
        padded = padded.reshape(0, 0)
    try:
        return sequence_unpad(padded, lengths)
    except LodflowError as error:
        error.cause = error.cause.replace("sequence_unpad:", "from_padded:")
        raise
