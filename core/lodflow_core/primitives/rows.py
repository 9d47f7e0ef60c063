"""Gathering and scattering rows, and `SparseRows`, the sparse gradient of a gather."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from lodflow_core import dtypes
from lodflow_core.errors import ShapeError, api
from lodflow_core.host.sizes import product, require
from lodflow_core.ir.registry import primitive
from lodflow_core.ir.values import Dim
from lodflow_core.primitives.elementwise import add
from lodflow_core.primitives.inputs import index_tensor
from lodflow_core.primitives.shapes import concat, reshaped
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import view


@primitive("take")
def take(x: Tensor, ids: Tensor) -> Tensor:
    """Rows of `x` at int64 `ids` of any shape. A negative id gives zeros; none is too large."""
    return Tensor.spec(x.dtype, (*ids.shape, *x.shape[1:]), ids.lod)


@take.gradient
def _take_gradient(g: Tensor, y: Tensor, x: Tensor, ids: Tensor) -> Any:
    def sparse() -> SparseRows:
        count = product(ids.shape)
        return SparseRows(reshaped(ids, (count,)), reshaped(g, (count, *x.shape[1:])), x.shape[0])

    return sparse


@primitive("scatter_add")
def scatter_add(rows: Tensor, ids: Tensor, height: Dim) -> Tensor:
    """`height` rows of zeros with `rows` [n, ...] added at `ids` [n]. Negative ids are left out."""
    return Tensor.spec(rows.dtype, (height, *rows.shape[1:]))


scatter_add.gradient(lambda g, y, rows, ids, height: lambda: take(g, ids))


@primitive("first_occurrence")
def first_occurrence(ids: Tensor, height: Dim) -> Tensor:
    """For each of `ids` [n], all below `height`, the first place with that id; -1 if negative."""
    return Tensor.spec(dtypes.INT64, ids.shape)


def merged_rows(gradient: SparseRows) -> Tensor:
    """The rows of a sparse gradient, with those of one id summed into one and the others zero."""
    places = first_occurrence(gradient.ids, gradient.height)
    return scatter_add(gradient.rows, places, gradient.rows.shape[0])


def take_rows(x: Tensor, index: Any, lod: Any, count: Dim | None = None) -> Tensor:
    """The rows of `x` [n, ...] at a host index map, with the LoD `lod`: [count, ...].

    `count` is `lod.rows` by default.
    """
    rows = take(x, index_tensor(index, lod.rows if count is None else count))
    return view(rows, rows.shape, lod)


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A gradient that is zero outside some rows: `rows` [n, ...] are added at `ids` [n].

    An id may occur more than once, and a negative one marks a row to leave out.
    """

    ids: Tensor
    rows: Tensor
    height: Dim

    @api
    def to_dense(self) -> Tensor:
        """The whole gradient, [height, ...]."""
        return scatter_add(self.rows, self.ids, self.height)

    __array_ufunc__ = None  # NumPy's scalars defer to the operators below

    @api
    def __add__(self, other: Any) -> Any:
        """Sparse if both are, so that gradients can be accumulated over batches."""
        if not isinstance(other, SparseRows):
            return self if isinstance(other, int) and other == 0 else self.to_dense() + other
        require(
            self.height == other.height,
            lambda: ShapeError(
                f"add: the gradients are of tables with {self.height} and {other.height} rows.",
                fix="add only gradients of one parameter.",
            ),
        )
        return accumulate(self, other)

    @api
    def __mul__(self, factor: Any) -> Any:
        is_scalar = getattr(factor, "ndim", 0) == 0 and not isinstance(factor, list | tuple)
        return replace(self, rows=self.rows * factor) if is_scalar else self.to_dense() * factor

    @api
    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    __radd__, __rmul__ = __add__, __mul__


def dense(gradient: Any) -> Any:
    """`SparseRows` as a dense tensor [height, ...]; any other gradient as it is."""
    return gradient.to_dense() if isinstance(gradient, SparseRows) else gradient


def accumulate(first: Any, second: Any) -> Any:
    """The sum of two gradients of one value. None stands for zero."""
    if type(first) is Tensor and type(second) is Tensor:
        return add(first, second)
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, SparseRows) and isinstance(second, SparseRows):
        ids = concat([first.ids, second.ids])
        return SparseRows(ids, concat([first.rows, second.rows]), first.height)
    if not isinstance(first, Tensor | SparseRows):
        return first.add_gradient(second)
    return add(dense(first), dense(second))
