"""The linear layer as a function."""

from __future__ import annotations

from typing import Any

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


def checked_linear(op_name: str, x: Any, weight: Any, bias: Any) -> Tensor:
    """`linear`, with errors in the name of the layer that uses it."""
    x, weight = require_float(op_name, x), require_float(op_name, weight, "the weight")
    require_rank(op_name, "the weight", weight, "inputs", "outputs")
    if bias is not None:
        bias = require_float(op_name, bias, "the bias")
        require_shape(op_name, "the bias", bias, weight.shape[1:], "give one bias for each output.")
    require_same_dtype(op_name, x, weight, bias)
    require(
        x.ndim > (x.lod is not None) and x.shape[-1] == weight.shape[0],
        lambda: ShapeError(
            f"{op_name}: {subject(x)} has the shape {x.shape}, but the layer takes rows of "
            f"{weight.shape[0]} features.",
            fix="make the layer's input size equal to the last size of its input.",
        ),
    )
    if x.ndim == 2:
        return linear_op(x, weight, bias)
    rows = linear_op(reshaped(x, (product(x.shape[:-1]), x.shape[-1])), weight, bias)
    return reshaped(rows, (*x.shape[:-1], weight.shape[1]), x.lod)


@api
def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """`x` [..., inputs] @ `weight` [inputs, outputs] + `bias` [outputs], with the LoD of `x`."""
    return checked_linear("linear", x, weight, bias)
