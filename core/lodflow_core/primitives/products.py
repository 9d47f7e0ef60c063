"""Matrix products."""

from __future__ import annotations

from typing import Any

from lodflow_core.dispatch.replay import replayed
from lodflow_core.errors import ShapeError
from lodflow_core.host.sizes import require
from lodflow_core.ir.registry import primitive
from lodflow_core.ir.values import same_shape
from lodflow_core.primitives.axis_checks import require_within_sequences
from lodflow_core.primitives.elementwise import broadcast_shapes
from lodflow_core.primitives.inputs import require_float
from lodflow_core.primitives.promotion import operands
from lodflow_core.primitives.shapes import reshaped, squeeze, sum_to, unsqueeze
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_core.tracing.builder import view


@primitive("matmul")
def _matmul(a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    """Both have one rank, 2 or more. Leading axes broadcast; the flags swap the last two."""

    def error() -> ShapeError:
        return ShapeError(
            f"matmul: the shapes {a.shape} and {b.shape} cannot be multiplied.",
            fix="the last size of the first must equal the last but one of the second.",
        )

    left, right = a._shape, b._shape
    rows, inner = left[:-3:-1] if transpose_a else left[-2:]
    other, columns = right[:-3:-1] if transpose_b else right[-2:]
    require(inner == other, error)
    lead = left[:-2]
    if (lead or right[:-2]) and not same_shape(lead, right[:-2]):
        lead = broadcast_shapes(lead, right[:-2], error)
    return Tensor.spec(a._dtype, (*lead, rows, columns))


def multiply_matrices(a: Tensor, b: Tensor, flip_a: bool = False, flip_b: bool = False) -> Tensor:
    """The matmul primitive: [..., n, k] by [..., k, m], of one rank. The flags transpose."""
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


@replayed
def matmul(a: TensorLike, b: TensorLike) -> Tensor:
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
    left, right = [reshaped(x, (1,) * (rank - x.ndim) + x.shape) for x in (a, b)]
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
