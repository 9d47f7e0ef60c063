"""The linear layer as a function."""

from __future__ import annotations

from typing import Any

from lodflow_core.dispatch import replayed
from lodflow_core.errors import ShapeError, api
from lodflow_core.host import product, require
from lodflow_core.ir import compound
from lodflow_core.primitives import (
    multiply_matrices,
    require_float,
    require_rank,
    require_same_dtype,
    require_shape,
    reshaped,
    subject,
    sum,
    wide_decomposition,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.quantized import Quantized, quantized_linear


@compound("linear")
def linear_op(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [rows, inputs] @ weight [inputs, outputs] + bias [outputs]."""
    return Tensor.spec(x.dtype, (x.shape[0], weight.shape[1]), x.lod)


@wide_decomposition(linear_op)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = multiply_matrices(x, weight)
    return result if bias is None else result + view(bias, result.shape[1:], None)


@linear_op.gradient
def _linear_gradient(g: Tensor, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return (
        lambda: multiply_matrices(g, weight, flip_b=True),
        lambda: multiply_matrices(x, g, flip_a=True),
        lambda: sum(g, 0),
    )


def checked_matrix(op_name: str, role: str, matrix: Any, is_table: bool) -> Tensor | Quantized:
    """A weight [inputs, outputs] or a table [vocabulary, width], still quantised if it was one."""
    if isinstance(matrix, Quantized) and matrix.is_table == is_table:
        return matrix
    matrix = require_float(op_name, matrix, role)
    axes = ("vocabulary", "width") if is_table else ("inputs", "outputs")
    require_rank(op_name, role, matrix, *axes)
    return matrix


@replayed
def checked_linear(op_name: str, x: Any, weight: Any, bias: Any, is_table: bool = False) -> Tensor:
    """`linear`, with errors in the name of the layer that uses it.

    With `is_table`, the weight is [outputs, inputs] and there is no bias.
    """
    x, weight = require_float(op_name, x), checked_matrix(op_name, "the weight", weight, is_table)
    inputs, outputs = weight.shape[::-1] if is_table else weight.shape
    if bias is not None:
        bias = require_float(op_name, bias, "the bias")
        require_shape(op_name, "the bias", bias, (outputs,), "give one bias for each output.")
    require_same_dtype(op_name, x, weight.scale if isinstance(weight, Quantized) else weight, bias)
    require(
        x.ndim > (x.lod is not None) and x.shape[-1] == inputs,
        lambda: ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, but the layer takes rows of "
            f"{inputs} features.",
            fix="make the layer's input size equal to the last size of its input.",
        ),
    )
    rows = x if x.ndim == 2 else reshaped(x, (product(x.shape[:-1]), x.shape[-1]))
    if isinstance(weight, Quantized):
        rows = quantized_linear(rows, weight.values, weight.scale, bias)
    elif is_table:
        rows = view(
            multiply_matrices(rows, weight, flip_b=True), (rows.shape[0], outputs), rows.lod
        )
    else:
        rows = linear_op(rows, weight, bias)
    return rows if x.ndim == 2 else reshaped(rows, (*x.shape[:-1], outputs), x.lod)


@api
def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """`x` [..., inputs] @ `weight` [inputs, outputs] + `bias` [outputs], with the LoD of `x`."""
    return checked_linear("linear", x, weight, bias)
