"""Elementwise op types of two or more inputs: arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lodflow_core import dtypes
from lodflow_core.errors import ArgumentError, DTypeError, ShapeError
from lodflow_core.host import product, require
from lodflow_core.ir import identical, same_shape
from lodflow_core.primitives import broadcast_shapes, require_shape, reshaped, subject
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_fluid.host_tensors import as_host_tensor
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._dense import (
    BadValueReport,
    bare,
    lod_if_rows_stay,
    number_from,
    refusing,
    require_one_dtype,
)
from lodflow_fluid.var_types import numpy_dtype
from lodflow_ops import functional as ops

Binary = Callable[[Tensor, Tensor], Tensor]


def _lined_up(x: Tensor, rank: int, axis: int) -> Tensor | None:
    """`x` with its first axis at `axis` of a tensor of `rank`, or None if it sticks out."""
    shape = x.shape
    if axis == -1 or len(shape) == rank:
        return x
    while axis + len(shape) > rank and shape and identical(shape[-1], 1):
        shape = shape[:-1]
    spare = rank - axis - len(shape)
    return None if axis < 0 or spare < 0 else reshaped(x, (*shape, *(1,) * spare))


def _combine(op_name: str, function: Binary, x: Tensor, y: Tensor, axis: int) -> Tensor:
    """Broadcast as Fluid does: the input of lower rank starts at `axis`, and x gives the LoD."""
    require_one_dtype(op_name, x, y)
    if same_shape(x.shape, y.shape):
        return function(x, bare(y))

    def error() -> ShapeError:
        where = "their last axes" if axis == -1 else f"axis {axis} and the first of the smaller"
        return ShapeError(
            f"{op_name}: {subject(x, 'x')} has the shape {x.shape} and {subject(y, 'y')} has "
            f"{y.shape}, which do not fit when {where} are lined up.",
            fix="make the sizes equal or 1, or set axis to where the smaller input's axes start.",
        )

    rank = max(x.ndim, y.ndim)
    left, right = _lined_up(bare(x), rank, axis), _lined_up(bare(y), rank, axis)
    if left is None or right is None:
        raise error()
    keeps_rows = x.ndim == rank and x.lod is not None and x.lod.depth is not None
    broadcast_shapes(left.shape, right.shape, error, keeps_rows)
    if keeps_rows:
        return function(x, right)
    result = function(left, right)
    return lod_if_rows_stay(x, result) if x.ndim == rank else result


def _nonzero(op_name: str, divisor: Tensor) -> Tensor:
    fix = "guard the divisor with layers.elementwise_max, or divide floats."
    report = BadValueReport(op_name, "0", "by which integers cannot be divided", "y", fix)
    return refusing(divisor == 0, divisor, report)


def _truncated_quotient(op_name: str, x: Tensor, y: Tensor) -> Tensor:
    y = y if y.dtype.kind == "f" else _nonzero(op_name, y)
    return (abs(x) // abs(y)) * (ops.sign(x) * ops.sign(y))


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.dtype.kind == "f" else _truncated_quotient("elementwise_div", x, y)


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind == "f":
        return x % y
    return (abs(x) % abs(_nonzero("elementwise_mod", y))) * ops.sign(x)


def _power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind == "f":
        return x**y
    exact = ops.cast(x, dtypes.FLOAT64) ** ops.cast(y, dtypes.FLOAT64)
    return ops.cast(ops.where(y < 0, exact, ops.floor(exact + 0.5)), x.dtype)


def _equal(x: Tensor, y: Tensor) -> Tensor:
    return (x == y) | (abs(x - y) < 1e-8) if x.dtype.kind == "f" else x == y


def _register_broadcasting(name: str, function: Binary) -> None:
    @operator(name)
    def translate(X: Tensor, Y: Tensor, *, axis: int = -1) -> Tensor:
        return _combine(name, function, X, Y, axis)


_BROADCASTING: dict[str, Binary] = {
    "elementwise_add": ops.add,
    "elementwise_sub": ops.subtract,
    "elementwise_mul": ops.multiply,
    "elementwise_div": _divide,
    "elementwise_floordiv": functools.partial(_truncated_quotient, "elementwise_floordiv"),
    "elementwise_mod": _remainder,
    "elementwise_pow": _power,
    # On a tie, Fluid's gradient goes to y.
    "elementwise_max": lambda x, y: ops.maximum(y, x),
    "elementwise_min": lambda x, y: ops.minimum(y, x),
    "less_than": ops.less,
    "less_equal": ops.less_equal,
    "greater_than": ops.greater,
    "greater_equal": ops.greater_equal,
    "equal": _equal,
    "not_equal": lambda x, y: ~_equal(x, y),
}
for _name, _function in _BROADCASTING.items():
    _register_broadcasting(_name, _function)


def require_truth(op_name: str, x: Tensor) -> Tensor:
    if x.dtype.kind != "b":
        raise DTypeError(
            f"{op_name}: {subject(x)} is {x.dtype}, but bool is needed.",
            fix="compare first, or convert with layers.cast(x, 'bool').",
        )
    return x


def _register_logic(name: str, function: Binary) -> None:
    @operator(name)
    def translate(X: Tensor, Y: Tensor) -> Tensor:
        return _combine(name, function, require_truth(name, X), require_truth(name, Y), -1)


_register_logic("logical_and", ops.logical_and)
_register_logic("logical_or", ops.logical_or)
_register_logic("logical_xor", ops.not_equal)


@operator("logical_not")
def _logical_not(X: Tensor) -> Tensor:
    return ~require_truth("logical_not", X)


@operator("where")
def _where(Condition: Tensor, X: Tensor, Y: Tensor) -> Tensor:
    require_one_dtype("where", X, Y)
    return ops.where(bare(Condition), X, bare(Y))


def _in_type_of(x: Tensor, number: float) -> float:
    """Fluid converts an op's numbers to the type of its input, so integers stay exact."""
    return number if x.dtype.kind == "f" else int(number)


@operator("scale")
def _scale(
    X: Tensor,
    ScaleTensor: Tensor | None = None,
    *,
    scale: float = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
) -> Tensor:
    factor = number_from("scale", "the scale", ScaleTensor, _in_type_of(X, scale), X)
    bias = _in_type_of(X, bias)
    result = X + bias if bias and not bias_after_scale else X
    if ScaleTensor is not None or factor != 1:
        result = result * factor
    return result + bias if bias and bias_after_scale else result


@operator("increment")
def _increment(X: Tensor, *, step: float = 1.0) -> Tensor:
    require(
        product(X.shape) == 1,
        lambda: ShapeError(
            f"increment: {subject(X)} has the shape {X.shape}, but one number is needed.",
            fix="add to a larger tensor with x + value.",
        ),
    )
    return X + _in_type_of(X, step)


@operator("sum")
def _sum(X: Sequence[Tensor]) -> Tensor:
    total, *others = X
    require_one_dtype("sum", total, *others)
    for x in others:
        fix = "give inputs of one shape, or broadcast with layers.elementwise_add."
        require_shape("sum", "an input", x, total.shape, fix)
        total = total + view(x, total.shape, None)
    return total


@operator("clip")
def _clip(
    X: Tensor,
    Min: Tensor | None = None,
    Max: Tensor | None = None,
    *,
    min: float = float("-inf"),
    max: float = float("inf"),
) -> Tensor:
    if Min is None and Max is None and not min <= max:
        raise ArgumentError(f"clip: min is {min:g}, above max, {max:g}.", fix="swap them.")
    low = number_from("clip", "min", Min, min, X)
    high = number_from("clip", "max", Max, max, X)
    # With the bounds first, an element that equals one gets no gradient.
    return ops.cast(ops.minimum(high, ops.maximum(low, X)), X.dtype)


@operator("cast")
def _cast(X: Tensor, *, out_dtype: int = 5, in_dtype: int = 5) -> Tensor:
    dtype = numpy_dtype(out_dtype)
    if X.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
        X = ops.cast(X, "int32")  # Fluid's narrow integers wrap around
    return ops.cast(X, dtype)


@operator("is_empty")
def _is_empty(X: Tensor) -> Tensor:
    return as_host_tensor([product(X.shape) == 0], dtypes.BOOL)


@operator("isfinite")
def _isfinite(X: Tensor) -> Tensor:
    return reshaped(ops.all(ops.isfinite(X)), (1,))


@operator("isnan")
def _isnan(X: Tensor) -> Tensor:
    return reshaped(ops.any(ops.isnan(X)), (1,))


@operator("isinf")
def _isinf(X: Tensor) -> Tensor:
    return reshaped(ops.any(abs(X) == float("inf")), (1,))


@operator("allclose")
def _allclose(
    Input: Tensor, Other: Tensor, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    require_one_dtype("allclose", Input, Other)
    require_shape("allclose", "other", Other, Input.shape, "give inputs of one shape.")
    x, y = bare(Input), bare(Other)
    close = (x == y) | (ops.isfinite(y) & (abs(x - y) <= atol + rtol * abs(y)))
    return reshaped(ops.all(close | (ops.isnan(x) & ops.isnan(y)) if equal_nan else close), (1,))
