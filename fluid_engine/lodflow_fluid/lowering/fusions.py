"""Fuses sequences of Fluid ops into single ops for which backends have kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lodflow_core.host import product
from lodflow_core.ir import identical, same_shape
from lodflow_core.primitives import reshaped
from lodflow_core.tensor import Tensor
from lodflow_fluid.graph.operator import Operator
from lodflow_ops.linear import linear_op

if TYPE_CHECKING:
    from lodflow_fluid.lowering.frames import Frame


def fused_linear(ops: Sequence[Operator], at: int, frame: Frame) -> bool:
    """Lower an `fc`'s product and bias as one op, if nothing else uses the product."""
    if [op.type for op in ops[at : at + 2]] != ["mul", "elementwise_add"]:
        return False
    mul, add, walk = ops[at], ops[at + 1], frame.walk
    between, lead = mul.output_var("Out"), mul.attr("x_num_col_dims")
    if between is None or add.input_var("X") is not between or walk.is_used_beyond(between, add):
        return False
    is_stopped = between.name in walk.always_stopped or between.name in walk.sometimes_stopped
    if between in walk.watched or is_stopped or between.error_clip is not None:
        return False
    names = mul.input_var("X"), mul.input_var("Y"), add.input_var("Y")
    x, weight, bias = values = [frame.values.get(name) for name in names]
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and isinstance(bias, Tensor)):
        return False
    if not (0 < lead < x.ndim and weight.ndim == 2 and add.attr("axis") in (lead, -1)):
        return False
    is_float = x.dtype.kind == "f" and all(each.dtype == x.dtype for each in values)  # type: ignore[union-attr]
    fits = identical(product(x.shape[lead:]), weight.shape[0]) and mul.attr("y_num_col_dims") == 1
    if not (is_float and fits and same_shape(bias.shape, weight.shape[1:])):
        return False
    rows = linear_op(reshaped(x, (product(x.shape[:lead]), weight.shape[0])), weight, bias.values)
    frame.write(add.output_var("Out"), reshaped(rows, (*x.shape[:lead], weight.shape[1]), x.lod))
    frame.done.add(add)
    return True
