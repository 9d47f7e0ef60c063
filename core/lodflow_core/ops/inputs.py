"""Turning what users pass into tensors, checking it, and moving values to and from the host."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import lodflow_core as core
from lodflow_core import dtypes
from lodflow_core.context import context
from lodflow_core.errors import (
    SMALLER,
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    LoDError,
    ShapeError,
    SizeError,
    api,
    plural,
)
from lodflow_core.host import check_op, kind_of, require, require_level
from lodflow_core.lod import LoD
from lodflow_core.registry import primitive, runtime
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import leaf, snapshot, view
from lodflow_core.values import Dim, Scalar, Shape, Symbol, SymbolicLoD, shapes_match

_MOST_ELEMENTS = 2**56


@primitive("from_host", aliases=True)
def from_host(value: Any, *shape: Dim, dtype: np.dtype) -> Tensor:
    """A host number or index array, whose shape the caller knows, as a tensor."""
    return Tensor.spec(dtype, shape)


def index_tensor(index: Any, *shape: Dim) -> Tensor:
    return from_host(index, *shape, dtype=dtypes.INT64)


def _to_host_runner(op: Any, backend: Any) -> Any:
    fetch = backend.device.to_host
    return (lambda x: fetch(x).item()) if isinstance(op.outputs[0], Scalar) else fetch


TO_HOST = runtime("to_host", _to_host_runner)


def to_host(x: Any) -> Any:
    """A tensor's values for host ops: a number for a scalar, else an array. Others pass through.

    This is how a size comes to depend on values. It waits for the device and ends a region.
    """
    if not isinstance(x, Tensor):
        return x
    scope = context.scope
    if scope is None or (x.block is None and type(x) is Tensor):
        return x.item() if x.ndim == 0 else x.numpy()
    kind = {"b": bool, "f": float}.get(x.dtype.kind, int)
    output = Scalar(kind) if x.ndim == 0 else Symbol()
    scope.append(TO_HOST, (scope.lift(x),), {}, (output,))
    return output


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Scalar | np.integer | np.floating | np.bool_)


def _holds_tensors(nest: Any) -> bool:
    waiting, seen = [nest] if isinstance(nest, list | tuple) else [], set()
    while waiting:  # each list once, since one may hold itself
        items = waiting.pop()
        if id(items) not in seen and not set(map(type, items)) <= {int, float}:
            seen.add(id(items))
            if any(isinstance(item, Tensor) for item in items):
                return True
            waiting += (item for item in items if isinstance(item, list | tuple))
    return False


def _require_data(what: str, value: Any) -> None:
    if _holds_tensors(value):  # it could mean stacking or joining sequences
        raise ArgumentTypeError(
            f"{what}: an input is a {type(value).__name__} of tensors, not one tensor.",
            fix="join them first, with ops.stack, ops.concat or (as sequences) lodflow.tensor.",
        )
    if not (
        is_number(value) or isinstance(value, list | tuple | range) or hasattr(value, "__array__")
    ):
        raise ArgumentTypeError(
            f"{what}: an input is {'None' if value is None else f'a {type(value).__name__}'}, "
            "not a tensor.",
            fix="pass a tensor, an array or nested lists of numbers.",
        )


def as_tensor(what: str, value: Any, dense: bool = False) -> Tensor:
    """`value` as a tensor, by the rules of `lodflow.tensor`."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Scalar):
        return from_host(value, dtype=dtypes.as_dtype(value.kind))
    _require_data(what, value)
    result = core.convert.from_data(value, dense=dense)
    if hasattr(value, "__array__"):  # the caller may go on to change it
        result.storage = np.array(result.storage)
    return result


@check_op("check_fits")
def _check_fits(what: str, value: float, dtype: np.dtype) -> None:
    core.convert.convert_array(np.asarray(value), dtype, what)


def operand(what: str, value: Any, dtype: np.dtype) -> Tensor:
    """`value` as a tensor of `dtype`. Numbers, lists and arrays adapt; a tensor must have it."""
    if isinstance(value, Scalar):
        if dtype.kind != "f" and not np.can_cast(dtypes.as_dtype(value.kind), dtype):
            _check_fits(what, value, dtype)
        return from_host(value, dtype=dtype)
    if not isinstance(value, Tensor):
        _require_data(what, value)
        found = core.convert.from_data(value, dtype if dtype.kind == "f" else None, dense=True)
        return Tensor.wrap(
            np.array(core.convert.convert_array(found.storage, dtype, what)), found.lod
        )
    if value.dtype != dtype:
        raise dtypes.mismatch(what, value.dtype, dtype)
    return value


def _loose_dtype(what: str, value: Any) -> np.dtype:
    if isinstance(value, int | float | Scalar) and not isinstance(value, np.generic):
        return dtypes.as_dtype(kind_of(value))
    return as_tensor(what, value, dense=True).dtype


def operands(what: str, *values: Any, floating: bool = False) -> list[Tensor]:
    """Bring values to one type. Numbers, lists and arrays follow the tensors' where they can."""
    if not any(isinstance(value, Tensor) for value in values):  # then the arrays decide
        values = tuple(as_tensor(what, x, True) if isinstance(x, np.ndarray) else x for x in values)
    dtype = None
    for value in values:
        if isinstance(value, Tensor):
            dtype = value.dtype if dtype is None else dtypes.promote(what, dtype, value.dtype)
    has_tensor = dtype is not None
    for value in values:
        if not isinstance(value, Tensor):
            loose = _loose_dtype(what, value)
            if dtype is None:
                dtype = loose
            elif loose.kind == "f" and dtype.kind != "f":
                dtype = dtypes.FLOAT32 if has_tensor else loose
            elif dtype.kind == "b":
                dtype = loose
    assert dtype is not None
    if floating and dtype.kind != "f":
        dtype = dtypes.FLOAT32
    return [
        core.ops.cast(value, dtype)
        if isinstance(value, Tensor) and value.dtype != dtype
        else operand(what, value, dtype)
        for value in values
    ]


def subject(x: Tensor, otherwise: str = "the input") -> str:
    """How an error refers to `x`."""
    return otherwise if x.name is None else f"the input {x.name!r}"


def require_float(what: str, x: Any, role: str = "the input") -> Tensor:
    x = as_tensor(what, x)
    if x.dtype.kind != "f":
        raise DTypeError(
            f"{what}: {subject(x, role)} is {x.dtype}, but floating-point values are needed.",
            fix="look ids up with an embedding first, or convert with .astype('float32').",
        )
    return x


def require_integer(what: str, x: Any, role: str, dense: bool = False) -> Tensor:
    x = as_tensor(what, x, dense)
    if x.dtype.kind not in "iu":
        raise DTypeError(
            f"{what}: {subject(x, role)} must hold integers, not {x.dtype}.",
            fix="build it from ints, or convert it with .astype('int64').",
        )
    return x


def require_same_dtype(what: str, first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.dtype != first.dtype:
            raise dtypes.mismatch(what, first.dtype, other.dtype)


def require_shape(what: str, role: str, x: Tensor, shape: Shape, fix: str) -> None:
    """Require `x` to have exactly `shape`."""
    require(
        shapes_match(x.shape, shape),
        lambda: ShapeError(
            f"{what}: {subject(x, role)} has the shape {x.shape}, but {shape} is needed.", fix=fix
        ),
    )


def require_rank(what: str, role: str, x: Tensor, *axes: str) -> None:
    """Require `x` to have one axis for each of the given names."""
    if x.ndim != len(axes):
        raise ShapeError(
            f"{what}: {subject(x, role)} has the shape {x.shape}, but "
            f"[{', '.join(axes)}] is needed.",
            fix="reshape it; x[..., None] adds an axis.",
        )


def whole_number(what: str, name: str, value: Any, least: int | None = 0) -> int:
    """Check a static integer argument."""
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_whole or (least is not None and int(value) < least):
        bound = "" if least is None else f" of {least} or more"
        raise ArgumentError(f"{what}: {name} is {_shown(value)}.", fix=f"give an int{bound}.")
    if not -(2**63) <= int(value) < 2**63:
        raise ArgumentError(f"{what}: {name} does not fit in 64 bits.", fix="give a smaller int.")
    return int(value)


def real_number(
    what: str, name: str, value: Any, least: float = -math.inf, most: float = math.inf
) -> float:
    """Check a static, finite number."""
    is_real = is_number(value) and not isinstance(value, bool | np.bool_ | Scalar)
    if not (is_real and abs(value) < 2**63 and least <= value <= most):
        bounds = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"
        raise ArgumentError(
            f"{what}: {name} is {_shown(value)}.",
            fix="give a finite number." if least == -math.inf else f"give a number {bounds}.",
        )
    return float(value)


def flag(what: str, name: str, value: Any) -> bool:
    """Check a static truth value."""
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ArgumentError(f"{what}: {name} is {_shown(value)}.", fix="give True or False.")
    return bool(value)


def _shown(value: Any) -> str:
    """A wrong argument in a message, on one line."""
    if isinstance(value, Scalar):
        return "a size that is known only when the program runs"
    if isinstance(value, Tensor | np.ndarray):
        return f"{'a tensor' if isinstance(value, Tensor) else 'an array'} of shape {value.shape}"
    return reprlib.repr(value)


def one_of(what: str, name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(
            f"{what}: {name} is {_shown(value)}.",
            fix=f"use one of {', '.join(map(repr, choices))}.",
        )
    return value


def as_size(what: str, name: str, value: Any, least: int | None = 0) -> Dim:
    """Check a size, which may be symbolic or held by a tensor."""
    value = to_host(value)
    if not (isinstance(value, Scalar) and value.kind is int):
        return whole_number(what, name, value, least)
    if least is not None:
        require(
            value >= least,
            lambda: ArgumentError(f"{what}: {name} is {value}.", fix=f"give {least} or more."),
        )
    return value


def as_sizes(what: str, shape: Any, least: int = 0) -> Shape:
    shape = shape.tolist() if isinstance(shape, np.ndarray) else shape
    sizes = shape if isinstance(shape, list | tuple | range) else (shape,)
    return tuple(as_size(what, "a size", size, least) for size in sizes)


def as_shape(what: str, shape: Any, least: int = 0) -> Shape:
    return possible(what, as_sizes(what, shape, least))


def possible(what: str, shape: Shape) -> Shape:
    """`shape`, unless no memory could hold it. A backend may crash on such sizes, or wrap them."""
    if math.prod(size for size in shape if isinstance(size, int) and size > 0) > _MOST_ELEMENTS:
        raise SizeError(f"{what}: the shape {shape} has more than 2**56 elements.", fix=SMALLER)
    return shape


def as_axis(what: str, axis: Any, rank: int) -> int:
    if not -rank <= whole_number(what, "axis", axis, None) < rank:
        raise ShapeError(
            f"{what}: there is no axis {axis} among {plural(rank, 'dimension')}.",
            fix="sequences are not an axis: rows are axis 0, and sequence ops work within them.",
        )
    return int(axis) % rank


def as_lod(what: str, lod: Any) -> Any:
    if lod is None or isinstance(lod, LoD | SymbolicLoD):
        return lod
    raise LoDError(
        f"{what}: a LoD is needed, not a {type(lod).__name__}.",
        fix="pass another tensor's .lod, LoD(offsets) or LoD.from_lengths(lengths).",
    )


def lod_of(x: Tensor, what: str, role: str = "the input") -> Any:
    """The LoD of `x`, which must have one."""
    require_level(what, subject(x, role), x.lod, -1)
    return x.lod


@api
def with_lod(x: Any, lod: Any) -> Tensor:
    """The rows of `x` [rows, ...] under another LoD, or under none."""
    x, lod = as_tensor("with_lod", x, dense=True), as_lod("with_lod", lod)
    if lod is not None:
        core.convert.check_covers("with_lod", lod, x)
    return snapshot(view(x, x.shape, lod))


@api
def stop_gradient(x: Any) -> Tensor:
    """`x` as a constant: no gradient flows back through the result."""
    return leaf(as_tensor("stop_gradient", x))
