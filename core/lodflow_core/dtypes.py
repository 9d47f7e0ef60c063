"""Element types, and how they combine."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from lodflow_core.errors import DTypeError

# What a `dtype` argument may be: `np.dtype("int64")`, `np.int64`, `int` or "int64".
DTypeLike: TypeAlias = np.dtype | type | str

BOOL = np.dtype("bool")
INT64 = np.dtype("int64")
FLOAT32 = np.dtype("float32")
FLOAT64 = np.dtype("float64")

_PYTHON_TYPES = {bool: BOOL, int: INT64, float: FLOAT32}


def is_supported(dtype: np.dtype) -> bool:
    """Whether tensors can have this type: bool, or an integer or float of up to 64 bits."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def is_float(dtype: np.dtype) -> bool:
    """Whether this is a floating-point type."""
    return dtype.kind == "f"


def is_narrow(dtype: np.dtype) -> bool:
    """Whether this is a float narrower than float32, and so too imprecise to accumulate in."""
    return dtype.itemsize < 4 and dtype.kind not in "biu"


def accumulator(dtype: np.dtype) -> np.dtype:
    """The type in which values of `dtype` are accumulated: float32 for narrow floats."""
    return FLOAT32 if is_narrow(dtype) else dtype


def as_dtype(given: Any) -> np.dtype:
    """Read a dtype argument. Python's `float` means float32, as it does in data."""
    if isinstance(given, type) and given in _PYTHON_TYPES:
        return _PYTHON_TYPES[given]
    try:
        dtype = None if given is None else np.dtype(given)
    except TypeError:
        dtype = None
    if dtype is None or not is_supported(dtype):
        raise DTypeError(
            f"{given!r} is not an element type that tensors can have.",
            fix="use bool, an integer type such as 'int64', 'float32' or 'float64'.",
        )
    return dtype.newbyteorder("=")


def promote(op_name: str, first: np.dtype, second: np.dtype) -> np.dtype:
    """The type in which two tensors are combined. Floats of two widths are never mixed."""
    if first == second:
        return first
    if (first.kind == "f") != (second.kind == "f"):
        return first if first.kind == "f" else second
    common = np.promote_types(first, second)
    if common.kind == "f":
        raise mismatch(op_name, first, second)
    return common


def mismatch(op_name: str, first: np.dtype, second: np.dtype) -> DTypeError:
    """The error for two inputs whose types cannot be combined."""
    wanted = FLOAT32 if FLOAT32 in (first, second) else second
    return DTypeError(
        f"{op_name}: one input is {first} and another is {second}.",
        "NumPy makes float64 by default; layers are float32." if FLOAT64 in (first, second) else "",
        fix=f"give them one type, for instance with .astype('{wanted}').",
    )
