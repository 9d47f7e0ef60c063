"""Accumulating the gradients of each value during a backward pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lodflow_core.ir.graph import Cut, Op
from lodflow_core.ir.values import Dim, Value, identical
from lodflow_core.primitives.creation import iota
from lodflow_core.primitives.promotion import cast, is_narrow, widened
from lodflow_core.primitives.rows import SparseRows, accumulate, dense, scatter_add
from lodflow_core.primitives.shapes import concat_steps, move_axis, pad
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import view


def slice_rows(gradient: Tensor, start: Dim, axis: int) -> tuple[Tensor, Tensor]:
    """The gradient of a slice as ids [n] and rows [n, ...], with the sliced axis first."""
    rows = move_axis(gradient.values, axis, 0)
    return iota(rows.shape[0]) + start, rows


def scattered(ids: Tensor, rows: Tensor, x: Tensor, axis: int) -> Tensor:
    """Zeros like `x`, with `rows` [n, ...] added at the positions `ids` [n] of `axis`."""
    total = move_axis(scatter_add(rows, ids, x.shape[axis]), 0, axis)
    return view(total, x.shape, x.lod)


# Up to this many slices of one value, padding and adding their gradients beats one scatter.
_MAX_PADDED_SLICES = 8


def _tiled(slices: Sequence[tuple[Tensor, Dim]], axis: int, size: Dim) -> list[Tensor] | None:
    """The gradients in order, if their slices are known to cover the axis exactly once."""
    by_start = {start: g for g, start in slices if type(start) is int}
    parts, end = [], 0
    while end in by_start:
        parts.append(by_start.pop(end))
        end += parts[-1].shape[axis]
    return parts if len(parts) == len(slices) and identical(end, size) else None


def _joined_slices(x: Tensor, axis: int, slices: Sequence[tuple[Tensor, Dim]]) -> Iterator[Tensor]:
    """Terms of the gradient of `x`, from that of each slice along `axis` and the slice's start."""
    if (parts := _tiled(slices, axis, x.shape[axis])) is not None:
        yield concat_steps(parts, axis)
    elif len(slices) <= _MAX_PADDED_SLICES:
        yield from (pad(g, start, x.shape[axis], axis=axis) for g, start in slices)
    else:
        ids, rows = zip(*(slice_rows(*each, axis) for each in slices), strict=True)
        yield scattered(concat_steps(ids), concat_steps(rows), x, axis)


def gradient_key(value: Value) -> Hashable:
    """The key under which a value's gradient is accumulated. All reads of a variable share one.

    That of an op's output is the op's serial plus the output's index.
    """
    if value.node is not None:
        return value.node.serial + value.index
    if value.index:
        return "leaf", value.index
    variable = getattr(value, "variable", None)
    return -id(value if variable is None else variable)


@dataclass(slots=True)
class _Deferred:
    """The terms of one sum that are joined only when it is read."""

    sparse: list[SparseRows] = field(default_factory=list)
    slices: dict[int, tuple[Tensor, list[Any]]] = field(default_factory=dict)  # by axis
    sliced_rows: int = 0


class Totals:
    """Running sums of gradients, by `gradient_key`."""

    def __init__(self) -> None:
        self._sums: dict[Hashable, Any] = {}
        self._narrow: dict[Hashable, Any] = {}  # the types of the sums that are kept in float32
        self._deferred: defaultdict[Hashable, _Deferred] = defaultdict(_Deferred)

    def add(self, key: Hashable, gradient: Any) -> None:
        """Add a dense or sparse gradient to the sum for `key`."""
        if type(gradient) is SparseRows:
            self._deferred[key].sparse.append(gradient)
        elif key in self._sums:
            self._accumulate(key, gradient)
        else:
            self._sums[key] = gradient

    def _accumulate(self, key: Hashable, gradient: Any) -> None:
        total = self._sums.get(key)
        if total is not None and is_narrow(gradient := dense(gradient)):
            self._narrow[key] = gradient.dtype
            total, gradient = map(widened, (dense(total), gradient))
        self._sums[key] = accumulate(total, gradient)

    def defer_slice(self, op: Op, gradient: Tensor) -> bool:
        """Defer the gradient of a `narrow`, so that its input's is built once. Says if it did."""
        (x, start, size), axis = op.inputs, op.attrs["axis"]
        if not isinstance(size, int) or type(x.node) is Cut:
            return False
        deferred = self._deferred[key := gradient_key(x)]
        deferred.slices.setdefault(axis, (x, []))[1].append((gradient, start))
        deferred.sliced_rows += size
        if isinstance(x.shape[axis], int) and deferred.sliced_rows > x.shape[axis]:
            self._add_slices(key, deferred)  # overlapping slices would take more memory than `x`
        return True

    def _add_slices(self, key: Hashable, deferred: _Deferred) -> None:
        for axis, (x, slices) in deferred.slices.items():
            for term in _joined_slices(x, axis, slices):
                self.add(key, view(term, x.shape, x.lod))
        deferred.slices, deferred.sliced_rows = {}, 0

    def get(self, key: Hashable, keep: bool) -> Any:
        """The sum for `key`, or None. It is removed unless `keep` is true."""
        if key in self._deferred:
            deferred = self._deferred.pop(key)
            if parts := deferred.sparse:
                join = concat_steps
                ids, rows = join([x.ids for x in parts]), join([x.rows for x in parts])
                self._accumulate(key, SparseRows(ids, rows, parts[0].height))
            self._add_slices(key, deferred)
        if key in self._narrow:
            self._sums[key] = cast(self._sums[key], self._narrow.pop(key))
        return self._sums.get(key) if keep else self._sums.pop(key, None)
