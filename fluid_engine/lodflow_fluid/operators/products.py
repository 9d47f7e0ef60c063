"""Op types that multiply matrices and vectors."""

from __future__ import annotations

from lodflow_core.errors import ArgumentError, ShapeError
from lodflow_core.host import product, require, stretches_to
from lodflow_core.primitives import (
    as_axis,
    move_axis,
    multiply_matrices,
    require_float,
    require_shape,
    reshaped,
    subject,
)
from lodflow_core.tensor import Tensor
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._dense import (
    as_matrix,
    bare,
    flat,
    lod_if_rows_stay,
    require_axes,
    require_one_dtype,
    rows_of,
)
from lodflow_ops import functional as ops
from lodflow_ops.linear import linear_op


def _require_floats(op_name: str, first: Tensor, *others: Tensor | None) -> None:
    require_one_dtype(op_name, require_float(op_name, first), *others)


@operator("mul")
def _mul(X: Tensor, Y: Tensor, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Tensor:
    op_name = "mul (fc)"
    _require_floats(op_name, X, Y)
    for x, role, count in ((X, "x", x_num_col_dims), (Y, "y", y_num_col_dims)):
        if not 0 < count < x.ndim:
            raise ShapeError(
                f"{op_name}: {subject(x, role)} has the shape {x.shape}, which cannot be cut into "
                f"rows and columns before axis {count}.",
                fix=f"give it at least {max(count, 1) + 1} axes, or change num_flatten_dims.",
            )
    rows, weight = as_matrix(X, x_num_col_dims), as_matrix(Y, y_num_col_dims)
    require(
        rows.shape[1] == weight.shape[0],
        lambda: ShapeError(
            f"{op_name}: {subject(X)} has the shape {X.shape}, so rows of {rows.shape[1]} "
            f"features, but the weight of shape {Y.shape} takes {weight.shape[0]}.",
            fix="feed the width that the layer was built for, or check num_flatten_dims.",
        ),
    )
    shape = (*X.shape[:x_num_col_dims], *Y.shape[y_num_col_dims:])
    return reshaped(linear_op(rows, weight, None), shape, X.lod)


def _matrix_product(
    op_name: str, X: Tensor, Y: Tensor, flip_x: bool = False, flip_y: bool = False
) -> Tensor:
    """A vector is a row on the left and a column on the right, before any transposing."""
    _require_floats(op_name, X, Y)
    x = bare(X) if X.ndim > 1 else reshaped(X, (1, *X.shape))
    y = bare(Y) if Y.ndim > 1 else reshaped(Y, (*Y.shape, 1))
    require(
        x.shape[-2 if flip_x else -1] == y.shape[-1 if flip_y else -2],
        lambda: ShapeError(
            f"{op_name}: {subject(X, 'x')}, of shape {X.shape}{' transposed' * flip_x}, cannot be "
            f"multiplied by {subject(Y, 'y')}, of shape {Y.shape}{' transposed' * flip_y}.",
            fix="give x as many columns as y has rows, or set transpose_x or transpose_y.",
        ),
    )
    if y.ndim == 2 and not flip_x:  # one large product is faster than many small ones
        result = multiply_matrices(as_matrix(x, -1), y, False, flip_y)
        return reshaped(result, (*x.shape[:-1], result.shape[1]))
    rank = max(x.ndim, y.ndim)
    x, y = (reshaped(each, (1,) * (rank - each.ndim) + each.shape) for each in (x, y))
    return multiply_matrices(x, y, flip_x, flip_y)


@operator("matmul")
def _matmul(
    X: Tensor,
    Y: Tensor,
    *,
    transpose_X: bool = False,
    transpose_Y: bool = False,
    alpha: float = 1.0,
) -> Tensor:
    result = _matrix_product("matmul", X, Y, transpose_X, transpose_Y)
    *batch, rows, columns = result.shape
    shape = [*batch, rows] if X.ndim > 1 or transpose_X else batch
    shape = [*shape, columns] if Y.ndim > 1 or transpose_Y else shape
    result = reshaped(result, tuple(shape) or (1,))
    return lod_if_rows_stay(X, result if alpha == 1 else result * alpha)


@operator("bmm")
def _bmm(X: Tensor, Y: Tensor) -> Tensor:
    require_axes("bmm", X, "batch", "rows", "columns", role="x")
    require_axes("bmm", Y, "batch", "rows", "columns", role="y")
    return _matrix_product("bmm", X, Y)


@operator("addmm")
def _addmm(Input: Tensor, X: Tensor, Y: Tensor, *, Alpha: float = 1.0, Beta: float = 1.0) -> Tensor:
    require_one_dtype("addmm", Input, X)
    return lod_if_rows_stay(Input, Beta * bare(Input) + Alpha * _matrix_product("addmm", X, Y))


@operator("dot")
def _dot(X: Tensor, Y: Tensor) -> Tensor:
    require_one_dtype("dot", X, Y)
    require_shape("dot", "y", Y, X.shape, "give vectors of one shape.")
    return ops.cast(ops.sum(bare(X) * bare(Y), -1, keepdims=True), X.dtype)


@operator("bilinear_tensor_product")
def _bilinear(X: Tensor, Y: Tensor, Weight: Tensor, Bias: Tensor | None = None) -> Tensor:
    op_name = "bilinear_tensor_product"
    _require_floats(op_name, X, Y, Weight, Bias)
    require_axes(op_name, Weight, "size", "x width", "y width", role="the weight")
    size, left, right = Weight.shape
    fix = "give x and y one row a sample, of the widths that the layer was built for."
    require_shape(op_name, "x", X, (X.shape[0], left), fix)
    require_shape(op_name, "y", Y, (X.shape[0], right), fix)
    halves = multiply_matrices(bare(Y), as_matrix(Weight, 2), flip_b=True)
    terms = reshaped(halves, (X.shape[0], size, left)) * reshaped(X, (X.shape[0], 1, left))
    result = ops.sum(terms, 2)
    return rows_of(X, result if Bias is None else result + flat(Bias))


def _length(x: Tensor, axis: int, epsilon: float = 0.0) -> Tensor:
    squares = ops.sum(x * x, axis, keepdims=True)
    return ops.sqrt(squares + epsilon if epsilon else squares)


@operator("cos_sim", outputs="Out XNorm YNorm")
def _cos_sim(X: Tensor, Y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    _require_floats("cos_sim", X, Y)
    require(
        stretches_to(Y.shape[0], X.shape[0]) & (product(X.shape[1:]) == product(Y.shape[1:])),
        lambda: ShapeError(
            f"cos_sim: X has the shape {X.shape} and Y has {Y.shape}.",
            fix="give Y the shape of X, or one row of that width.",
        ),
    )
    x, y = as_matrix(X, 1), as_matrix(Y, 1)
    x_length, y_length = _length(x, 1), _length(y, 1)
    return rows_of(X, ops.sum(x * y, 1, keepdims=True) / (x_length * y_length)), x_length, y_length


@operator("norm", outputs="Norm Out")
def _norm(X: Tensor, *, axis: int = -1, epsilon: float = 1e-10) -> tuple[Tensor, Tensor]:
    x = bare(require_float("l2_normalize", X))
    length = _length(x, as_axis("l2_normalize", axis, x.ndim), epsilon)
    return length, x / length


@operator("spectral_norm")
def _spectral_norm(
    Weight: Tensor, U: Tensor, V: Tensor, *, dim: int = 0, power_iters: int = 1, eps: float = 1e-12
) -> Tensor:
    _require_floats("spectral_norm", Weight, U, V)
    if power_iters < 0:
        raise ArgumentError(f"spectral_norm: power_iters is {power_iters}.", fix="give 0 or more.")
    axis = as_axis("spectral_norm", dim, Weight.ndim)
    matrix = as_matrix(move_axis(bare(Weight), axis, 0), 1)
    fixed, u, v = (ops.stop_gradient(each) for each in (matrix, flat(U), flat(V)))
    for _ in range(power_iters):
        v = u @ fixed
        v = v / (_length(v, 0) + eps)
        u = fixed @ v
        u = u / (_length(u, 0) + eps)
    return Weight / ops.sum(u * (matrix @ v))
