"""Abstract values: the types of loop-carried values, branch results and program inputs.

An abstract value has a type and no data. Where the values that it covers differ in a size or a LoD,
it has a symbol, which is passed beside the tensor as a host value of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.errors import DTypeError, ShapeError, TraceError
from lodflow_core.ir.values import AnyLoD, Scalar, Symbol, SymbolicLoD, Value, identical, kind_of
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import keep
from lodflow_core.tracing.rewrite import Renaming

_NUMBER_KINDS = (bool, int, float)


def varies(part: object) -> bool:
    """Whether a size or LoD of an abstract value is a free symbol, and so may be anything."""
    return isinstance(part, Symbol) and part.block is None


def abstract_tensor(dtype: np.dtype, shape: Sequence[int | None], depth: int | None) -> Tensor:
    """An abstract tensor. None in `shape` varies. `depth` is 0 for no LoD, and None for any."""
    sizes = tuple(Scalar() if size is None else size for size in shape)
    rows = sizes[0] if depth and isinstance(sizes[0], Scalar) else None
    return Tensor.spec(dtype, sizes, None if depth == 0 else SymbolicLoD(depth, rows))


def depth_of(lod: AnyLoD | None) -> int | None:
    """The number of LoD levels: 0 for no LoD, and None if it varies at run time."""
    return 0 if lod is None else lod.depth


def abstract_value(value: Any) -> Any:
    """The narrowest abstract value that covers `value`. Numbers always vary."""
    is_number = isinstance(value, Scalar) or not isinstance(value, Value)
    return Scalar(kind_of(value)) if is_number else value.clone(keep)


def join(subject: str, spec: Any, value: Any) -> Any:
    """An abstract value that covers both `spec` and `value`; `spec` itself if it does already."""
    other = abstract_value(value)
    if type(spec) is not type(other):
        raise TraceError(
            f"{subject} is a {_kind_name(spec)} in one place and a {_kind_name(other)} in another.",
            fix="keep each value of one kind.",
        )
    if isinstance(spec, Scalar):
        return max(spec, other, key=lambda each: _NUMBER_KINDS.index(each.kind))
    if not isinstance(spec, Tensor):
        return spec.widened(subject, other)
    require_alike(subject, spec, other)
    shape = tuple(
        ours if varies(ours) or identical(ours, theirs) else Scalar()
        for ours, theirs in zip(spec.shape, other.shape, strict=True)
    )
    lod = spec.lod
    depth = depth_of(lod) if depth_of(lod) == depth_of(other.lod) else None
    if depth != depth_of(lod) or not (varies(lod) or identical(lod, other.lod)):
        lod = SymbolicLoD(depth, shape[0] if depth and varies(shape[0]) else None)
    is_unchanged = lod is spec.lod and all(map(identical, shape, spec.shape))
    return spec if is_unchanged else Tensor.spec(spec.dtype, shape, lod)


def require_alike(subject: str, first: Tensor, second: Tensor) -> None:
    """Require one element type and one rank."""
    if first.dtype != second.dtype:
        raise DTypeError(
            f"{subject} is {first.dtype} in one place and {second.dtype} in another.",
            fix="keep its type, with .astype() if need be.",
        )
    if first.ndim != second.ndim:
        raise ShapeError(
            f"{subject} has the shape {first.shape} in one place and {second.shape} in another.",
            fix="its sizes may change, but not its number of axes.",
        )


def _kind_name(value: object) -> str:
    return "number" if isinstance(value, Scalar) else type(value).__name__


def flatten(spec: Any, value: Any) -> list[Any]:
    """The flattened arguments for `value`: the sizes and LoD that vary in `spec`, then itself."""
    if not isinstance(spec, Tensor):
        return [value]
    pairs = zip((*spec.shape, spec.lod), (*value.shape, value.lod), strict=True)
    return [*(theirs for ours, theirs in pairs if varies(ours)), value]


def flatten_all(specs: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """The flattened arguments of several values, in one list."""
    return [arg for pair in zip(specs, values, strict=True) for arg in flatten(*pair)]


def flatten_raw(spec: Tensor, data: Any, lod: Any) -> list[Any]:
    """`flatten` for a backend's array."""
    return [*flatten(spec, Tensor.wrap(data, lod))[:-1], data]


def instantiate(specs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """New unbound values for `specs`, and the flattened arguments of all of them."""
    groups = [Renaming().clone(flatten(each, each)) for each in specs]
    return [group[-1] for group in groups], [part for group in groups for part in group]
