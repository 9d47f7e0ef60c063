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

from lodflow_core.errors import DataError, LodflowError
from lodflow_core.lod import Index, offsets_of
from lodflow_datasets.arguments import column_list, listed
from lodflow_datasets.columns import ColumnType, Packed
from lodflow_datasets.formats.arrow_columns import SHAPED_FIELDS
from lodflow_datasets.formats.files import damaged, first_bytes, map_file
from lodflow_datasets.formats.parquet_seal import check_parquet_seal
from lodflow_datasets.formats.record_reader import ARROW_ERRORS, ARROW_MAGIC
from lodflow_datasets.pipeline.node import Node, Run
from lodflow_datasets.values import MAX_RANK, Row, UnfitValueError, from_levels

PARQUET_MAGIC = b"PAR1"
_ROWS_AT_ONCE = 1024
_LEAVE_OUT = "leave the column out with columns_list= (--columns)"
_TEXT_NAMES = {"str": ("string",), "bytes": ("binary", "fixed_size_binary")}
_TYPES = pa.types
_LIST_KINDS = (_TYPES.is_list, _TYPES.is_large_list, _TYPES.is_fixed_size_list)


class _NullError(Exception):
    """Holds the position of the first null."""


def _packed(array: Any) -> Packed:
    """Convert an array of scalars, of lists of them, or of our structs."""
    if array.null_count:
        raise _NullError(int(np.argmax(array.is_null().to_numpy(zero_copy_only=False))))
    kind = array.type
    if _TYPES.is_dictionary(kind):
        return _packed(array.dictionary_decode())
    if _TYPES.is_struct(kind) and [field.name for field in kind] in (
        SHAPED_FIELDS,
        SHAPED_FIELDS[:2],
    ):
        data, shapes, *lengths = map(_packed, array.flatten())
        ranks = set(np.diff(shapes.offsets).tolist())
        if len(ranks) == 1 and 0 < min(ranks) <= MAX_RANK and shapes.values.dtype.kind == "i":
            data.shapes = shapes.values.astype(np.int64).reshape(len(data), -1)
            data.lengths = lengths[0] if lengths and lengths[0].element == "int64" else None
            if data.is_consistent():
                return data
        raise UnfitValueError("a shape does not fit its values")
    if _is_list(kind):
        offsets = offsets_of(array.value_lengths().to_numpy())
        with _nulls_by_row(offsets):
            inner = _packed(array.flatten())
        if inner.shapes.shape[1] == 0:
            return Packed.of_vectors(inner.element, inner.values, offsets)
    for element in ("str", "bytes"):
        if str(kind).removeprefix("large_").startswith(_TEXT_NAMES[element]):
            return Packed.of_scalars(element, np.fromiter(array.to_pylist(), object, len(array)))
    if _TYPES.is_integer(kind) or _TYPES.is_floating(kind) or _TYPES.is_boolean(kind):
        values = array.to_numpy(zero_copy_only=False)
        return Packed.of_scalars(values.dtype.name, values)
    if _TYPES.is_null(kind):  # the type of lists that are all empty
        return Packed.of_scalars("float64", np.empty(0))
    raise UnfitValueError(f"no tensor can hold Arrow's type {kind}", f"{_LEAVE_OUT}.")


def _is_list(kind: Any) -> bool:
    return any(test(kind) for test in _LIST_KINDS)


@contextlib.contextmanager
def _nulls_by_row(offsets: Index) -> Iterator[None]:
    try:
        yield
    except _NullError as null:
        raise _NullError(int(np.searchsorted(offsets, null.args[0], side="right")) - 1) from None


def _values(array: Any) -> list[Any]:
    """Return each row's value. Lists of lists are arrays where rectangular, else have a LoD."""
    if isinstance(array.type, pa.FixedShapeTensorType) and not array.null_count:
        return list(np.array(array.to_numpy_ndarray(), order="C"))
    if isinstance(array, pa.ExtensionArray):
        return _values(array.storage)
    levels: list[Index] = []
    bounds = [np.arange(len(array) + 1)]  # at each level, where each row's lists start
    while _is_list(array.type) and _is_list(array.type.value_type) and not array.null_count:
        if len(levels) + 2 > MAX_RANK:
            raise UnfitValueError(f"the lists are nested more than {MAX_RANK} deep")
        levels.append(array.value_lengths().to_numpy())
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
    if len(width) == 1:  # a row with no lists says nothing of their width, so the others do
        values = [v if len(v) else v.reshape(*v.shape[:-1], width[0]) for v in values]
    return values


def _axis_sizes(array: Any) -> list[set[int]]:
    """For each axis of a column's rows, the sizes that it has."""
    if isinstance(array, pa.ExtensionArray):
        return [] if isinstance(array.type, pa.FixedShapeTensorType) else _axis_sizes(array.storage)
    if _TYPES.is_struct(array.type) and array.type.get_field_index("shape") >= 0:
        shapes = array.field("shape").to_pylist()
        return [set(axis) for axis in zip(*filter(None, shapes), strict=False)]
    if _is_list(array.type):
        return [set(array.value_lengths().unique().to_pylist()), *_axis_sizes(array.flatten())]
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
        self.columns = column_list(str(paths[0]), self._names(paths[0]))

    def _open(self, path: Path) -> Any:
        start, buffer = first_bytes(path, 6), pa.py_buffer(map_file(path))
        if start.startswith(PARQUET_MAGIC):
            import pyarrow.parquet  # slow to import, and most runs never need it

            return pyarrow.parquet.ParquetFile(buffer, page_checksum_verification=True)
        return pa.ipc.open_file(buffer) if start == ARROW_MAGIC else pa.ipc.open_stream(buffer)

    def _names(self, path: Path) -> list[str]:
        with _reading(path):
            file = self._open(path)
            return list(getattr(file, "schema_arrow", file.schema).names)

    def _batches(self, path: Path, columns: Sequence[str]) -> Iterator[Any]:
        if missing := set(self.columns) - set(self._names(path)):
            raise DataError(f"{path} lacks the columns {listed(sorted(missing))}.")
        with _reading(path):
            file = self._open(path)
            if hasattr(file, "iter_batches"):
                file = file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
            elif hasattr(file, "get_batch"):
                file = map(file.get_batch, range(file.num_record_batches))
            for batch in file:
                batch.validate(full=True)
                for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                    yield batch.slice(start, _ROWS_AT_ONCE)

    @cached_property
    def _sizes(self) -> list[int]:
        return [self._size_of(path) for path in self.paths]

    def _size_of(self, path: Path) -> int:
        with _reading(path):
            file = self._open(path)
            if hasattr(file, "iter_batches"):
                return int(file.metadata.num_rows)
        return sum(batch.num_rows for batch in self._batches(path, self.columns))

    def size(self) -> int:
        return sum(self._sizes)

    def depths(self) -> dict[str, int]:
        return self._depths

    @cached_property
    def _depths(self) -> dict[str, int]:
        """Go through the lengths of each column's lists, until none could vary any deeper."""
        sizes: dict[str, list[set[int]]] = {name: [] for name in self.columns}
        undecided = list(self.columns)
        # Damage is reported with its row, after the rows before it.
        with contextlib.suppress(DataError, TypeError, *ARROW_ERRORS):
            for path in self.paths:
                for batch in self._batches(path, undecided) if undecided else ():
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
            for batch in self._batches(path, self.columns) if start < size else ():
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
            unfit = UnfitValueError("the value is or holds null", f"fill it in, or {_LEAVE_OUT}.")
            raise unfit.at(f"{path}, row {first + null.args[0]}", name) from None
        except UnfitValueError as unfit:
            raise unfit.at(str(path), name) from None
