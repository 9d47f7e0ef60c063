"""Turning what users pass into tensors, checking it, and moving values to and from the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base.arguments import whole_number
from lodflow_core.base.thread_state import context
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
from lodflow_core.host import index_maps
from lodflow_core.host.sizes import check_op, require, require_level
from lodflow_core.ir.graph import Cut, Op
from lodflow_core.ir.registry import primitive, runtime
from lodflow_core.ir.values import (
    AnyLoD,
    Dim,
    Scalar,
    Shape,
    Symbol,
    SymbolicLoD,
    same_shape,
    shapes_match,
)
from lodflow_core.lod import LoD
from lodflow_core.plugins.kernels import Backend
from lodflow_core.primitives.parsing import convert_array, parse
from lodflow_core.tensor import ShapeLike, Tensor, TensorLike
from lodflow_core.tracing.builder import leaf, mark_cut, snapshot, view

_MAX_ELEMENTS = 2**56


@primitive("from_host", aliases=True)
def from_host(value: Any, *shape: Dim, dtype: np.dtype) -> Tensor:
    """A host number or index array, whose shape the caller knows, as a tensor."""
    return Tensor.spec(dtype, shape)


def index_tensor(index: Any, *shape: Dim) -> Tensor:
    """A host index array of the given shape, as an int64 tensor."""
    return from_host(index, *shape, dtype=dtypes.INT64)


def _to_host_runner(op: Op, backend: Backend) -> Any:
    fetch = backend.device.to_host
    return (lambda x: fetch(x).item()) if isinstance(op.outputs[0], Scalar) else fetch


TO_HOST = runtime("to_host", _to_host_runner)


def to_host(x: Any) -> Any:
    """A tensor's values for host ops: a number for a scalar, else an array. Others pass through.

    This is how a size comes to depend on values. It waits for the device and ends a region.
    """
    if not isinstance(x, Tensor):
        return x
    builder = context.builder
    if builder is None or (x.block is None and type(x) is Tensor):
        return x.item() if x.ndim == 0 else x.numpy()
    kind = float if dtypes.is_float(x.dtype) else bool if x.dtype.kind == "b" else int
    output = Scalar(kind) if x.ndim == 0 else Symbol()
    builder.append(TO_HOST, (builder.lift(x),), {}, (output,))
    return output


def is_number(value: object) -> bool:
    """Whether `value` is a Python, NumPy or symbolic scalar."""
    return isinstance(value, int | float | Scalar) or (
        isinstance(value, np.generic) and dtypes.is_supported(value.dtype)
    )


def _holds_tensors(nest: object) -> bool:
    waiting, seen = [nest] if isinstance(nest, list | tuple) else [], set()
    while waiting:  # each list once, since one may hold itself
        items = waiting.pop()
        if id(items) not in seen and not set(map(type, items)) <= {int, float}:
            seen.add(id(items))
            if any(isinstance(item, Tensor) for item in items):
                return True
            waiting += (item for item in items if isinstance(item, list | tuple))
    return False


def _require_data(op_name: str, value: object) -> None:
    if _holds_tensors(value):  # it could mean stacking or joining sequences
        raise ArgumentTypeError(
            f"{op_name}: an input is a {type(value).__name__} of tensors, not one tensor.",
            fix="join them first, with ops.stack, ops.concat or (as sequences) lodflow.tensor.",
        )
    if not (
        is_number(value) or isinstance(value, list | tuple | range) or hasattr(value, "__array__")
    ):
        raise ArgumentTypeError(
            f"{op_name}: an input is {'None' if value is None else f'a {type(value).__name__}'}, "
            "not a tensor.",
            fix="pass a tensor, an array or nested lists of numbers.",
        )


def as_tensor(op_name: str, value: TensorLike, dense: bool = False) -> Tensor:
    """`value` as a tensor, by the rules of `lodflow.tensor`."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Scalar):
        return from_host(value, dtype=dtypes.as_dtype(value.kind))
    if hasattr(value, "__tensor__"):  # it stands for one, as a quantised weight does
        return value.__tensor__()
    _require_data(op_name, value)
    result = parse(value, dense=dense)
    if hasattr(value, "__array__"):  # the caller may go on to change it
        result.storage = np.array(result.storage)
    return result


@check_op("check_fits")
def _check_fits(op_name: str, value: float, dtype: np.dtype) -> None:
    convert_array(np.asarray(value), dtype, op_name)


def fits_as_is(value: Any, dtype: np.dtype) -> bool:
    """Whether `value` is a Python number that any op takes as `dtype`, with nothing to check."""
    kind = type(value)
    if dtype is dtypes.FLOAT32 or dtype is dtypes.FLOAT64:
        return (kind is float or kind is int) and -(2**53) < value < 2**53
    return kind is int and dtype is dtypes.INT64 and -(2**53) < value < 2**53


def operand(op_name: str, value: TensorLike, dtype: np.dtype) -> Tensor:
    """`value` as a tensor of `dtype`. Numbers, lists and arrays adapt; a tensor must have it."""
    if fits_as_is(value, dtype):
        return Tensor.wrap(np.array(value, dtype))
    if isinstance(value, Scalar):
        if not dtypes.is_float(dtype) and not np.can_cast(dtypes.as_dtype(value.kind), dtype):
            _check_fits(op_name, value, dtype)
        return from_host(value, dtype=dtype)
    if hasattr(value, "__tensor__"):
        value = value.__tensor__()
    if not isinstance(value, Tensor):
        _require_data(op_name, value)
        found = parse(value, dtype if dtypes.is_float(dtype) else None, dense=True)
        result = Tensor.wrap(np.array(convert_array(found.storage, dtype, op_name)), found.lod)
        if type(found.node) is Cut:  # it is PyTorch's, and has a gradient there
            mark_cut(result, found.node)
        return result
    if value.dtype != dtype:
        raise dtypes.mismatch(op_name, value.dtype, dtype)
    return value


def subject(x: Tensor, otherwise: str = "the input") -> str:
    """How an error refers to `x`."""
    return otherwise if x.name is None else f"the input {x.name!r}"


def require_float(op_name: str, x: TensorLike, role: str = "the input") -> Tensor:
    """`x` as a tensor, which must hold floats. `role` names it in the error."""
    x = as_tensor(op_name, x)
    if not dtypes.is_float(x.dtype):
        raise DTypeError(
            f"{op_name}: {subject(x, role)} is {x.dtype}, but floating-point values are needed.",
            fix="look ids up with an embedding first, or convert with .astype('float32').",
        )
    return x


def require_integer(op_name: str, x: TensorLike, role: str, dense: bool = False) -> Tensor:
    """`x` as a tensor, which must hold integers. `role` names it in the error."""
    x = as_tensor(op_name, x, dense)
    if x.dtype.kind not in "iu":
        raise DTypeError(
            f"{op_name}: {subject(x, role)} must hold integers, not {x.dtype}.",
            fix="build it from ints, or convert it with .astype('int64').",
        )
    return x


def require_same_dtype(op_name: str, first: Tensor, *others: Tensor | None) -> None:
    """Require each of `others` that is not None to have the type of `first`."""
    for other in others:
        if other is not None and other._dtype != first._dtype:
            raise dtypes.mismatch(op_name, first.dtype, other.dtype)


def require_shape(op_name: str, role: str, x: Tensor, shape: Shape, fix: str) -> None:
    """Require `x` to have exactly `shape`."""
    if same_shape(x._shape, shape):
        return
    require(
        shapes_match(x.shape, shape),
        lambda: ShapeError(
            f"{op_name}: {subject(x, role)} has the shape {x.shape}, but {shape} is needed.",
            fix=fix,
        ),
    )


def require_rank(op_name: str, role: str, x: Tensor, *axes: str) -> None:
    """Require `x` to have one axis for each of the given names."""
    if len(x._shape) != len(axes):
        raise ShapeError(
            f"{op_name}: {subject(x, role)} has the shape {x.shape}, but "
            f"[{', '.join(axes)}] is needed.",
            fix="reshape it; x[..., None] adds an axis.",
        )


def as_size(op_name: str, name: str, value: Any, least: int | None = 0) -> Dim:
    """Check a size, which may be symbolic or held by a tensor."""
    value = value if type(value) is int else to_host(value)
    if not (isinstance(value, Scalar) and value.kind is int):
        return whole_number(op_name, name, value, least)
    if least is not None:
        require(
            value >= least,
            lambda: ArgumentError(f"{op_name}: {name} is {value}.", fix=f"give {least} or more."),
        )
    return value


def as_sizes(op_name: str, shape: Any, least: int = 0) -> Shape:
    """Check one size or a sequence of sizes, and return them as a tuple."""
    shape = shape.tolist() if isinstance(shape, np.ndarray) else shape
    sizes = shape if isinstance(shape, (list, tuple, range)) else (shape,)
    return tuple([as_size(op_name, "a size", size, least) for size in sizes])


def as_shape(op_name: str, shape: ShapeLike, least: int = 0) -> Shape:
    """Check a shape argument, and refuse one that is too large for any memory."""
    return allocatable(op_name, as_sizes(op_name, shape, least))


def allocatable(op_name: str, shape: Shape) -> Shape:
    """`shape`, unless no memory could hold it. A backend may crash on such sizes, or wrap them."""
    if math.prod([size for size in shape if isinstance(size, int) and size > 0]) > _MAX_ELEMENTS:
        raise SizeError(f"{op_name}: the shape {shape} has more than 2**56 elements.", fix=SMALLER)
    return shape


def as_axis(op_name: str, axis: Any, rank: int) -> int:
    """Check an axis of a tensor with `rank` axes, and return it as a non-negative int."""
    if not -rank <= whole_number(op_name, "axis", axis, None) < rank:
        raise ShapeError(
            f"{op_name}: there is no axis {axis} among {plural(rank, 'dimension')}.",
            fix="sequences are not an axis: rows are axis 0, and sequence ops work within them.",
        )
    return int(axis) % rank


def as_lod(op_name: str, lod: object) -> Any:
    """Check that an argument is a LoD or None."""
    if lod is None or isinstance(lod, LoD | SymbolicLoD):
        return lod
    raise LoDError(
        f"{op_name}: a LoD is needed, not a {type(lod).__name__}.",
        fix="pass another tensor's .lod, LoD(offsets) or LoD.from_lengths(lengths).",
    )


def lod_of(x: Tensor, op_name: str, role: str = "the input") -> Any:
    """The LoD of `x`, which must have one."""
    require_level(op_name, subject(x, role), x.lod, -1)
    return x.lod


@api
def with_lod(x: TensorLike, lod: AnyLoD | None) -> Tensor:
    """The rows of `x` [rows, ...] under another LoD, or under none."""
    x, lod = as_tensor("with_lod", x, dense=True), as_lod("with_lod", lod)
    if lod is not None:
        check_covers("with_lod", lod, x)
    return snapshot(view(x, x.shape, lod))


@api
def stop_gradient(x: Any) -> Tensor:
    """`x` as a constant: no gradient flows back through the result."""
    return leaf(as_tensor("stop_gradient", x))


def check_covers(op_name: str, lod: AnyLoD, x: Tensor) -> None:
    """Require `lod` to divide exactly the rows of `x`."""
    if x.ndim == 0:
        raise LoDError(
            f"{op_name}: a scalar has no rows for a LoD to divide.", fix="pass an array."
        )
    rows = lod.rows
    require(
        rows == x.shape[0],
        lambda: LoDError(
            f"{op_name}: the LoD covers {plural(rows, 'row')}, but the data has {x.shape[0]}.",
            f"The LoD is {lod}.",
            fix="make the lengths add up to the number of rows; offsets go in offsets=.",
        ),
    )


def given_lod(op_name: str, **ways: Any) -> Any:
    """The LoD given as `lengths`, `offsets` or `lod`, or None. Only one of `ways` may be set."""
    used = [name for name, value in ways.items() if value is not None]
    if len(used) > 1:
        raise ArgumentError(
            f"{op_name}: both {used[0]}= and {used[1]}= are given.", fix="give one."
        )
    lengths, offsets, lod = ways.get("lengths"), ways.get("offsets"), ways.get("lod")
    if isinstance(lengths, Tensor):
        host_lengths = to_host(require_integer(op_name, lengths, "the lengths"))
        inner = index_maps.lod_from_lengths(host_lengths)
        return inner if lengths.lod is None else index_maps.nested_lods(lengths.lod, inner)
    if lengths is not None:
        return LoD.from_lengths(lengths)
    return LoD(offsets) if offsets is not None else as_lod(op_name, lod)
