"""The values that a row holds: arrays, arrays with a LoD, text and bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lodflow_core.base import shorten
from lodflow_core.errors import DataError
from lodflow_core.lod import LoD, offsets_of
from lodflow_core.tensor import Tensor

Array = NDArray[Any]
Row = tuple[Any, ...]  # an Array, a LoDArray or Bytes for each column

MAX_RANK = 32
_AS_TEXT = "keep the number as a string, or make it a float if it may be rounded."
_EMPTY_LIST = np.dtype(np.float64, metadata={"from": "[]"})  # equal to float64, but marked


class UnfitValueError(Exception):
    """A value does not fit its column. The caller that knows the row converts this with `at`."""

    def __init__(self, reason: str, fix: str | None = None, *details: str) -> None:
        super().__init__(reason, fix)
        self.reason, self.fix, self.details = reason, fix, details

    def at(self, place: str, column: str) -> DataError:
        return DataError(f"{place}, column {column!r}: {self.reason}.", *self.details, fix=self.fix)


class InexactIntegerError(UnfitValueError):
    """An integer would be rounded, or fits no integer type."""


class Bytes(np.bytes_):  # type: ignore[misc]
    """A bytes scalar that keeps its exact length; NumPy's own drops zeros at the end."""

    def _exact(self, *_: Any, **__: Any) -> Any:
        return bytes(self)

    item = tobytes = tolist = _exact

    def numpy(self) -> Bytes:
        return self

    asnumpy = numpy

    def __reduce__(self) -> tuple[Any, ...]:
        return Bytes, (bytes(self),)

    def __deepcopy__(self, _: Any) -> Bytes:
        return self

    def __repr__(self) -> str:
        return repr(bytes(self))

    __str__ = __repr__


class LoDArray(np.ndarray[Any, Any]):
    """Packed rows as a NumPy array, with their offsets in `.lod`.

    Elementwise arithmetic, `astype` and `copy` keep the LoD. Other results have none.
    """

    lod: Any = None  # a LoD, or None on a view or a slice

    def __new__(cls, rows: Any, lod: LoD) -> LoDArray:
        array = np.asarray(rows).view(cls)
        if not isinstance(lod, LoD) or array.shape[:1] != (lod.rows,):
            raise DataError(f"LoDArray: {lod!r} does not describe rows of shape {array.shape}.")
        array.lod = lod
        return array

    def _like(self, result: Any) -> Any:
        return np.asarray(result) if self.lod is None else LoDArray(result, self.lod)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        array = np.asarray(array)
        is_elementwise = context is not None and context[0].signature is None
        if is_elementwise and array.ndim == self.ndim and array.shape[:1] == self.shape[:1]:
            return self._like(array)
        return array[()] if return_scalar else array

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return self._like(np.asarray(self).astype(*args, **kwargs))

    def copy(self, order: Any = "C") -> Any:
        return self._like(np.asarray(self).copy(order))

    def numpy(self) -> Array:
        return np.asarray(self)

    asnumpy = numpy

    def __deepcopy__(self, _: Any) -> Any:
        return self.copy()

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        plain = np.asarray(self)
        return (np.asarray, (plain,)) if self.lod is None else (LoDArray, (plain, self.lod))


class TextTensor:
    """Strings or bytes, with the reading methods of a Tensor, which holds only numbers."""

    def __init__(self, array: Array, lod: LoD | None = None) -> None:
        self._array, self.lod = array, lod
        self.shape, self.dtype = array.shape, array.dtype

    def numpy(self) -> Array:
        return self._array

    asnumpy = numpy

    def tolist(self) -> Any:
        return to_nested_lists(self._array if self.lod is None else LoDArray(self._array, self.lod))

    def item(self) -> Any:
        return self._array.item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._array)

    def __getitem__(self, index: Any) -> Any:
        return self._array[index]

    def __str__(self) -> str:
        return str(self._array)

    def __repr__(self) -> str:
        lod = "" if self.lod is None else f", lod={self.lod!r}"
        return f"TextTensor({self._array.tolist()!r}{lod})"


def lod_of(value: Any) -> LoD | None:
    return value.lod if type(value) is LoDArray else None


def to_tensor(value: Any) -> Any:
    if isinstance(value, Bytes):
        return value
    wrap = Tensor.wrap if value.dtype.kind in "biuf" else TextTensor
    return wrap(np.asarray(value), lod_of(value))


def text_array(items: Sequence[Any], kind: str) -> Array:
    """Return `items` as NumPy's fixed-width text, or as objects where that would cut one."""
    zero = "\0" if kind == "str" else b"\0"
    if not any(item.endswith(zero) for item in items):
        return np.array(list(items), dtype=kind)
    array = np.empty(len(items), object)
    array[:] = items
    return array


def text_scalar(item: str | bytes) -> Any:
    if isinstance(item, bytes):
        return Bytes(item)
    return np.array(item, dtype=object if item.endswith("\0") else None)


_NAMES: dict[Any, str] = {np.dtype(code): np.dtype(code).name for code in "?bBhHiIlLqQefd"}
ELEMENT_TYPES = frozenset({*_NAMES.values(), "str", "bytes"})


def element_type(value: Any) -> str:
    """Return a NumPy type's name, "str" or "bytes"."""
    name = _NAMES.get(value.dtype)
    if name is not None:
        return name
    kind = value.dtype.kind
    return "bytes" if kind == "S" or (kind == "O" and isinstance(value.flat[0], bytes)) else "str"


def is_untyped(value: Any) -> bool:
    """Whether this equals `np.array([])`, which tells neither the column's type nor its rank."""
    return value.shape == (0,) and value.dtype == np.float64 and lod_of(value) is None


def was_empty_list(value: Any) -> bool:
    """Whether the user gave `[]` itself, rather than an empty float64 array."""
    return is_untyped(value) and value.dtype.metadata == _EMPTY_LIST.metadata


def rank_of(value: Any) -> int:
    """The number of axes, counting each LoD level as one."""
    lod = lod_of(value)
    return value.ndim if lod is None else value.ndim + lod.depth


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape, with -1 for each axis whose length varies inside the value."""
    lod = lod_of(value)
    if lod is None:
        return value.shape
    return (lod.count(0), *[-1] * lod.depth, *value.shape[1:])


def axis_lengths(value: Any, depth: int) -> list[Any]:
    """For each of the first `depth` axes, the lengths of the sequences along it."""
    lod = lod_of(value)
    if lod is None:
        levels, count, sizes = [], 1, value.shape[:depth]
    else:
        levels = [[lod.count(0)], *(lod.lengths(level) for level in range(lod.depth))]
        count, sizes = lod.rows, value.shape[1 : depth - lod.depth]
    for size in sizes:
        levels.append([size] * count)
        count *= size
    return levels


def nested(rows: Array, lengths: Sequence[Any]) -> LoDArray:
    """Give `rows` the LoD of these lengths, which must already fit together."""
    array = rows.view(LoDArray)
    array.lod = LoD._trusted([offsets_of(level) for level in lengths], None)
    return array


def to_nested_lists(value: Any) -> Any:
    items, lod = value.tolist(), lod_of(value)
    for offsets in reversed(lod.tolist() if lod is not None else []):
        items = [items[start:end] for start, end in pairwise(offsets)]
    return items


def as_value(given: Any) -> Any:
    """Return a copy of a user's object as a row's value, so that the user may reuse theirs."""
    if type(given) is np.ndarray and given.dtype in _NAMES:
        return given.copy()
    if isinstance(given, str | bytes | bytearray):
        return text_scalar(bytes(given) if isinstance(given, bytearray) else given)
    if isinstance(given, list | tuple):
        return _from_lists(given) if given else np.empty(0, _EMPTY_LIST)
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        raise UnfitValueError("the array has masked elements", "fill them in with .filled().")
    value = _from_array(np.array(np.asarray(given)), given)
    lod = getattr(given, "lod", None)
    return LoDArray(value, lod) if isinstance(lod, LoD) else value


def _from_array(array: Array, given: Any) -> Any:
    kind = array.dtype.kind
    if array.dtype.newbyteorder("=") in _NAMES if kind in "biuf" else kind == "U":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if kind == "S":
        return array if array.ndim else Bytes(array.item())
    if kind in "OT" and isinstance(given, np.ndarray | TextTensor):
        return as_value(array.tolist())
    described = f"{array.dtype} data" if kind != "O" else shorten(given)
    if isinstance(given, int):
        raise InexactIntegerError(f"{described} does not fit in 64 bits", _AS_TEXT)
    raise UnfitValueError(
        f"{described} is not a real number, a string, bytes or an array of them",
        "convert it, or give each of its parts a column.",
    )


def _from_lists(given: Sequence[Any]) -> Any:
    """Read nested lists: an array if they are rectangular, otherwise packed rows with a LoD."""
    items = given
    lengths: list[list[int]] = []
    while True:
        kinds = set(map(type, items))
        if kinds <= {list, tuple} and kinds:
            is_nested = [True]
        elif kinds <= {int, float, bool, str, bytes}:
            break
        else:
            items = [item if isinstance(item, list | tuple) else _plain(item) for item in items]
            is_nested = [isinstance(item, list | tuple) or item.ndim > 0 for item in items]
            if not any(is_nested):
                break
        if not all(is_nested):
            raise UnfitValueError(f"{shorten(given)} mixes lists and single values")
        if len(lengths) + 1 >= MAX_RANK:
            raise UnfitValueError(f"the lists are nested more than {MAX_RANK} deep")
        lengths.append([len(item) for item in items])
        if all(type(item) is np.ndarray and item.dtype in _NAMES for item in items):
            typed = [item for item in items if not is_untyped(item)] or items
            if len({item.shape[1:] for item in typed}) == 1:
                rows = np.concatenate(typed)
                # NumPy joins int64 with floats, or with uint64, as floats.
                for item in typed if rows.dtype.kind == "f" else ():
                    check_exact(item.ravel().tolist() if item.dtype.kind in "iu" else ())
                return from_levels(rows, len(given), lengths)
        items = [part for item in items for part in item]
    return from_levels(_from_scalars(items, given), len(given), lengths)


def _plain(item: Any) -> Any:
    value = as_value(item)
    return value if lod_of(value) is None else to_nested_lists(value)


def _from_scalars(items: Sequence[Any], given: Any) -> Array:
    plain = [item.item() if hasattr(item, "item") else item for item in items]
    kinds = set(map(type, plain))
    if kinds & {str, bytes}:
        if len(kinds) > 1:
            raise UnfitValueError(f"{shorten(given)} mixes text with other values")
        return text_array(plain, kinds.pop().__name__)
    array = np.array(items)
    if array.dtype.kind == "O" or (kinds == {int} and array.dtype.kind == "f"):
        for dtype in (np.int64, np.uint64) if kinds == {int} else ():
            if np.iinfo(dtype).min <= min(plain) and max(plain) <= np.iinfo(dtype).max:
                return np.array(plain, dtype)
        raise InexactIntegerError(
            f"{shorten(given)} holds a number that does not fit in 64 bits", _AS_TEXT
        )
    if int in kinds and array.dtype.kind == "f":
        check_exact(plain)
    return array


def check_exact(numbers: Iterable[Any]) -> None:
    """Refuse an integer that float64 would round."""
    for number in numbers:
        if type(number) is int and float(number) != number:
            raise InexactIntegerError(
                f"{number} would be rounded to {int(float(number))}, because it stands among "
                "floats or missing values",
                _AS_TEXT,
            )


def from_levels(rows: Array, count: int, lengths: Sequence[Any]) -> Any:
    """Shape `rows` as `count` nested sequences; only the axes that vary go into a LoD."""
    lengths = list(lengths)
    sizes: list[int] = []
    while lengths and len(set(lengths[-1])) <= 1:
        level = lengths.pop()
        sizes.insert(0, int(level[0]) if len(level) else 0)
    if not lengths:
        return rows.reshape(count, *sizes, *rows.shape[1:])
    return nested(rows.reshape(int(np.sum(lengths[-1])), *sizes, *rows.shape[1:]), lengths)


def as_row(given: Sequence[Any], columns: Sequence[str], row_label: str, number: int) -> Row:
    """Convert one object for each column. `row_label` and `number` name the row in an error."""
    row = []
    try:
        for item in given:
            row.append(as_value(item))
    except UnfitValueError as unfit:
        name = columns[len(row)] if len(row) < len(columns) else str(len(row))
        raise unfit.at(f"{row_label} {number}", name) from None
    return tuple(row)


def cast_value(value: Any, dtype: np.dtype[Any]) -> Any:
    """Change a value's type. Floats may be rounded; anything else that is lost is an error."""
    if value.dtype == dtype:
        return value
    if dtype.kind in "US":
        if value.size == 0 or element_type(value) == dtype.name.rstrip("0123456789"):
            return value if value.size else value.astype(dtype)
    elif value.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            result = value.astype(dtype)
        if dtype.kind == "f":
            is_kept = np.array_equal(np.isfinite(result), np.isfinite(value))
        else:
            is_kept = np.array_equal(result, value)
        if is_kept:
            return result
    raise UnfitValueError(f"{shorten(value.tolist())} does not fit the column's type, {dtype.name}")
