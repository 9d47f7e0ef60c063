"""Elementwise ops. They broadcast as in NumPy, and the result keeps its inputs' LoD."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.dispatch.ops import apply
from lodflow_core.dispatch.replay import replayed
from lodflow_core.errors import DTypeError, LodflowError, ShapeError
from lodflow_core.host.sizes import broadcast_size, merge_lods, require, stretches_to
from lodflow_core.ir.registry import Kind, OpDef, define, primitive
from lodflow_core.ir.values import Dim, Scalar, Shape, identical, same_shape, unknown_yet
from lodflow_core.primitives.creation import zeros_like
from lodflow_core.primitives.inputs import as_tensor, fits_as_is, is_number
from lodflow_core.primitives.promotion import cast, in_float32, is_narrow, operands
from lodflow_core.primitives.shapes import sum_to
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_core.tracing.builder import snapshot

_ARITHMETIC = {"add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power"}
_FLOATS = {dtypes.FLOAT32, dtypes.FLOAT64}
_EXACT_IN_ANY_FLOAT = (0, 0.5, 1, -1, 2)


def _broadcast_dim(first: Dim, second: Dim, pinned: bool, error: Callable[[], LodflowError]) -> Dim:
    if identical(first, second) or identical(second, 1):
        return first
    if pinned or not (isinstance(first, Scalar) or first == 1):
        require(stretches_to(second, first), error)
        return first
    if identical(first, 1):
        return second
    size = broadcast_size(first, second) if isinstance(second, Scalar) else second
    require(stretches_to(second if size is not second else first, size), error)
    return size


def broadcast_shapes(
    first: Shape, second: Shape, error: Callable[[], LodflowError], pin: bool = False
) -> Shape:
    """The shape that both broadcast to. With `pin`, axis 0 of `first` must keep its size."""
    rank = max(len(first), len(second))
    first, second = ((1,) * (rank - len(shape)) + shape for shape in (first, second))
    return tuple(
        _broadcast_dim(ours, theirs, pin and axis == 0, error)
        for axis, (ours, theirs) in enumerate(zip(first, second, strict=True))
    )


def broadcast_type(op_name: str, *inputs: Tensor) -> tuple[Shape, Any]:
    """The shape and LoD of an elementwise result."""
    ordered = sorted(inputs, key=lambda x: x.lod is None)
    shape, lod = ordered[0].shape, ordered[0].lod

    def error() -> ShapeError:
        shapes = " and ".join(str(x.shape) for x in inputs)
        fix = "make the sizes equal, or 1, counting from the last axis."
        if lod is not None:
            fix = (
                "rows pair with rows: add an axis with x[..., None], or spread one row a sequence "
                "over its rows with ops.sequence_expand."
            )
        return ShapeError(f"{op_name}: the shapes {shapes} do not fit together.", fix=fix)

    for x in ordered[1:]:
        if x.lod is not None:
            lod = merge_lods(op_name, lod, x.lod)
            if x.lod.depth is not None and len(shape) == x.ndim:
                shape = broadcast_shapes(shape, (shape[0], *x.shape[1:]), error, True)
                continue
        if not same_shape(shape, x.shape):
            shape = broadcast_shapes(
                shape, x.shape, error, lod is not None and len(shape) >= x.ndim
            )
    if any(x.lod is not None and x.ndim < len(shape) for x in inputs):
        raise error()
    return shape, lod


def _covers(a: Tensor, b: Tensor) -> bool:
    """Whether it is plain, with nothing to check, that `b` broadcasts to the type of `a`."""
    shape, other = a._shape, b._shape
    if b._lod is not None:
        return b._lod is a._lod and same_shape(shape, other)
    return same_shape(shape[len(shape) - len(other) :], other) if other else True


def _unary(name: str, gradient: Callable[..., Any] | None = None) -> OpDef:
    definition = define(name, Kind.PRIMITIVE, lambda x: Tensor.spec(x._dtype, x._shape, x._lod))
    if gradient is not None:
        definition.gradient(lambda g, y, x: lambda: gradient(g, y, x))
    return definition


def _binary(name: str, *gradients: Callable[..., Any], dtype: np.dtype | None = None) -> OpDef:
    def rule(a: Tensor, b: Tensor) -> Tensor:
        if _covers(a, b):
            shape, lod = a._shape, a._lod
        else:
            shape, lod = (b._shape, b._lod) if _covers(b, a) else broadcast_type(name, a, b)
        return Tensor.spec(a._dtype if dtype is None else dtype, shape, lod)

    definition = define(name, Kind.PRIMITIVE, rule)
    if gradients:
        for_a, for_b = gradients
        definition.gradient(
            lambda g, y, a, b: (
                lambda: sum_to(for_a(g, y, a, b), a.shape),
                lambda: sum_to(for_b(g, y, a, b), b.shape),
            )
        )
    return definition


def _would_round(value: object, other: object) -> bool:
    """Whether a number or a count could change in the type of `other`, as 70000 does in float16."""
    if not is_narrow(other):
        return False
    if isinstance(value, Tensor):
        return value.dtype.kind in "iu"
    return isinstance(value, Scalar) or (is_number(value) and value not in _EXACT_IN_ANY_FLOAT)


def _public(definition: OpDef, summary: str, takes: str = "numbers") -> Callable[..., Tensor]:
    """The user's function for an op, which converts its inputs to what the op `takes`."""
    name = definition.name

    def run(*values: TensorLike) -> Tensor:
        inputs = operands(name, *values, floating=takes == "floats")
        if takes == "truth" and inputs[0].dtype.kind != "b":
            raise DTypeError(
                f"{name}: truth values are needed, not {inputs[0].dtype}.",
                fix="compare first, as in (x > 0) & (y != 0).",
            )
        if takes == "numbers" and inputs[0].dtype.kind == "b":
            inputs = [cast(x, dtypes.INT64) for x in inputs]
        return definition(*inputs)

    # The usual types that need no conversion.
    ready = {"truth": (), "floats": _FLOATS}.get(takes, {*_FLOATS, dtypes.INT64})

    def unary(x: TensorLike) -> Tensor:
        if isinstance(x, Tensor) and x._dtype in ready:
            return apply(definition, x)
        return run(as_tensor(name, x))

    def binary(a: TensorLike, b: TensorLike) -> Tensor:
        if isinstance(a, Tensor):
            if (dtype := a._dtype) in ready:
                if isinstance(b, Tensor) and b._dtype is dtype:
                    return apply(definition, a, b)
                if fits_as_is(b, dtype):
                    return apply(definition, a, Tensor.wrap(np.array(b, dtype)))
        elif isinstance(b, Tensor) and b._dtype in ready and fits_as_is(a, b._dtype):
            return apply(definition, Tensor.wrap(np.array(a, b._dtype)), b)
        if name in _ARITHMETIC and (_would_round(a, b) or _would_round(b, a)):
            return in_float32(run)(a, b)
        return run(a, b)

    function = unary if definition.rule.__code__.co_argcount == 1 else binary
    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"{summary} Elementwise; the result has its inputs' (broadcast) shape and LoD."
    )
    return replayed(function)


def _zero(g: Tensor, *rest: Any) -> Tensor:
    return zeros_like(g)


@in_float32
def _divisor_slope(g: Tensor, y: Tensor, b: Tensor) -> Tensor:
    return -(g * y) / b


negative = _public(_unary("negative", lambda g, y, x: -g), "-x.")
sign = _public(_unary("sign", _zero), "-1, 0 or 1.")
abs = _public(_unary("abs", lambda g, y, x: g * sign(x)), "|x|.")
floor = _public(_unary("floor", _zero), "The greatest whole number not above x.", "floats")
exp = _public(_unary("exp", lambda g, y, x: g * y), "e to the power x.", "floats")
log = _public(_unary("log", lambda g, y, x: g / x), "The natural logarithm.", "floats")
log1p = _public(_unary("log1p", lambda g, y, x: g / (x + 1)), "log(1 + x), exact near 0.", "floats")
sqrt = _public(_unary("sqrt", lambda g, y, x: g * 0.5 / y), "The square root.", "floats")
sin: Callable[..., Tensor] = _public(
    _unary("sin", lambda g, y, x: g * cos(x)), "The sine.", "floats"
)
cos: Callable[..., Tensor] = _public(
    _unary("cos", lambda g, y, x: -g * sin(x)), "The cosine.", "floats"
)
tanh = _public(_unary("tanh", lambda g, y, x: g * (1 - y * y)), "The hyperbolic tangent.", "floats")
sigmoid = _public(
    _unary("sigmoid", lambda g, y, x: g * y * (1 - y)), "1 / (1 + exp(-x)).", "floats"
)
erf = _public(
    _unary("erf", lambda g, y, x: g * (2 / math.sqrt(math.pi)) * exp(-(x * x))),
    "The Gauss error function.",
    "floats",
)
logical_not = _public(_unary("logical_not"), "not x.", "truth")

add = _public(_binary("add", lambda g, y, a, b: g, lambda g, y, a, b: g), "a + b.")
subtract = _public(_binary("subtract", lambda g, y, a, b: g, lambda g, y, a, b: -g), "a - b.")
multiply = _public(
    _binary("multiply", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a), "a * b."
)
divide = _public(
    _binary("divide", lambda g, y, a, b: g / b, lambda g, y, a, b: _divisor_slope(g, y, b)),
    "a / b; integers give float32.",
    "floats",
)
floor_divide = _public(
    _binary("floor_divide", _zero, _zero), "a // b; an integer divided by 0 gives 0."
)
remainder = _public(
    _binary("remainder", lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)),
    "a % b, with the sign of b; an integer divided by 0 gives 0.",
)
_float_power = _public(
    _binary(
        "power",
        lambda g, y, a, b: where(b == 0, 0, g * b * power(a, b - 1)),
        lambda g, y, a, b: where(a == 0, 0, g * y * log(a)),
    ),
    "",
    "floats",
)
maximum = _public(
    _binary(
        "maximum", lambda g, y, a, b: where(a < b, 0, g), lambda g, y, a, b: where(a < b, g, 0)
    ),
    "The greater value, or NaN if either is. On a tie the gradient goes to a.",
)
minimum = _public(
    _binary(
        "minimum", lambda g, y, a, b: where(b < a, 0, g), lambda g, y, a, b: where(b < a, g, 0)
    ),
    "The lesser value, or NaN if either is. On a tie the gradient goes to a.",
)
equal = _public(_binary("equal", dtype=dtypes.BOOL), "a == b.", "anything")
not_equal = _public(_binary("not_equal", dtype=dtypes.BOOL), "a != b.", "anything")
less = _public(_binary("less", dtype=dtypes.BOOL), "a < b.")
less_equal = _public(_binary("less_equal", dtype=dtypes.BOOL), "a <= b.")
logical_and = _public(_binary("logical_and"), "a and b.", "truth")
logical_or = _public(_binary("logical_or"), "a or b.", "truth")


def _checked(op_name: str, *values: TensorLike) -> list[Tensor]:
    """Promote and check the inputs here, so that errors name this op and not the one it calls."""
    inputs = operands(op_name, *values)
    broadcast_type(op_name, *inputs)
    return inputs


@replayed
def greater(a: TensorLike, b: TensorLike) -> Tensor:
    """a > b, elementwise."""
    return less(*_checked("greater", a, b)[::-1])


@replayed
def greater_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """a >= b, elementwise."""
    return less_equal(*_checked("greater_equal", a, b)[::-1])


@replayed
def power(a: Any, b: Any) -> Tensor:
    """a ** b, elementwise. Integers stay integers only under a Python int exponent of 1 or more."""
    if type(b) is int or (isinstance(b, Scalar) and b.kind is int):
        a = as_tensor("power", a, dense=True)
        if isinstance(b, Scalar) and not dtypes.is_float(a.dtype):
            raise unknown_yet("This exponent of integers", "convert the base with .astype() first.")
    if type(b) is int and b >= 1 and (b <= 2 or not dtypes.is_float(a.dtype)):
        root = power(a * a, b // 2) if b > 3 else a * a if b > 1 else None
        return a * 1 if root is None else root * a if b % 2 else root
    return _float_power(a, b)


@replayed
def square(x: TensorLike) -> Tensor:
    """x * x, elementwise."""
    return power(as_tensor("square", x), 2)


@replayed
def clip(x: TensorLike, low: TensorLike | None = None, high: TensorLike | None = None) -> Tensor:
    """`x` kept within `low` and `high`, elementwise. Either may be None."""
    x = as_tensor("clip", x)
    x = x if low is None else maximum(*_checked("clip", x, low))
    return snapshot(x if high is None else minimum(*_checked("clip", x, high)))


@replayed
def isnan(x: TensorLike) -> Tensor:
    """Whether each element is NaN."""
    x = as_tensor("isnan", x)
    return not_equal(x, x)


@replayed
def isfinite(x: TensorLike) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    return abs(as_tensor("isfinite", x)) < math.inf


@primitive("where")
def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return Tensor.spec(a.dtype, *broadcast_type("where", condition, a, b))


@_where.gradient
def _where_gradient(g: Tensor, y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> Any:
    return (
        None,
        lambda: sum_to(where(condition, g, 0), a.shape),
        lambda: sum_to(where(condition, 0, g), b.shape),
    )


@replayed
def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where `condition` is true and `b` elsewhere. All three broadcast."""
    condition = as_tensor("where", condition, dense=True)
    if condition.dtype.kind != "b":
        raise DTypeError(
            f"where: the condition is {condition.dtype}, not bool.", fix="compare first: x != 0."
        )
    return _where(condition, *operands("where", a, b))
