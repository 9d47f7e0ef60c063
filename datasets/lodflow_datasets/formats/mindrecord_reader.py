"""Read MindRecord files. The header locates every row, so the SQLite index is not opened."""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentError, DataError
from lodflow_core.files import check_still_whole, damaged, map_file
from lodflow_core.lod import Index, offsets_of
from lodflow_datasets.columns import Block, ColumnType, Packed
from lodflow_datasets.formats.mindrecord_header import Header, Page
from lodflow_datasets.formats.mindrecord_layout import unpack_integers
from lodflow_datasets.pipeline.node import position_chunks
from lodflow_datasets.values import Array

_LENGTH = struct.Struct("<Q")
_RAW_TYPES = {"string": (str,), "int32": (int,), "int64": (int,)}


class MindRecordFile:
    def __init__(self, path: Path) -> None:
        self.path, self._map = path, map_file(path)
        self._bytes = np.frombuffer(self._map, np.uint8)
        self._header = header = Header(path, self._map)
        self.identity, self.set_id = header.identity, header.set_id
        self.types = {name: ColumnType(t.element, t.shape) for name, t in header.types.items()}
        self.data_bytes = sum(page.stop - page.start for page in header.pages)
        self.verify()
        self._find_records()
        self.counts = self._distinct_counts()

    def __getstate__(self) -> tuple[Path, dict[str, ColumnType]]:
        return self.path, self.types

    def __setstate__(self, state: tuple[Path, dict[str, ColumnType]]) -> None:
        MindRecordFile.__init__(self, state[0])
        self.types = state[1]

    def __len__(self) -> int:
        return len(self._blob_starts)

    def shard_paths(self) -> list[Path]:
        names = self._header.shard_names
        if len(names) == 1:
            return [self.path]
        if names[self._header.shard] != self.path.name:
            raise DataError(
                f"{self.path} is one of {len(names)} files, and was renamed from "
                f"{names[self._header.shard]!r}.",
                fix="give a list of the files to read.",
            )
        return [self.path.with_name(name) for name in names]

    def verify(self) -> int:
        checksums = self._header.checksums
        for number, (page, wanted) in enumerate(zip(self._header.pages, checksums, strict=False)):
            if zlib.crc32(self._bytes[page.start : page.stop].data) != wanted:
                raise damaged(self.path, f"the checksum of page {number} is wrong")
        return len(checksums) + (self.set_id is not None)

    def _find_records(self) -> None:
        groups = self._header.groups
        self._blob_starts = np.empty(sum(group.rows for group in groups), np.int64)
        self._raw_starts = np.empty_like(self._blob_starts)
        raw_boundaries = {place for group in groups for place in group.raw}
        row = 0
        for group in groups:
            blob_end = self._walk(group.blob, self._blob_starts, row, group.rows)
            raw_end = self._walk(group.raw, self._raw_starts, row, group.rows)
            row += group.rows
            if blob_end != group.blob.stop or raw_end not in raw_boundaries:
                raise damaged(self.path, f"the records up to row {row - 1} do not fill their page")

    def _walk(self, page: Page, starts: Index, first: int, rows: int) -> int:
        """Note where each record's content starts, and return where the last one ends."""
        place = page.start
        for row in range(first, first + rows):
            starts[row] = place = place + 8
            if place <= page.stop:
                place += _LENGTH.unpack_from(self._map, place - 8)[0]
            if place > page.stop:
                raise damaged(self.path, f"row {row} claims more bytes than its page holds")
        return place

    def _numbers_at(self, places: Index, dtype: str) -> Array:
        size = np.dtype(dtype).itemsize
        return np.ndarray((len(self._bytes) - size + 1,), dtype, self._bytes, strides=(1,))[places]

    def _require(self, is_good: Any, rows: Index, name: str, problem: str) -> None:
        if not np.all(is_good):
            raise damaged(self.path, f"row {rows[np.argmin(is_good)]}, column {name!r}: {problem}")

    def _payloads(self, rows: Index) -> dict[str, tuple[Index, Index]]:
        """For each blob field, where its bytes start in these rows, and how many there are."""
        fields, starts = self._header.blob_fields, self._blob_starts[rows]
        ends = starts + self._numbers_at(starts - 8, "<i8")
        if len(fields) < 2:
            return dict.fromkeys(fields, (starts, ends - starts))
        payloads = {}
        for name in fields:
            self._require(starts + 8 <= ends, rows, name, "the record ends before it")
            sizes, starts = self._numbers_at(starts, ">i8").astype(np.int64), starts + 8
            self._require((sizes >= 0) & (sizes <= ends - starts), rows, name, "its size is wrong")
            payloads[name], starts = (starts, sizes), starts + sizes
        self._require(starts == ends, rows, fields[-1], "the record goes on after it")
        return payloads

    def _element_counts(self, name: str, rows: Index, starts: Index, sizes: Index) -> Index:
        stored = self._header.stored[name]
        if stored.startswith("float"):
            counts, rest = np.divmod(sizes, np.dtype(stored).itemsize)
            self._require(rest == 0, rows, name, f"its bytes are no whole number of {stored}")
            return counts
        self._require(sizes >= 4, rows, name, "it has no element count")
        counts = self._numbers_at(starts, ">u4").astype(np.int64)
        fits = 4 + (counts + 3) // 4 + counts <= sizes
        self._require(fits, rows, name, "it claims more elements than its bytes can hold")
        return counts

    def _distinct_counts(self) -> dict[str, set[int]]:
        found: dict[str, set[int]] = {name: set() for name, t in self.types.items() if t.shape}
        for rows in position_chunks(0, len(self)):
            for name, payload in self._payloads(rows).items():
                if name in found:
                    found[name].update(
                        np.unique(self._element_counts(name, rows, *payload)).tolist()
                    )
        return found

    def take(self, rows: Index, columns: Sequence[str]) -> Block:
        check_still_whole(self.path, self._map)
        payloads = self._payloads(rows)
        records = self._raw_records(rows) if set(columns) - payloads.keys() else []
        return tuple(
            self._blob_column(name, rows, *payloads[name])
            if name in payloads
            else self._raw_column(name, rows, [record.get(name) for record in records])
            for name in columns
        )

    def _raw_records(self, rows: Index) -> list[dict[str, Any]]:
        starts = self._raw_starts[rows]
        ends = starts + self._numbers_at(starts - 8, "<i8")
        records = []
        for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
            try:
                # msgpack refuses a length beyond its input before it allocates.
                record = msgpack.unpackb(self._map[start:end])
            except (ValueError, TypeError, msgpack.UnpackException):
                record = None
            if not isinstance(record, dict):
                raise damaged(self.path, f"the scalars of row {row} cannot be decoded")
            records.append(record)
        return records

    def _raw_column(self, name: str, rows: Index, items: list[Any]) -> Packed:
        stored, element = self._header.stored[name], self.types[name].element or ""
        kinds = _RAW_TYPES.get(stored, (int, float))
        self._require([type(item) in kinds for item in items], rows, name, f"it is not {stored}")
        values = np.fromiter(items, object, len(items))
        if stored != "string":
            values = self._narrowed(values, name, rows, np.arange(len(rows) + 1))
        return Packed.of_scalars(element, values)

    def _narrowed(self, values: Array, name: str, rows: Index, offsets: Index) -> Array:
        dtype: Any = np.dtype(self.types[name].element)
        if dtype.kind != "f":
            least, most = (
                (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            )
            fits = (values >= least) & (values <= most)
            if not fits.all():
                self._require(fits, rows.repeat(np.diff(offsets)), name, f"it does not fit {dtype}")
        with np.errstate(all="ignore"):
            return values.astype(dtype)

    def _blob_column(self, name: str, rows: Index, starts: Index, sizes: Index) -> Packed:
        stored, kind = self._header.stored[name], self.types[name]
        parts = map(self._map.__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist()))
        if stored == "bytes":
            return Packed.of_scalars("bytes", np.fromiter(parts, object, len(rows)))
        counts = self._element_counts(name, rows, starts, sizes)
        values: Array | None
        if stored.startswith("float"):
            values = np.frombuffer(b"".join(parts), stored)
        else:
            values = unpack_integers(self._bytes, starts, sizes, counts)
        if values is None:
            each = [slice(n, n + 1) for n in range(len(rows))]
            good = [unpack_integers(self._bytes, starts[n], sizes[n], counts[n]) for n in each]
            self._require([v is not None for v in good], rows, name, "its integers are garbled")
        assert values is not None
        offsets, shapes = offsets_of(counts), np.tile(np.array(kind.shape, int), (len(rows), 1))
        if -1 in kind.shape:
            shapes[:, kind.shape.index(-1)] = counts // -math.prod(kind.shape)
        self._require(shapes.prod(axis=1) == counts, rows, name, "it does not fit its shape")
        return Packed(
            kind.element or "", self._narrowed(values, name, rows, offsets), offsets, shapes
        )


def _holds(shape: tuple[int, ...], counts: set[int]) -> bool:
    size = math.prod(shape)
    return all(count % -size == 0 if size < 0 else count == size for count in counts)


def resolve_shapes(files: Sequence[MindRecordFile], given: Mapping[str, tuple[int, ...]]) -> str:
    """Make each array column's shape agree with the rows of all `files`.

    Returns a warning if a header's shape had to be given up, and otherwise nothing.
    """
    for name in given:
        if not any(name in file.counts for file in files):
            raise ArgumentError(f"shapes: no MindRecord file here has an array column {name!r}.")
    recovered: dict[str, str] = {}
    for name in dict.fromkeys(name for file in files for name in file.counts):
        having = [file for file in files if name in file.counts]
        shapes = [_shape_of(file, name, given.get(name), recovered) for file in having]
        if name in recovered and (-1,) in shapes:
            shapes = [(-1,)] * len(having)
        for file, shape in zip(having, shapes, strict=True):
            # MindSpore writes -1 on axis 0 of every column, but one that never varies must stack.
            if -1 in shape and len(file.counts[name]) == 1:
                size = min(file.counts[name]) // -math.prod(shape)
                shape = tuple(size if n < 0 else n for n in shape)
            file.types[name].shape = shape
    if not recovered:
        return ""
    return (
        f"{files[0].path}: the header gives every row the shape of the first, as old releases of "
        f"MindSpore's save did. All values were recovered: {'; '.join(recovered.values())}. If "
        "another axis varies, name it with shapes={column: shape}, with -1 on that axis."
    )


def _shape_of(
    file: MindRecordFile, name: str, given: tuple[int, ...] | None, recovered: dict[str, str]
) -> tuple[int, ...]:
    counts, declared = file.counts[name], file.types[name].shape
    if _holds(given or declared, counts):
        return given or declared
    if given or -1 in declared:
        odd = min(count for count in counts if not _holds(given or declared, {count}))
        problem = f"a row of the column {name!r} has {odd} elements, which do not fit the shape"
        if given:
            raise ArgumentError(f"shapes: in {file.path}, {problem} {shorten(list(given))}.")
        raise damaged(file.path, f"{problem} {list(declared)}")
    shape = (-1, *declared[1:])
    if _holds(shape, counts):
        recovered.setdefault(name, f"{name!r} is read as {list(shape)}, not {list(declared)}")
        return shape
    recovered[name] = f"{name!r} is read flat, since its rows do not fit {list(shape)}"
    return (-1,)
