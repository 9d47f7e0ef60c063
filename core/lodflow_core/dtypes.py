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
    return (dtype.kind in "biu" or is_float(dtype)) and dtype.itemsize <= 8


def is_bfloat16(dtype: np.dtype) -> bool:
    """Whether this is the bfloat16 of ml_dtypes, which need not be imported to tell."""
    return dtype.type.__name__ == "bfloat16"


def bfloat16() -> np.dtype:
    """The type bfloat16. From this call on, NumPy knows it by name too."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def is_float(dtype: np.dtype) -> bool:
    """Whether this is a floating-point type. The `kind` of bfloat16 is not "f"."""
    kind = dtype.kind
    return kind == "f" or (kind == "V" and is_bfloat16(dtype))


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
    if isinstance(given, str) and given == "bfloat16":
        return bfloat16()
    try:
        dtype = None if given is None else np.dtype(given)
    except TypeError:
        dtype = None
    if dtype is None or not is_supported(dtype):
        raise DTypeError(
            f"{given!r} is not an element type that tensors can have.",
            fix="use bool, an integer type such as 'int64', 'float32', 'float64', 'float16' or "
            "'bfloat16'.",
        )
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def promote(op_name: str, first: np.dtype, second: np.dtype) -> np.dtype:
    """The type in which two tensors are combined. Floats of two widths are never mixed."""
    if first == second:
        return first
    if is_float(first) != is_float(second):
        return first if is_float(first) else second
    if is_float(first) or is_float(common := np.promote_types(first, second)):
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
