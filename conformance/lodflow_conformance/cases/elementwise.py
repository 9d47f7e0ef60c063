"""Elementwise ops, operators, broadcasting and element types."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow import ops
from lodflow_conformance.batches import Draw
from lodflow_conformance.packed import Array, keeping_lod
from lodflow_conformance.records import Case

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


_ON_ANY_NUMBER: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("negative", "abs", "sign", "floor", "square")},
    **{name: getattr(np, name) for name in ("exp", "sin", "cos", "tanh", "isnan", "isfinite")},
    "erf": erf,
    "sigmoid": sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.where(x > 0, x, 0.01 * x),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * sigmoid(x),
    "softplus": lambda x: np.logaddexp(0, x),
}
_ON_POSITIVE_NUMBERS = {name: getattr(np, name) for name in ("log", "log1p", "sqrt")}
_UNARY = {**_ON_ANY_NUMBER, **_ON_POSITIVE_NUMBERS}
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_DIVISIONS = ("floor_divide", "remainder")
_ARITHMETIC = ("add", "subtract", "multiply", "maximum", "minimum")
_SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 80.0, -80.0, 1e4, -1e4])


def _named(name: str, inputs: Callable[[Draw], Any], **options: Any) -> Case:
    """The case of an op that NumPy, or the table above, has under the same name."""
    op = name.partition("/")[0]
    reference = _UNARY.get(op) or getattr(np, op)
    return Case(name, inputs, getattr(ops, op), keeping_lod(reference), **options)


def _together(name: str, inputs: Callable[[Draw], Any], names: Any, **options: Any) -> Case:
    """One case for several ops on the same inputs; an output's number is the op's place."""
    return Case(
        name,
        inputs,
        lambda *xs: [getattr(ops, op)(*xs) for op in names],
        keeping_lod(lambda *xs: [(_UNARY.get(op) or getattr(np, op))(*xs) for op in names]),
        **options,
    )


def _as_numpy(name: str, inputs: Callable[[Draw], Any], code: Any, **options: Any) -> Case:
    """The case of an expression that means the same for tensors and for arrays."""
    return Case(name, inputs, code, keeping_lod(code), **options)


def _integer_pair(dtype: str) -> Callable[[Draw], Any]:
    low = 0 if dtype[0] == "u" else -4
    return lambda d: (d.ids(5 * low, 100, 5, dtype=dtype), d.ids(low, 4, 5, dtype=dtype))


CASES = [
    *(_named(name, lambda d: d.sequences(5)) for name in _ON_ANY_NUMBER),
    *(_named(name, lambda d: d.sequences(5, positive=True)) for name in _ON_POSITIVE_NUMBERS),
    *(_named(name, lambda d: (d.sequences(5), d.sequences(5))) for name in _ARITHMETIC),
    *(_named(name, lambda d: (d.ids(0, 3, 5), d.ids(0, 3, 5))) for name in _COMPARISONS),
    *(
        _named(name, lambda d: (d.sequences(5), d.floats(5, positive=True) * [1, -1, 1, -1, 1]))
        for name in ("divide", *_DIVISIONS)
    ),
    _named("power", lambda d: (d.sequences(5, positive=True), d.sequences(5))),
    _named("logical_not", lambda d: d.truths(5)),
    _named("logical_and", lambda d: (d.truths(5), d.truths(5))),
    _named("logical_or", lambda d: (d.truths(5), d.truths(1))),
    _named("where", lambda d: (d.truths(5), d.sequences(5), d.sequences(5))),
    _named("where/broadcast", lambda d: (d.truths(1), d.floats(5), d.floats())),
    _named("clip", lambda d: (d.sequences(5), -d.floats(5, positive=True), np.array(0.5))),
    Case(
        "clip/one_bound",
        lambda d: d.sequences(5),
        lambda x: (ops.clip(x, low=-0.5), ops.clip(x, high=0.5), ops.clip(x)),
        keeping_lod(lambda x: (np.maximum(x, -0.5), np.minimum(x, 0.5), x)),
    ),
    Case(
        "leaky_relu/slope",
        lambda d: d.sequences(5),
        lambda x: ops.leaky_relu(x, 0.3),
        keeping_lod(lambda x: np.where(x > 0, x, 0.3 * x)),
    ),
    _together(
        "activations/wide",
        lambda d: d.sequences(67, scale=3),
        ("relu", "gelu", "tanh", "sigmoid", "erf", "exp"),
    ),
    _together("activations/scalar", lambda d: d.floats(), ("relu", "gelu", "tanh", "sigmoid")),
    _together("special_values/unary", lambda d: _SPECIAL, list(_UNARY), gradient=False),
    _together(
        "special_values/binary",
        lambda d: (_SPECIAL[:7, None], _SPECIAL[:7]),
        ("add", "subtract", "multiply", "divide", "maximum", "minimum", "power", *_COMPARISONS),
        gradient=False,
    ),
    Case(
        "special_values/where_hides_nan",
        lambda d: (np.array([True, False]), np.array([1, np.nan]), np.array([np.inf, 2])),
        ops.where,
        np.where,
    ),
    _named("log1p/near_zero", lambda d: d.floats(5, scale=1e-12), gradient=False),
    _named("tanh/near_zero", lambda d: d.floats(5, scale=1e-6)),
    _named("multiply/by_a_row", lambda d: (d.sequences(5, depth=2), d.floats(5))),
    _named("multiply/by_a_column", lambda d: (d.floats(d.rows, 1), d.sequences(5))),
    _named("multiply/by_a_scalar", lambda d: (d.floats(), d.sequences(5, depth=3))),
    _named("multiply/by_one_row_at_run_time", lambda d: (d.sequences(5), d.floats(1, 5))),
    _named("multiply/first_has_one_row", lambda d: (d.floats(1, 5), d.floats(d.rows, 5))),
    _named("multiply/outer", lambda d: (d.floats(d.rows, 1, 1), d.floats(d.count(), 5))),
    *(
        _together(f"integers/{dtype}", _integer_pair(dtype), (*_ARITHMETIC, *_DIVISIONS, "less"))
        for dtype in ("int64", "int32", "uint8")
    ),
    _together("integers/unary", lambda d: d.ids(-9, 9, 5), ("negative", "abs", "sign", "square")),
    _together(
        "integers/exact_int64",
        lambda d: (d.ids(2**61, 2**62, 5), d.ids(-(2**40), 2**40, 5)),
        (*_ARITHMETIC, *_DIVISIONS, "equal"),
    ),
    _as_numpy(
        "exact_float64",
        lambda d: np.array([1 + 2.0**-50, 1e300, 1e-300, -(2.0**53) + 1]),
        lambda x: (x - 1, x * 2, x + 0.1, x > 1),
        exact=True,
        gradient=False,
    ),
    Case(
        "integers/to_floats",
        lambda d: (d.ids(-9, 9, 5), d.ids(1, 4, 5)),
        lambda a, b: (a / b, a * 0.5, ops.sqrt(b), b**-1, ops.isfinite(a)),
        keeping_lod(
            lambda a, b: [*map(np.float32, (a / b, a * 0.5, np.sqrt(b), 1 / b)), np.isfinite(a)]
        ),
    ),
    _as_numpy(
        "promotion",
        lambda d: (d.sequences(5), d.ids(0, 9, 5, dtype="int32"), d.ids(0, 9, 5), d.truths(5)),
        lambda x, narrow, wide, mask: (x * narrow, narrow + wide, x * mask, mask + 1, narrow + 1),
    ),
    Case(
        "promotion/without_tensors",
        lambda d: (),
        lambda: (ops.add(1.0, np.array([2.0**-40])), ops.power([2, 3], 2)),
        lambda: (np.array([1 + 2.0**-40]), np.array([4, 9])),
        exact=True,
    ),
    _as_numpy(
        "operators/arithmetic",
        lambda d: (d.sequences(5), d.sequences(5, positive=True)),
        lambda a, b: (a + b, a - b, a * b, a / b, a // b, a % b, b**a, -a, abs(a)),
    ),
    _as_numpy(
        "operators/numbers",
        lambda d: d.sequences(5, positive=True),
        lambda x: (1 + x, 2 - x, 3 * x, 4 / x, 5 // x, 5 % x, 2**x, x**2, x**3, x**0.5, x**0),
    ),
    _as_numpy(
        "operators/integer_powers", lambda d: d.ids(-9, 9, 5), lambda x: (x**1, x**2, x**5, x**18)
    ),
    _as_numpy(
        "operators/comparisons",
        lambda d: (d.ids(0, 3, 5), d.ids(0, 3, 5)),
        lambda a, b: (a == b, a != b, a < b, a <= b, a > b, a >= 1, ~(a > 0) & (b > 0) | (a == 2)),
    ),
    _as_numpy(
        "operators/sizes",
        lambda d: d.sequences(5),
        lambda x: (x * x.shape[0], x / (x.shape[0] + 1), (x.shape[0] / 2) - x, x < x.shape[0] - 10),
    ),
    Case(
        "cast",
        lambda d: (d.sequences(5, scale=9), d.ids(-2, 3, 5)),
        lambda x, n: (x.astype("int32"), ops.cast(x, "float32"), n.astype(bool), n.astype(float)),
        keeping_lod(
            lambda x, n: (x.astype("int32"), x.astype("float32"), n != 0, n.astype("float32"))
        ),
        gradient=False,
    ),
    Case(
        "cast/gradient",
        lambda d: d.sequences(5),
        lambda x: ops.square(x.astype("float64")).astype(x.dtype),
        keeping_lod(np.square),
    ),
    _as_numpy(
        "cast/exact",
        lambda d: (np.array([2**53 - 1, -(2**53) + 1, 2**31]), np.array([2.0**62, -1.9, 2.5])),
        lambda n, x: (n.astype("float64"), x.astype("int64"), (n > 0).astype("uint8")),
        exact=True,
        gradient=False,
    ),
]
