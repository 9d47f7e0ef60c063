"""Gradients that each cover a few rows of a value, as those of `x[step]` and `table[ids]` do.

Making each one dense would cost the size of the whole value at every step.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from lodflow_core.autodiff.totals import scattered, slice_rows
from lodflow_core.control import weight_gradients
from lodflow_core.control.arrays import TensorArray
from lodflow_core.control.branches import cond
from lodflow_core.ir.graph import Op
from lodflow_core.ir.values import Dim, Value
from lodflow_core.primitives.creation import filled, iota
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import view


def partial_axis(gradient: Tensor, producers: dict[Value, Op]) -> int | None:
    """If a traced gradient is a sum of pads or scatters along one axis, that axis; else None."""
    terms = weight_gradients.terms_of(gradient, producers)
    if not terms or any(op.definition.name not in ("widen", "scatter_add") for op in terms):
        return None
    axis, *others = {op.attrs.get("axis", 0) for op in terms}
    return None if others else axis


class RowSum(NamedTuple):
    """A loop-carried gradient of `x`: a dense sum, plus rows that are yet to be added to it.

    The rows are added once they outnumber those of `x`, which bounds both time and memory.
    """

    total: Tensor
    ids: TensorArray
    rows: TensorArray
    pending: Dim

    @staticmethod
    def starting_at(total: Tensor, axis: int) -> RowSum:
        """The dense sum `total`, with no pending rows."""
        row_shape = (*total.shape[:axis], *total.shape[axis + 1 :])
        ids, rows = iota(0), filled((0, *row_shape), 0, total.dtype)
        return RowSum(total, TensorArray([ids]), TensorArray([rows]), 0)

    def plus(self, gradient: Tensor, producers: dict[Value, Op], x: Tensor, axis: int) -> Any:
        """This sum with one step's `gradient` added."""
        if partial_axis(gradient, producers) != axis:
            return self._replace(total=view(self.total, x.shape, x.lod) + gradient)
        total, ids, rows, pending = self
        for op in weight_gradients.terms_of(gradient, producers):
            first, second, _ = op.inputs
            is_slice = op.definition.name == "widen"
            new_ids, new_rows = slice_rows(first, second, axis) if is_slice else (second, first)
            ids, rows = ids.append(new_ids.values), rows.append(new_rows.values)
            pending += new_ids.shape[0]
        longer = RowSum(total, ids, rows, pending)
        return cond(
            pending > x.shape[axis],
            lambda: RowSum.starting_at(longer.dense(x, axis), axis),
            lambda: longer,
        )

    def dense(self, x: Tensor, axis: int) -> Tensor:
        """The whole gradient, with the shape and LoD of `x`."""
        added = scattered(self.ids.concat(), self.rows.concat(), x, axis)
        return view(self.total, x.shape, x.lod) + added
