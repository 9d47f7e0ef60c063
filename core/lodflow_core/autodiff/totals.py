"""Accumulating the gradients of each value during a backward pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate as running_sums
from typing import Any

from lodflow_core.ir.graph import Op
from lodflow_core.ir.values import Dim, Value
from lodflow_core.primitives.creation import iota
from lodflow_core.primitives.promotion import cast, is_narrow, widened
from lodflow_core.primitives.rows import SparseRows, accumulate, dense, scatter_add
from lodflow_core.primitives.shapes import concat, concat_steps, move_axis, pad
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


def sum_of_slices(x: Tensor, axis: int, slices: Sequence[tuple[Tensor, Dim]]) -> Tensor:
    """The gradient of `x`, from that of each slice along `axis` and the slice's start."""
    ids, rows = zip(*(slice_rows(*each, axis) for each in slices), strict=True)
    return scattered(concat_steps(ids), concat_steps(rows), x, axis)


def _sum_of_parts(x: Tensor, axis: int, parts: list[tuple[int, Tensor]]) -> Iterator[Tensor]:
    """Terms that add up to the gradient of `x`, from the start and the gradient of a few slices.

    The parts of a `split` need only be joined.
    """
    starts, gradients = zip(*sorted(parts, key=lambda part: part[0]), strict=True)
    edges = tuple(running_sums((each.shape[axis] for each in gradients), initial=0))
    if edges == (*starts, x.shape[axis]):
        yield view(concat([each.values for each in gradients], axis), x.shape, x.lod)
        return
    for start, gradient in parts:
        yield view(pad(gradient, start, x.shape[axis], axis=axis), x.shape, x.lod)


# Up to this many slices of one value, padding and adding their gradients beats one scatter.
_MAX_PADDED_SLICES = 8


def gradient_key(value: Value) -> Hashable:
    """The key under which a value's gradient is accumulated. All reads of a variable share one."""
    if value.node is not None:
        return value.node.serial, value.index
    if value.index:
        return "leaf", value.index
    variable = getattr(value, "variable", None)
    return id(value if variable is None else variable)


class Totals:
    """Running sums of gradients, by `gradient_key`. Sparse terms are added only when read."""

    def __init__(self) -> None:
        self._sums: dict[Hashable, Any] = {}
        self._narrow: dict[Hashable, Any] = {}  # the types of the sums that are kept in float32
        self._sparse: dict[Hashable, list[SparseRows]] = {}
        self._slices: dict[Hashable, dict[int, tuple[Tensor, list[Any]]]] = {}  # by axis
        self._parts: dict[Hashable, dict[int, tuple[Tensor, list[Any]]]] = {}  # the first few
        self._slice_counts: Counter[Hashable] = Counter()
        self._kept_rows: Counter[Hashable] = Counter()

    def add(self, key: Hashable, gradient: Any) -> None:
        """Add a dense or sparse gradient to the sum for `key`."""
        if isinstance(gradient, SparseRows):
            self._sparse.setdefault(key, []).append(gradient)
        else:
            self._accumulate(key, gradient)

    def _accumulate(self, key: Hashable, gradient: Any) -> None:
        total = self._sums.get(key)
        if total is not None and is_narrow(gradient := dense(gradient)):
            self._narrow[key] = gradient.dtype
            total, gradient = map(widened, (dense(total), gradient))
        self._sums[key] = accumulate(total, gradient)

    def defer_slice(self, op: Op, gradient: Tensor) -> bool:
        """Defer the gradient of a `narrow` until its siblings have come. Returns whether it did."""
        (x, start, size), axis, key = op.inputs, op.attrs["axis"], gradient_key(op.inputs[0])
        self._slice_counts[key] += 1
        if not isinstance(size, int):
            return False
        if self._slice_counts[key] <= _MAX_PADDED_SLICES:
            if not (isinstance(start, int) and isinstance(x.shape[axis], int)):
                return False
            self._parts.setdefault(key, {}).setdefault(axis, (x, []))[1].append((start, gradient))
            return True
        self._slices.setdefault(key, {}).setdefault(axis, (x, []))[1].append((gradient, start))
        self._kept_rows[key] += size
        if isinstance(x.shape[axis], int) and self._kept_rows[key] > x.shape[axis]:
            self._add_slices(key)  # overlapping slices would take more memory than `x`
        return True

    def _add_slices(self, key: Hashable) -> None:
        del self._kept_rows[key]
        for axis, (x, slices) in self._slices.pop(key).items():
            self.add(key, sum_of_slices(x, axis, slices))

    def get(self, key: Hashable, keep: bool) -> Any:
        """The sum for `key`, or None. It is removed unless `keep` is true."""
        if key in self._sparse:
            parts, join = self._sparse.pop(key), concat_steps
            ids, rows = join([x.ids for x in parts]), join([x.rows for x in parts])
            joined = SparseRows(ids, rows, parts[0].height)
            self._accumulate(key, joined)
        if key in self._parts:
            for axis, (x, parts) in self._parts.pop(key).items():
                for term in _sum_of_parts(x, axis, parts):
                    self._accumulate(key, term)
        if key in self._slices:
            self._add_slices(key)
        if key in self._narrow:
            self._sums[key] = cast(self._sums[key], self._narrow.pop(key))
        return self._sums.get(key) if keep else self._sums.pop(key, None)
