"""What the op types of optimizers share."""

from __future__ import annotations

from typing import Any

from lodflow_core import dispatch, dtypes
from lodflow_core.ir import OpDef
from lodflow_core.primitives import (
    SparseRows,
    first_occurrence,
    iota,
    require_float,
    require_shape,
    scatter_add,
)
from lodflow_core.tensor import Tensor, Variable
from lodflow_fluid.operators._dense import bare, one_number, require_one_dtype
from lodflow_ops import functional as ops
from lodflow_ops import updates


class EagerState(Variable):
    """The value of a persistable dygraph variable, which optimizer ops update in place."""

    __slots__ = ()


def updated(definition: OpDef, *inputs: Any, **attrs: Any) -> Any:
    """The results of one of core's update ops. Eager state is changed in place, and returned."""
    state = inputs[: definition.updates]
    if not all(isinstance(each, EagerState) for each in state):
        return definition(*inputs, **attrs)
    dispatch.update(definition, *inputs, **attrs)
    return state if len(state) > 1 else state[0]


def rate_for(op_name: str, parameter: Tensor, rate: Tensor) -> Tensor:
    """The learning rate as a scalar of the parameter's type."""
    return ops.cast(one_number(op_name, "the learning rate", rate), parameter.dtype)


def checked_gradient(op_name: str, parameter: Tensor, gradient: Any, *accumulators: Tensor) -> Any:
    """Check the gradient and accumulators against the parameter. Return it without its LoD."""
    require_float(op_name, parameter, "the parameter")
    for each in accumulators:
        require_one_dtype(op_name, parameter, each)
        fix = "load the optimizer's state from a checkpoint of this same model."
        require_shape(op_name, "an accumulator", each, parameter.shape, fix)
    fix = "pair each parameter with its own gradient."
    if not isinstance(gradient, SparseRows):
        require_one_dtype(op_name, parameter, gradient)
        require_shape(op_name, "the gradient", gradient, parameter.shape, fix)
        return bare(gradient)
    require_one_dtype(op_name, parameter, gradient.rows)
    whole = Tensor.spec(parameter.dtype, (gradient.height, *gradient.rows.shape[1:]))
    require_shape(op_name, "the gradient", whole, parameter.shape, fix)
    return gradient


def distinct_rows(gradient: SparseRows) -> tuple[Tensor, Tensor]:
    """The ids, with -1 for each repeat, and the rows, summed at each id's first place."""
    places, count = first_occurrence(gradient.ids, gradient.height), gradient.ids.shape[0]
    ids = ops.where(places == iota(count), gradient.ids, -1)
    return ids, scatter_add(gradient.rows, places, count)


def with_rows_added(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """`table` with `rows` added at `ids`, by an update that leaves the other rows untouched."""
    return updated(updates.sgd_rows, table, ids, rows, ops.full((), -1, table.dtype))


def squared_norm(x: Tensor) -> Tensor:
    """The sum of squares, in float32 at least: the square of 256 is beyond float16."""
    return ops.sum(ops.square(ops.cast(x, dtypes.FLOAT32) if x.dtype.itemsize < 4 else x))


def norm(x: Tensor) -> Tensor:
    return ops.cast(ops.sqrt(squared_norm(x)), x.dtype)
