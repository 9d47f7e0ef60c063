"""Make one value of a batch's rows: stacked, packed with a LoD, or padded."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lodflow_core.base import shorten, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError
from lodflow_datasets.arguments import column_places
from lodflow_datasets.columns import TEXT_TYPES, ColumnType, Packed, flatten
from lodflow_datasets.values import (
    Array,
    UnfitValueError,
    as_value,
    axis_lengths,
    cast_value,
    lod_of,
    nested,
    text_array,
)


def _typed_text(array: Array, element: str) -> Array:
    if element not in TEXT_TYPES:
        return array
    return text_array(array.ravel().tolist(), element).reshape(array.shape)


def collate(values: Sequence[Any], column: ColumnType, depth: int) -> Any:
    """Join values that `column` admitted. Their first `depth` axes become LoD levels."""
    element, shape = column.element or "float64", column.shape[depth:]
    elements = _typed_text(flatten(values, element), element)
    if depth == 0:
        return elements.reshape(len(values), *shape)
    if depth == 1:
        levels = [np.array([len(value) for value in values], np.int64)]
    else:
        of_rows = [axis_lengths(value, depth) for value in values]
        levels = [np.concatenate(level).astype(np.int64) for level in zip(*of_rows, strict=True)]
    return nested(elements.reshape(int(levels[-1].sum()), *shape), levels)


def collate_packed(packed: Packed, start: int, stop: int, depth: int) -> Any:
    """`collate` for some rows of a Packed without LoDs, with no Python loop over them."""
    shapes = packed.shapes[start:stop]
    elements = packed.elements(packed.offsets[start], packed.offsets[stop])
    shape = shapes[0, depth:].tolist()
    if depth == 0:
        return elements.reshape(stop - start, *shape)
    levels = [shapes[:, 0]]
    for axis in range(1, depth):
        levels.append(np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
    if not shape:
        return nested(elements, levels)
    return nested(elements.reshape(int(levels[-1].sum()), *shape), levels)


class Pad(NamedTuple):
    """How to pad a column. None, for the shape or one axis of it, means the batch's longest."""

    shape: tuple[int | None, ...] | None = None
    value: Any = None
    max_length: int | None = None  # the size of axis 0, whatever the rank; cuts without a warning


def parse_pad_info(pad_info: Any, columns: Sequence[str]) -> dict[str, Pad]:
    """Read MindSpore's `{column: (shape, value)}`. Nothing named means every column."""
    fix = "write pad_info={'ids': (None, 0)}, or {'ids': ([128], 0)} for a fixed shape."
    if pad_info is not None and not isinstance(pad_info, Mapping):
        raise ArgumentTypeError(f"pad_info is {shorten(pad_info)}, not a dict.", fix=fix)
    pads = {}
    for name, entry in (pad_info or dict.fromkeys(columns)).items():
        column_places("pad_info", name, columns)
        entry = (None, None) if entry is None else entry
        is_pair = isinstance(entry, list | tuple) and len(entry) == 2
        if not is_pair or not isinstance(entry[0], list | tuple | None):
            raise ArgumentError(f"pad_info[{name!r}] is not a pair (shape, value).", fix=fix)
        shape = entry[0] and tuple(
            None if size in (None, -1) else whole_number("pad_info", "a size", size)
            for size in entry[0]
        )
        pads[name] = Pad(None if shape is None else tuple(shape), entry[1])
    return pads


def _filler(given: Any, element: str) -> Any:
    if element in TEXT_TYPES:
        text = given or ""
        if isinstance(text, str) and element == "bytes":
            text = text.encode()
        if type(text).__name__ != element:
            raise UnfitValueError(f"the pad value {shorten(given)} is not {element}")
        return text
    value = as_value(0 if given is None else given)
    if value.ndim:
        raise UnfitValueError(f"the pad value {shorten(given)} is not a single number")
    try:
        return cast_value(value, np.dtype(element))
    except UnfitValueError:
        raise UnfitValueError(f"the pad value {shorten(given)} does not fit {element}") from None


def _without_lod(value: Any, filler: Any, dtype: Any) -> Array:
    lod, rows = lod_of(value), np.asarray(value)
    for level in reversed(range(lod.depth) if lod is not None else ()):
        lengths = value.lod.lengths(level)
        longest = int(lengths.max(initial=0))
        padded = np.full((len(lengths), longest, *rows.shape[1:]), filler, dtype)
        padded[np.arange(longest) < lengths[:, None]] = rows
        rows = padded
    return rows


def pad(values: Sequence[Any], column: ColumnType, how: Pad) -> tuple[Array, bool]:
    """Stack values that `column` admitted, padded alike. Also tell whether one was cut."""
    element, rank = column.element or "float64", len(column.shape)
    if how.shape is not None and len(how.shape) != rank:
        raise UnfitValueError(f"pad_info's shape has rank {len(how.shape)}, the rows rank {rank}")
    if rank == 0:
        return collate(values, column, 0), False
    filler, dtype = _filler(how.value, element), object if element in TEXT_TYPES else element
    values = [_without_lod(value, filler, dtype) for value in values]
    longest = np.max([value.shape for value in values], axis=0).tolist()
    wanted = how.shape or (how.max_length, *[None] * (rank - 1))
    shape = [most if size is None else size for most, size in zip(longest, wanted, strict=True)]
    batch = np.full((len(values), *shape), filler, dtype)
    for row, value in zip(batch, values, strict=True):
        region = tuple(map(slice, map(min, value.shape, shape)))
        row[region] = value[region]
    is_cut = math.prod(map(min, longest, shape)) < math.prod(longest)
    return _typed_text(batch, element), is_cut and how.max_length is None
