"""Fluid's enumerations, and its element types as NumPy's."""

from __future__ import annotations

import enum
from typing import Any, TypeAlias

import numpy as np

from lodflow_core.errors import DTypeError


class _Named(enum.IntEnum):
    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    __repr__ = __str__


class VarType(_Named):
    """An element type or a kind of variable, numbered as in Fluid's model files."""

    BOOL, INT16, INT32, INT64, FP16, FP32, FP64 = range(7)
    LOD_TENSOR, SELECTED_ROWS, FEED_MINIBATCH, FETCH_LIST, STEP_SCOPES = range(7, 12)
    LOD_RANK_TABLE, LOD_TENSOR_ARRAY, PLACE_LIST, READER = range(12, 16)
    RAW, UINT8, INT8 = 17, 20, 21

    def __bool__(self) -> bool:
        return True  # though BOOL is 0


# An element type, in any form that `numpy_dtype` takes.
VarTypeLike: TypeAlias = VarType | int | str | np.dtype | type | None


class AttrType(_Named):
    """The type of an op's attribute."""

    INT, FLOAT, STRING, INTS, FLOATS, STRINGS = range(6)
    BOOL, BOOLS, BLOCK, LONG, BLOCKS, LONGS = range(6, 12)


class OpRole(_Named):
    """The part of a training step that an op belongs to. Roles combine as bits."""

    Forward, Backward, Optimize, RPC, Dist, LRSched, Loss = 0, 1, 2, 4, 8, 16, 256


_NUMPY_DTYPES = {
    VarType.BOOL: np.dtype("bool"),
    VarType.INT8: np.dtype("int8"),
    VarType.UINT8: np.dtype("uint8"),
    VarType.INT16: np.dtype("int16"),
    VarType.INT32: np.dtype("int32"),
    VarType.INT64: np.dtype("int64"),
    VarType.FP16: np.dtype("float16"),
    VarType.FP32: np.dtype("float32"),
    VarType.FP64: np.dtype("float64"),
}
_VAR_TYPES = {dtype: code for code, dtype in _NUMPY_DTYPES.items()}
FLOAT_TYPES = frozenset({VarType.FP16, VarType.FP32, VarType.FP64})


def numpy_dtype(given: Any) -> np.dtype:
    """The NumPy type for a `VarType`, its number, or anything that NumPy takes as a type."""
    try:
        if isinstance(given, int | np.integer):
            return _NUMPY_DTYPES[given]  # type: ignore[index]
        if given is not None and (dtype := np.dtype(given)) in _VAR_TYPES:
            return dtype
    except (KeyError, TypeError):
        pass
    raise DTypeError(
        f"{given!r:.60} is not one of Fluid's element types.",
        fix=f"use one of {', '.join(map(str, _VAR_TYPES))}.",
    )


def var_type(given: Any) -> VarType:
    """The `VarType` for an element type in any form that `numpy_dtype` takes."""
    return given if isinstance(given, VarType) else _VAR_TYPES[numpy_dtype(given)]
