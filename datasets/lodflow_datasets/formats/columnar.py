"""The step that reads Parquet files, and Arrow files that other programs wrote."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lodflow_core.base import listed
from lodflow_core.errors import DataError, LodflowError
from lodflow_core.files import damaged, first_bytes, map_file
from lodflow_core.lod import Index, offsets_of
from lodflow_datasets.arguments import column_list
from lodflow_datasets.columns import ColumnType, Packed
from lodflow_datasets.formats.arrow_columns import SHAPED_FIELDS
from lodflow_datasets.formats.parquet_seal import check_parquet_seal
from lodflow_datasets.formats.record_reader import ARROW_ERRORS, ARROW_MAGIC
from lodflow_datasets.formats.text_rows import LEAVE_OUT
from lodflow_datasets.pipeline.node import Node, Run
from lodflow_datasets.values import MAX_RANK, Row, UnfitValueError, from_levels

PARQUET_MAGIC = b"PAR1"
_ROWS_AT_ONCE = 1024
_TEXT_NAMES = {"str": ("string",), "bytes": ("binary", "fixed_size_binary")}
_TYPES = pa.types
_LIST_KINDS = (
    _TYPES.is_list,
    _TYPES.is_large_list,
    _TYPES.is_fixed_size_list,
    _TYPES.is_list_view,
    _TYPES.is_large_list_view,
)
_KeyPath = tuple[str, ...]  # a column's name, then the fields of the structs inside it


class _NullError(Exception):
    """Holds the position of the first null."""


def _packed(array: Any) -> Packed:
    """Convert an array of scalars, of lists of them, or of our structs.

    A null is NaN, empty text or an empty list, in the types that have one.
    """
    kind = array.type
    if _TYPES.is_dictionary(kind):
        return _packed(array.dictionary_decode())
    for element, empty in (("str", ""), ("bytes", b"")):
        if str(kind).removeprefix("large_").startswith(_TEXT_NAMES[element]):
            items = (empty if item is None else item for item in array.to_pylist())
            return Packed.of_scalars(element, np.fromiter(items, object, len(array)))
    if _TYPES.is_null(kind):  # also the type of lists that are all empty
        return Packed.of_scalars("float64", np.full(len(array), np.nan))
    if not (_TYPES.is_floating(kind) or _is_list(kind)):
        _refuse_nulls(array)
    if _is_shaped(kind):
        data, shapes, *lengths = map(_packed, array.flatten())
        ranks = set(np.diff(shapes.offsets).tolist())
        if len(ranks) == 1 and 0 < min(ranks) <= MAX_RANK and shapes.values.dtype.kind == "i":
            data.shapes = shapes.values.astype(np.int64).reshape(len(data), -1)
            data.lengths = lengths[0] if lengths and lengths[0].element == "int64" else None
            if data.is_consistent():
                return data
        raise UnfitValueError("a shape does not fit its values")
    if _is_list(kind):
        offsets = offsets_of(_lengths(array))
        with _nulls_by_row(offsets):
            inner = _packed(array.flatten())
        if inner.shapes.shape[1] == 0:
            return Packed.of_vectors(inner.element, inner.values, offsets)
    if _TYPES.is_integer(kind) or _TYPES.is_floating(kind) or _TYPES.is_boolean(kind):
        values = array.to_numpy(zero_copy_only=False)
        return Packed.of_scalars(values.dtype.name, values)
    raise UnfitValueError(f"no tensor can hold Arrow's type {kind}", f"{LEAVE_OUT}.")


def _is_list(kind: Any) -> bool:
    return any(test(kind) for test in _LIST_KINDS)


def _is_shaped(kind: Any) -> bool:
    """Whether this is the struct in which we store arrays of two or more axes."""
    if not _TYPES.is_struct(kind):
        return False
    is_named_so = [field.name for field in kind] in (SHAPED_FIELDS, SHAPED_FIELDS[:2])
    return is_named_so and all(_is_list(field.type) for field in kind)


def _refuse_nulls(array: Any) -> None:
    if array.null_count:
        raise _NullError(int(np.argmax(array.is_null().to_numpy(zero_copy_only=False))))


def _lengths(array: Any) -> Index:
    if _TYPES.is_fixed_size_list(array.type):
        _refuse_nulls(array)
    lengths: Index = array.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    return lengths


def _key_paths(kind: Any, keys: _KeyPath) -> list[_KeyPath]:
    """The paths of a field's leaves, each of which becomes a column."""
    inner = kind
    while _is_list(inner):
        inner = inner.value_type
    if not _TYPES.is_struct(inner) or _is_shaped(inner) or not inner.num_fields:
        return [keys]
    return [found for field in inner for found in _key_paths(field.type, (*keys, field.name))]


def _follow(array: Any, keys: _KeyPath) -> Any:
    """The field at the end of `keys`. Lists of structs give lists of that field."""
    if not keys:
        return array
    if _is_list(array.type):
        offsets = offsets_of(array.value_lengths().fill_null(0).to_numpy())
        return pa.LargeListArray.from_arrays(offsets, _follow(array.flatten(), keys))
    return _follow(array.flatten()[array.type.get_field_index(keys[0])], keys[1:])


@contextlib.contextmanager
def _nulls_by_row(offsets: Index) -> Iterator[None]:
    try:
        yield
    except _NullError as null:
        raise _NullError(int(np.searchsorted(offsets, null.args[0], side="right")) - 1) from None


def _values(array: Any) -> list[Any]:
    """Return each row's value. Lists of lists are arrays where rectangular, else have a LoD."""
    if isinstance(array, pa.ExtensionArray):
        rows = _values(array.storage)
        if isinstance(array.type, pa.FixedShapeTensorType):
            # Arrow's own to_numpy_ndarray gets the strides of some permutations wrong.
            rows = [row.reshape(array.type.shape) for row in rows]
        order = getattr(array.type, "permutation", None)
        return [row.transpose(order).copy() for row in rows] if order else rows
    levels: list[Index] = []
    bounds = [np.arange(len(array) + 1)]  # at each level, where each row's lists start
    while _is_list(array.type) and _is_list(array.type.value_type):
        if len(levels) + 2 > MAX_RANK:
            raise UnfitValueError(f"the lists are nested more than {MAX_RANK} deep")
        with _nulls_by_row(bounds[-1]):
            levels.append(_lengths(array))
        bounds.append(offsets_of(levels[-1])[bounds[-1]])
        array = array.flatten()
    with _nulls_by_row(bounds[-1]):
        packed = _packed(array)
    if not levels:
        return list(packed)
    levels.append(np.diff(packed.offsets))
    values = []
    for row, (start, stop) in enumerate(pairwise(packed.offsets[bounds[-1]].tolist())):
        lengths = [n[at[row] : at[row + 1]] for n, at in zip(levels, bounds, strict=True)][1:]
        values.append(from_levels(packed.elements(start, stop), int(levels[0][row]), lengths))
    width = np.unique(levels[-1])
    if len(width) == 1:  # give empty rows the width that the other rows have
        values = [v if len(v) else v.reshape(*v.shape[:-1], width[0]) for v in values]
    return values


def _axis_sizes(array: Any) -> list[set[int]]:
    """For each axis of a column's rows, the sizes that it has."""
    if isinstance(array, pa.ExtensionArray):
        return [] if isinstance(array.type, pa.FixedShapeTensorType) else _axis_sizes(array.storage)
    if _is_shaped(array.type):
        shapes = array.field("shape").to_pylist()
        return [set(axis) for axis in zip(*filter(None, shapes), strict=False)]
    if _is_list(array.type):
        sizes = array.value_lengths().fill_null(0).unique().to_pylist()
        return [set(sizes), *_axis_sizes(array.flatten())]
    return []


def _depth(axes: list[set[int]]) -> int:
    return ColumnType(None, tuple(-1 if len(s) > 1 or -1 in s else 0 for s in axes)).depth


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except LodflowError:
        raise
    except ARROW_ERRORS as error:
        raise damaged(path, " ".join(str(error).split())) from None


class ColumnarRows(Node):
    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(recipe=("columnar",))
        self.paths = paths
        for path in paths:
            if first_bytes(path, 4) == PARQUET_MAGIC:
                check_parquet_seal(path)
        key_paths = self._key_paths_in(paths[0])
        self.columns = column_list(str(paths[0]), [".".join(keys) for keys in key_paths])

    def _open(self, path: Path) -> Any:
        start, buffer = first_bytes(path, 6), pa.py_buffer(map_file(path))
        if start.startswith(PARQUET_MAGIC):
            import pyarrow.parquet  # slow to import, and most runs never need it

            return pyarrow.parquet.ParquetFile(buffer, page_checksum_verification=True)
        return pa.ipc.open_file(buffer) if start == ARROW_MAGIC else pa.ipc.open_stream(buffer)

    def schema(self, path: Path | None = None) -> Any:
        """Arrow's schema of a file, by default the first."""
        with _reading(path := path or self.paths[0]):
            file = self._open(path)
            return file.schema_arrow if hasattr(file, "schema_arrow") else file.schema

    def _key_paths_in(self, path: Path) -> list[_KeyPath]:
        return [keys for x in self.schema(path) for keys in _key_paths(x.type, (x.name,))]

    def _stored_batches(self, path: Path, fields: list[str] | None) -> Iterator[Any]:
        with _reading(path):
            file = self._open(path)
            if hasattr(file, "iter_batches"):
                file = file.iter_batches(_ROWS_AT_ONCE, columns=fields, use_threads=False)
            elif hasattr(file, "get_batch"):
                file = map(file.get_batch, range(file.num_record_batches))
            for batch in file:
                batch.validate(full=True)
                for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                    yield batch.slice(start, _ROWS_AT_ONCE)

    def whole_batches(self) -> Iterator[Any]:
        """Every file's batches, with all their fields as they are stored."""
        return (batch for path in self.paths for batch in self._stored_batches(path, None))

    def batches(self, path: Path, columns: Sequence[str]) -> Iterator[Any]:
        key_paths = {".".join(keys): keys for keys in self._key_paths_in(path)}
        if missing := set(self.columns) - set(key_paths):
            raise DataError(f"{path} lacks the columns {listed(sorted(missing))}.")
        chosen = {name: key_paths[name] for name in columns}
        tops = list(dict.fromkeys(keys[0] for keys in chosen.values()))
        with _reading(path):
            for part in self._stored_batches(path, tops):
                yield pa.record_batch(
                    {name: _follow(part[keys[0]], keys[1:]) for name, keys in chosen.items()}
                )

    @cached_property
    def _sizes(self) -> list[int]:
        return [self._size_of(path) for path in self.paths]

    def _size_of(self, path: Path) -> int:
        with _reading(path):
            file = self._open(path)
            if hasattr(file, "iter_batches"):
                # Some writers leave the footer's own total at 0.
                groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
                return sum(group.num_rows for group in groups)
        return sum(batch.num_rows for batch in self.batches(path, self.columns))

    def size(self) -> int:
        return sum(self._sizes)

    def depths(self) -> dict[str, int]:
        return self._depths

    @cached_property
    def _depths(self) -> dict[str, int]:
        """Scan the lengths of each column's lists, until every axis is known to vary."""
        sizes: dict[str, list[set[int]]] = {name: [] for name in self.columns}
        undecided = list(self.columns)
        # Damage is reported with its row, after the rows before it.
        with contextlib.suppress(DataError, TypeError, *ARROW_ERRORS):
            for path in self.paths:
                for batch in self.batches(path, undecided) if undecided else ():
                    for name in undecided:
                        found = _axis_sizes(batch[name])
                        axes = zip_longest(sizes[name], found, fillvalue=set[int]())
                        sizes[name] = [earlier | later for earlier, later in axes]
                    undecided = [n for n in undecided if _depth(sizes[n]) < len(sizes[n])]
                    if not undecided:
                        break
        return {name: _depth(axes) for name, axes in sizes.items()}

    def identity(self) -> object:
        return self._sizes

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        for path, size in zip(self.paths, self._sizes, strict=True):
            first = 0
            for batch in self.batches(path, self.columns) if start < size else ():
                if start < first + batch.num_rows:
                    columns = [self._column(batch, name, path, first) for name in self.columns]
                    yield from islice(zip(*columns, strict=True), max(0, start - first), None)
                first += batch.num_rows
            if start < size != first:
                raise damaged(path, f"it claims {size} rows, and holds {first}")
            start = max(0, start - size)

    def _column(self, batch: Any, name: str, path: Path, first: int) -> list[Any]:
        try:
            with _reading(path):
                return _values(batch.column(name))
        except _NullError as null:
            unfit = UnfitValueError(
                f"the value is or holds null, for which {batch[name].type} has no NaN",
                f"fill it in, or {LEAVE_OUT}.",
            )
            raise unfit.at(f"{path}, row {first + null.args[0]}", name) from None
        except UnfitValueError as unfit:
            raise unfit.at(str(path), name) from None
