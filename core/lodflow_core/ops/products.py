"""Matrix products."""

from __future__ import annotations

from typing import Any

from lodflow_core.errors import ShapeError, api
from lodflow_core.host import product, require
from lodflow_core.ops.elementwise import broadcast_shapes
from lodflow_core.ops.inputs import (
    operands,
    require_float,
    require_rank,
    require_same_dtype,
    require_shape,
    subject,
)
from lodflow_core.ops.misuse import (
    require_within_sequences,
)
from lodflow_core.ops.precision import wide_decomposition
from lodflow_core.ops.reductions import sum
from lodflow_core.ops.shapes import reshaped, squeeze, sum_to, unsqueeze
from lodflow_core.registry import compound, primitive
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view


@primitive("matmul")
def _matmul(a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    """Both have one rank, 2 or more. Leading axes broadcast; the flags swap the last two."""

    def error() -> ShapeError:
        return ShapeError(
            f"matmul: the shapes {a.shape} and {b.shape} cannot be multiplied.",
            fix="the last size of the first must equal the last but one of the second.",
        )

    rows, inner = a.shape[:-3:-1] if transpose_a else a.shape[-2:]
    other, columns = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
    require(inner == other, error)
    return Tensor.spec(
        a.dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2], error), rows, columns)
    )


def multiply_matrices(a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False) -> Tensor:
    return _matmul(a, b, transpose_a=flip_a, transpose_b=flip_b)


@_matmul.gradient
def _matmul_gradient(
    g: Tensor, y: Tensor, a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool
) -> Any:
    def for_a() -> Tensor:
        flipped = (b, g, transpose_b, True) if transpose_a else (g, b, False, not transpose_b)
        return sum_to(multiply_matrices(*flipped), a.shape)

    def for_b() -> Tensor:
        flipped = (g, a, True, transpose_a) if transpose_b else (a, g, not transpose_a, False)
        return sum_to(multiply_matrices(*flipped), b.shape)

    return for_a, for_b


@api
def matmul(a: Any, b: Any) -> Tensor:
    """The matrix product of floats, as in NumPy: [..., n, k] by [..., k, m] gives [..., n, m].

    The result keeps the LoD of `a` if its rows stay axis 0.
    """
    for x in (a, b):
        if isinstance(x, Tensor):
            require_float("matmul", x)
    a, b = operands("matmul", a, b, floating=True)
    if a.ndim == 0 or b.ndim == 0:
        raise ShapeError("matmul: an input is a scalar.", fix="multiply by a scalar with *.")
    if a.lod is not None and a.ndim > 1 and b.ndim <= 2:  # each row would mix all rows of b
        require_within_sequences("matmul", b, 0, "ops.attention(query, key, x)")
    if b.ndim == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2)
    rank = max(a.ndim, b.ndim)
    left, right = (reshaped(x, (1,) * (rank - x.ndim) + x.shape) for x in (a, b))
    result = multiply_matrices(left, right)
    if a.lod is None or a.ndim < rank:
        return result
    require(
        result.shape[0] == a.shape[0],
        lambda: ShapeError(
            f"matmul: the rows of {a.shape} would have to stretch to those of {b.shape}.",
            fix="give one matrix for each row, or drop the LoD with .values.",
        ),
    )
    return view(result, result.shape, a.lod)


@compound("linear")
def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [rows, inputs] @ weight [inputs, outputs] + bias [outputs]."""
    return Tensor.spec(x.dtype, (x.shape[0], weight.shape[1]), x.lod)


@wide_decomposition(affine)
def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = multiply_matrices(x, weight)
    return result if bias is None else result + view(bias, result.shape[1:], None)


@affine.gradient
def _affine_gradient(g: Tensor, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return (
        lambda: multiply_matrices(g, weight, flip_b=True),
        lambda: multiply_matrices(x, g, flip_a=True),
        lambda: sum(g, 0),
    )


def checked_linear(what: str, x: Any, weight: Any, bias: Any) -> Tensor:
    """`linear`, with errors in the name of the layer that uses it."""
    x, weight = require_float(what, x), require_float(what, weight, "the weight")
    require_rank(what, "the weight", weight, "inputs", "outputs")
    if bias is not None:
        bias = require_float(what, bias, "the bias")
        require_shape(what, "the bias", bias, weight.shape[1:], "give one bias for each output.")
    require_same_dtype(what, x, weight, bias)
    require(
        x.ndim > (x.lod is not None) and x.shape[-1] == weight.shape[0],
        lambda: ShapeError(
            f"{what}: {subject(x)} has the shape {x.shape}, but the layer takes rows of "
            f"{weight.shape[0]} features.",
            fix="make the layer's input size equal to the last size of its input.",
        ),
    )
    if x.ndim == 2:
        return affine(x, weight, bias)
    rows = affine(reshaped(x, (product(x.shape[:-1]), x.shape[-1])), weight, bias)
    return reshaped(rows, (*x.shape[:-1], weight.shape[1]), x.lod)


@api
def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """`x` [..., inputs] @ `weight` [inputs, outputs] + `bias` [outputs], with the LoD of `x`."""
    return checked_linear("linear", x, weight, bias)
