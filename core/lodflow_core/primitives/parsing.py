"""Reading nested lists and arrays as rows and a LoD, without running any op."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base.thread_state import context, override
from lodflow_core.errors import ArgumentTypeError, DTypeError, LoDError, ShapeError, plural
from lodflow_core.ir.graph import Cut
from lodflow_core.ir.values import Symbol, unknown_yet
from lodflow_core.lod import MAX_DEPTH, LoD, brief
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import mark_cut

# Readers of other libraries' arrays, by the package of the array's class. They share memory.
IMPORTERS: dict[str, Callable[[Any], Tensor]] = {}


def importer_of(data: object) -> Callable[[Any], Tensor] | None:
    """The function that reads `data`, if it is another library's array; else None."""
    found = IMPORTERS.get(type(data).__module__.partition(".")[0])
    return found if found is not None and hasattr(data, "__array__") else None


def _numeric(data: Any) -> np.ndarray:
    if getattr(data, "mask", None) is not None and np.ma.is_masked(data):
        raise DTypeError("tensor: the array has masked values.", fix="fill them with .filled().")
    if isinstance(data, Iterator | dict | set):
        raise ArgumentTypeError(
            f"tensor: the data is a {type(data).__name__}, not a list or an array.",
            fix="make a list of its values first.",
        )
    try:
        array = np.asarray(data)
    except ValueError:
        raise LoDError(
            "tensor: the data is ragged in a way that lists of sequences are not.",
            fix="use nested lists throughout, or a list of arrays [length, ...].",
        ) from None
    if not dtypes.is_supported(array.dtype):
        if any(isinstance(x, Symbol) for x in array.flat):
            raise unknown_yet("A size in this list", "use ops.stack, which takes sizes too.")
        odd = (x for x in array.flat if not isinstance(x, int | float) or abs(x) >= 2**63)
        example = next(odd, None) if array.dtype.kind in "OUS" else None
        shown = example.item() if isinstance(example, np.generic) else example
        found = f"{shown!r:.40}" if array.size and array.dtype.kind in "OUS" else array.dtype
        raise DTypeError(
            f"tensor: the data holds {found}, but a tensor holds real numbers or truth values.",
            fix="map words and labels to integer ids first, and leave out missing values.",
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def convert_array(array: np.ndarray, dtype: np.dtype, subject: str = "tensor") -> np.ndarray:
    """`array` as `dtype`, refusing to change a whole number or to drop a fraction."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if not dtypes.is_float(dtype) and (changed := converted != array).any():
        raise DTypeError(
            f"{subject}: the value {array[changed].flat[0]} cannot be held as {dtype}.",
            fix="use a type that holds it, or round on purpose with .astype().",
        )
    return converted


def is_list(item: object) -> bool:
    """Whether `item` is a list, a tuple or a range."""
    return isinstance(item, list | tuple | range)


def _is_array(item: object) -> bool:
    return hasattr(item, "__array__") and getattr(item, "ndim", 0) > 0


def _too_deep() -> LoDError:
    return LoDError(
        f"tensor: the lists nest deeper than the limit of {MAX_DEPTH} levels.",
        fix="nest them less deeply; a list may not contain itself.",
    )


def require_shallow(items: list[Any]) -> None:
    """Refuse lists that nest deeper than `MAX_DEPTH`, which includes those that hold themselves.

    Each list is visited once a level, since a cyclic one could grow exponentially if unfolded.
    """
    for _ in range(MAX_DEPTH + 1):
        lists = {id(item): item for item in items if isinstance(item, list | tuple)}
        if not lists:
            return
        items = list(chain.from_iterable(lists.values()))
    raise _too_deep()


class HasGradients(Exception):
    """The lists hold tensors that only ops can join; see `needs_ops`."""


def needs_ops(item: Any) -> bool:
    """Whether `item` is a traced tensor or needs a gradient, so that NumPy must not read it."""
    is_tensor = isinstance(item, Tensor)
    return is_tensor and (item.block is not None or (item.needs_grad and context.grad_enabled))


def _opened(item: Any) -> Any:
    """An item that has nesting of its own, as lists."""
    if isinstance(item, Tensor) and item.lod is not None:
        return item.to_arrays()
    is_ragged = isinstance(item, np.ndarray) and item.dtype == object and item.ndim
    return item.tolist() if is_ragged else item


def _unnest(data: Any) -> tuple[list[list[int]], list[Any], bool]:
    """The lengths at each level of lists, their leaves, and whether those are arrays."""
    lengths: list[list[int]] = []
    items, is_shallow = list(data), False
    while items:
        kinds = set(map(type, items))
        if all(issubclass(kind, int | float | np.generic) for kind in kinds):
            break
        if any(issubclass(kind, Tensor) for kind in kinds) and any(map(needs_ops, items)):
            raise HasGradients
        if not is_shallow and len(set(map(id, items))) < len(items):
            require_shallow(items)
            is_shallow = True
        items = list(map(_opened, items))
        nested = [is_list(item) or _is_array(item) for item in items]
        if not any(nested):
            break
        if not all(nested):
            raise LoDError(
                f"tensor: at depth {len(lengths) + 1}, item {nested.index(True)} is a sequence but "
                f"item {nested.index(False)} is not.",
                fix="nest every item equally deep; a sequence of one is [value].",
            )
        if len(lengths) == MAX_DEPTH:
            raise _too_deep()
        lengths.append([len(item) for item in items])
        if any(map(_is_array, items)):
            return lengths, items, True
        items = list(chain.from_iterable(items))
    return lengths, items, False


def _join_arrays(items: list[Any]) -> np.ndarray:
    # The arrays decide the type, not the lists among them; empty arrays count only if all are.
    arrays = [_numeric(item) for item in items if len(item) or np.ndim(item) > 1]
    typed = [np.asarray(item).dtype for item in items if _is_array(item)]
    filled = [np.asarray(item).dtype for item in items if _is_array(item) and len(item)]
    dtype = np.result_type(*(filled or typed))
    if not arrays:
        return np.empty(0, dtype)
    for array in arrays:
        if array.shape[1:] != arrays[0].shape[1:]:
            raise ShapeError(
                f"tensor: one sequence has the shape {arrays[0].shape} and another {array.shape}.",
                fix="only the first axis may vary; transpose, or nest the other axis as a list.",
            )
    return convert_array(np.concatenate(arrays), dtype)


def _join_numbers(items: list[Any], dtype: np.dtype | None) -> np.ndarray:
    """Python's numbers as int64 or float32; NumPy's scalars keep their type."""
    rows = _numeric(items)
    if not items:
        return rows.astype(dtypes.INT64 if dtype is None else dtype)
    if rows.dtype.kind in "bi" or type(items[0]) is float:
        return (
            convert_array(rows, dtypes.FLOAT32)
            if dtypes.is_float(rows.dtype) and not dtype
            else rows
        )
    kinds = set(map(type, items))
    if kinds <= {int, bool}:  # NumPy turns to uint64 or float64 for those beyond int64
        if dtype is not None and dtypes.is_float(dtype):
            return rows
        if dtype != np.uint64 or min(items) < 0:
            raise DTypeError(
                f"tensor: the value {max(items)} cannot be held as {dtype or dtypes.INT64}.",
                fix="give a floating-point dtype, or 'uint64' if no value is negative.",
            )
        return np.array(items, dtype)
    if dtype is not None or not dtypes.is_float(rows.dtype):
        return rows
    typed = {
        x.dtype
        for x in items
        if isinstance(getattr(x, "dtype", None), np.dtype) and dtypes.is_float(x.dtype)
    }
    is_python = float in kinds or not typed
    return convert_array(rows, dtypes.FLOAT32 if is_python else np.result_type(*typed))


def too_flat(depth: int) -> LoDError:
    """The error for data that is nested less deeply than `depth` LoD levels need."""
    return LoDError(
        f"tensor: the data is not nested deep enough for {plural(depth, 'LoD level')}.",
        fix="a batch of one sequence is [sequence]; for packed rows, give lengths=.",
    )


def _from_lists(
    data: Any, dtype: np.dtype | None, lod_depth: int | None, prefer_dense: bool
) -> tuple[np.ndarray, LoD | None]:
    lengths, items, are_arrays = _unnest(data)
    if are_arrays:
        rows, natural = _join_arrays(items), len(lengths)
    else:
        rows = _join_numbers(items, dtype)
        is_float = dtypes.is_float(rows.dtype if dtype is None else dtype)
        natural = 0 if is_float and items else len(lengths)
    ragged = max((n + 1 for n, level in enumerate(lengths) if len(set(level)) > 1), default=0)
    depth = max(ragged, 0 if prefer_dense else natural) if lod_depth is None else lod_depth
    if depth < ragged:
        raise LoDError(
            f"tensor: the lists at depth {ragged} differ in length ({brief(lengths[ragged - 1])}), "
            f"so they need {plural(ragged, 'LoD level')}, not {depth}.",
            fix="make their lengths equal, or take them as sequences: lodflow.tensor(data).",
        )
    if depth > len(lengths) and not len(rows) and not are_arrays:
        lengths += [[] for _ in range(depth - len(lengths))]
    count = sum(lengths[depth - 1]) if 0 < depth <= len(lengths) else len(data)
    inner = [level[0] for level in lengths[depth:]]
    rows = rows.reshape(count, *inner, *rows.shape[1:]) if inner else rows
    return _axes_as_levels(rows, lengths[:depth], depth)


def _axes_as_levels(
    rows: np.ndarray, lengths: list[Any], depth: int
) -> tuple[np.ndarray, LoD | None]:
    """Turn leading axes into LoD levels of equal lengths, until there are `depth` levels."""
    if rows.ndim <= depth - len(lengths) > 0:
        raise too_flat(depth)
    while len(lengths) < depth:
        lengths = [*lengths, np.full(rows.shape[0], rows.shape[1])]
        rows = rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])
    return rows, LoD.from_lengths(lengths) if depth else None


def parse(
    data: Any, dtype: np.dtype | None = None, lod_depth: int | None = None, dense: bool = False
) -> Tensor:
    """A tensor that may share memory with `data`. With `dense`, only ragged lists get a LoD."""
    if is_list(data):
        rows, lod = _from_lists(data, dtype, lod_depth, dense)
    elif isinstance(data, np.ndarray) and data.dtype == object and data.ndim:
        return parse(data.tolist(), dtype, lod_depth, dense)
    elif (importer := importer_of(data)) is not None:
        with override(builder=None):
            x = importer(data)
        result = Tensor.wrap(convert_array(np.asarray(x), dtype or x.dtype), x.lod)
        if type(x.node) is Cut:
            mark_cut(result, x.node)
        return result
    else:
        rows = _join_numbers([data], dtype).reshape(()) if type(data) is int else _numeric(data)
        if type(data) is float and dtype is None:
            dtype = dtypes.FLOAT32
        rows, lod = _axes_as_levels(rows, [], lod_depth or 0)
    return Tensor.wrap(rows if dtype is None else convert_array(rows, dtype), lod)
