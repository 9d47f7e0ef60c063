"""Moving values between references and lodflow, and comparing the results."""

from __future__ import annotations

from typing import Any

import numpy as np

import lodflow as lf
from lodflow_conformance.expectations import Mismatch, expect
from lodflow_conformance.packed import Array, Packed, rows_of, with_values
from lodflow_core import dtypes

# Each is a relative tolerance. It is also an absolute one, scaled by the tensor's largest finite
# magnitude if that is below 1.
_TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def flattened(nest: Any) -> list[Any]:
    """The leaves of nested tuples, lists and dicts."""
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, tuple | list):
        return [leaf for part in nest for leaf in flattened(part)]
    return [] if nest is None else [nest]


def is_float(value: Any) -> bool:
    return dtypes.is_float(rows_of(value).dtype)


def in_precision(value: Any, dtype: str) -> Any:
    """`value` as `dtype` if it is float64, and otherwise as it is."""
    if type(value) in (bool, int, float) or rows_of(value).dtype != np.float64:
        return value
    with np.errstate(over="ignore"):
        return with_values(value, rows_of(value).astype(dtypes.as_dtype(dtype)))


def as_tensor(value: Any, requires_grad: bool = False) -> lf.Tensor:
    lengths = value.lengths if isinstance(value, Packed) else None
    return lf.tensor(rows_of(value), lengths=lengths, requires_grad=requires_grad)


def expect_type(label: str, actual: Any, expected: Any) -> Array:
    """Compare shape, element type and LoD, and return the tensor's values."""
    expect(isinstance(actual, lf.Tensor), f"{label} is a {type(actual).__name__}, not a tensor")
    values, wanted = actual.numpy(), rows_of(expected)
    # What the tensor declares and what the kernel gave must both be right.
    for found in (actual, values):
        for name in ("shape", "dtype"):
            ours, theirs = getattr(found, name), getattr(wanted, name)
            expect(ours == theirs, f"{label} has the {name} {ours}, expected {theirs}")
    levels = () if actual.lod is None else actual.lod.offsets
    lengths = [np.diff(offsets).tolist() for offsets in levels]
    wanted_lengths = expected.lengths if isinstance(expected, Packed) else []
    expect(lengths == wanted_lengths, f"{label} has the LoD {lengths}, expected {wanted_lengths}")
    return values


def expect_close(label: str, actual: Any, expected: Any, slack: float = 1.0) -> None:
    """Compare type and values. NaN and infinities must match. A `slack` of 0 demands equality."""
    if type(expected) in (bool, int, float):
        found = actual.item() if isinstance(actual, lf.Tensor) else actual
        expect(found == expected, f"{label} is {found!r}, expected {expected!r}")
        return
    values, wanted = expect_type(label, actual, expected), rows_of(expected)
    close = np.asarray(values == wanted)
    if is_float(wanted):
        tolerance = slack * _TOLERANCES[wanted.dtype.name]
        finite = np.abs(wanted[np.isfinite(wanted)].astype(float))
        typical = min(finite.max(initial=0), 1.0)
        close = np.isclose(
            values.astype(float),
            wanted.astype(float),
            tolerance,
            tolerance * typical,
            equal_nan=True,
        )
    if not close.all():
        at = tuple(int(index) for index in np.argwhere(~close)[0])
        raise Mismatch(
            f"{label} differs in {np.sum(~close)} of {close.size} values; the first is at "
            f"{list(at)}: got {values[at]}, expected {wanted[at]}"
        )
