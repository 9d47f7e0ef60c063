"""What `feed=` accepts, and how a feed may differ from what its variable declares."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_core.base import override
from lodflow_core.errors import FeedError, LoDError, LodflowError, plural
from lodflow_core.lod import LoD
from lodflow_core.primitives import convert_array, from_data
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import depth_of
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.var_types import numpy_dtype

USUAL_TYPES = frozenset(map(np.dtype, ("float32", "float64", "int64", "int32", "bool")))
LOD_FIX = (
    "feed nested lists, or fluid.create_lod_tensor(rows, lengths, place) with one list of lengths "
    "for each LoD level."
)


def _declared_at(variable: Variable) -> str:
    return f"It was declared at {variable.site}" if variable.site else ""


def _with_declared_rows(variable: Variable, x: Tensor) -> Tensor:
    """Reshape rows made from lists to the declared row shape, if their sizes agree."""
    row = variable.shape[1:]
    if x.shape[1:] != row and min(row, default=0) >= 0 and math.prod(x.shape[1:]) == math.prod(row):
        return Tensor.wrap(x.storage.reshape(x.shape[0], *row), x.lod)
    if x.shape[0] == 0 and x.ndim < len(variable.shape):
        return Tensor.wrap(x.storage.reshape(0, *(max(size, 0) for size in row)), x.lod)
    return x


def _from_lists(variable: Variable, data: Any) -> Tensor:
    dtype, depth = numpy_dtype(variable.dtype), variable.lod_level
    wanted = dtype if dtype.kind == "f" else None
    x = from_data(data, wanted, dense=True)  # only ragged lists get a LoD
    if depth == 0 and x.lod is not None:
        raise LoDError(
            "its lists differ in length, but the input has no LoD.",
            fix="pad them to one length, or declare the input with lod_level=1.",
        )
    if depth_of(x.lod) < depth < depth_of(x.lod) + x.ndim:  # type: ignore[operator]
        nested = _with_declared_rows(variable, from_data(data, wanted, depth))
        x = nested if nested.ndim >= len(variable.shape) else x
    elif len(data) == 0 and depth:
        x = from_data(data, wanted, depth)
    return with_declared_dtype(variable, _with_declared_rows(variable, x))


def as_feed(variable: Variable, value: Any) -> Tensor:
    """An array, a LoDTensor, a lodflow tensor, nested lists or a number, as a tensor to feed.

    Lists and numbers take the declared type, and lists as many LoD levels as are declared.
    """
    if type(value) is np.ndarray and value.ndim and value.dtype in USUAL_TYPES:
        return Tensor.wrap(value)
    try:
        if isinstance(value, LoDTensor):
            return value.tensor()
        with override(builder=None, grad_enabled=False):
            if isinstance(value, Tensor) and value.ndim:
                return LoDTensor.of(value).tensor()
            if isinstance(value, list | tuple | range) or getattr(value, "dtype", 0) == "O":
                return _from_lists(variable, value)
            if isinstance(value, int | float):
                return with_declared_dtype(variable, Tensor.wrap(np.array([value])))
            if isinstance(value, Variable) or not hasattr(value, "__array__"):
                raise FeedError(
                    f"it is {'None' if value is None else f'a {type(value).__name__}'}.",
                    fix="feed a NumPy array, a LoDTensor or nested lists of numbers.",
                )
            x = from_data(value)
            rows = np.atleast_1d(np.asarray(x))
            if rows.dtype.kind == "u" and rows.dtype.itemsize > 1:  # Fluid has no such type
                rows = convert_array(rows, np.dtype("int64"))
            carried = getattr(value, "lod", None)  # as on the arrays of lodflow's datasets
            return Tensor.wrap(rows, carried if isinstance(carried, LoD) else x.lod)
    except LodflowError as error:
        if repr(variable.name) in error.cause:
            raise
        reason = error.cause.removeprefix("tensor: ")
        raise FeedError(
            f"The input {variable.name!r} cannot take its feed: {reason[0].lower()}{reason[1:]}",
            *error.details,
            _declared_at(variable),
            fix=error.fix,
        ) from None


def with_declared_dtype(variable: Variable, x: Tensor) -> Tensor:
    """`x` in the variable's type, unless that would change a whole number or drop a fraction."""
    dtype = numpy_dtype(variable.dtype)
    if x.dtype == dtype:
        return x
    try:
        return Tensor.wrap(convert_array(np.asarray(x), dtype, "feed"), x.lod)
    except LodflowError as error:
        raise FeedError(
            f"The input {variable.name!r} is {dtype}, but its feed is {x.dtype}, and "
            f"{error.cause.removeprefix('feed: ')}",
            _declared_at(variable),
            fix=f"check that this is the right column; if so, convert it with .astype('{dtype}').",
        ) from None


def _has_declared_shape(variable: Variable, x: Tensor) -> bool:
    pairs = zip(variable.shape, x.shape, strict=False)
    return x.ndim == len(variable.shape) and all(want < 0 or want == have for want, have in pairs)


def check_shape(variable: Variable, x: Tensor) -> None:
    """Check a feed against the declared shape. Only inputs of `fluid.data` are checked."""
    if variable.need_check_feed and not _has_declared_shape(variable, x):
        raise FeedError(
            f"The input {variable.name!r} has the shape {variable.shape}, but its feed has "
            f"{x.shape}.",
            _declared_at(variable),
            fix=_batch_fix(variable, x) or "reshape the feed, or declare -1 for a varying size.",
        )


def _batch_fix(variable: Variable, x: Tensor) -> str | None:
    if x.shape != variable.shape[1:]:
        return None
    return "this is one sample, not a batch: feed sample[None], or group samples with paddle.batch."


def varying_shape(variable: Variable, x: Tensor) -> tuple[int | None, ...]:
    """The feed's shape, with None for the sizes that one plan should cover."""
    declared = variable.shape if len(variable.shape) == x.ndim else (-1, *x.shape[1:])
    sizes = [None if want < 0 else have for want, have in zip(declared, x.shape, strict=True)]
    return (None if x.lod is not None or declared[0] != x.shape[0] else sizes[0], *sizes[1:])


def mismatch(variable: Variable, x: Tensor, about_lod: bool) -> tuple[str, str] | None:
    """How the feed differs from the declaration, and the fix; None if it does not."""
    about, depth = f"The input {variable.name!r}", depth_of(x.lod)
    where = f" ({variable.site.place})" if variable.site else ""
    if about_lod and depth != variable.lod_level:
        has = plural(depth, "LoD level") if depth else "no LoD"
        fact = f"{about} is declared with lod_level={variable.lod_level}{where}, but its feed has"
        return f"{fact} {has}.", LOD_FIX
    if variable.shape and not _has_declared_shape(variable, x):
        fact = f"{about} is declared with the shape {variable.shape}{where}, but its feed has"
        fix = "feed a batch of the declared shape, or declare the real one."
        return f"{fact} {x.shape}.", _batch_fix(variable, x) or fix
    return None
