"""Read lodflow's record format, which docs/formats.md describes.

pyarrow parses and validates each batch once. After that only the places of its buffers are kept,
so that rows from any number of batches are gathered from the mapped file in a few NumPy calls.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from lodflow_core.base import shorten
from lodflow_core.errors import DataError
from lodflow_core.files import check_still_whole, damaged, map_file
from lodflow_core.lod import Index, offsets_of
from lodflow_datasets.columns import TEXT_TYPES, Block, ColumnType, Packed, spans
from lodflow_datasets.formats.arrow_columns import arrow_schema
from lodflow_datasets.formats.record_writer import INDEX_KEY, VERSION, VERSION_KEY, seal_of
from lodflow_datasets.values import ELEMENT_TYPES, MAX_RANK, Array

ARROW_MAGIC = b"ARROW1"
MAX_FILES = 1000
ARROW_ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError, MemoryError)
_LONG_ROW = 512  # from this many elements a row, copying slices beats an index array


def _index_text(reader: Any) -> bytes | None:
    last = reader.num_record_batches - 1
    metadata = reader.get_batch_with_custom_metadata(last)[1] if last >= 0 else None
    return None if metadata is None else metadata.get(INDEX_KEY)


def _marks(path: Path) -> tuple[bool, bool]:
    try:
        reader = pa.ipc.open_file(pa.py_buffer(map_file(path)))
        has_version = VERSION_KEY in (reader.schema.metadata or {})
        return has_version, _index_text(reader) is not None
    except DataError:
        raise
    except ARROW_ERRORS as error:
        raise damaged(path, str(error)) from None


def is_record_file(path: Path) -> bool:
    """Whether an Arrow file is ours. It has two marks, so one damaged byte cannot hide that."""
    return any(_marks(path))


def has_index(path: Path) -> bool:
    """False for a record file that pyarrow has read and written again."""
    return _marks(path)[1]


class RecordFile:
    def __init__(self, path: Path, file: IO[bytes] | None = None) -> None:
        self.path, self._map = path, map_file(path, file)
        self._buffer = pa.py_buffer(self._map)
        try:
            self._reader = pa.ipc.open_file(self._buffer)
            self._read_index(self._find_index())
        except DataError:
            raise
        except (*ARROW_ERRORS, KeyError, TypeError, RecursionError) as error:
            raise damaged(path, str(error)) from None
        # Each column's buffers follow the last column's, in Arrow's order.
        widths = [len(pa.array([], field.type).buffers()) for field in self._reader.schema]
        self._first_buffer = dict(zip(self.types, offsets_of(widths).tolist(), strict=False))
        self._places = np.zeros((sum(widths), len(self._checksums)), np.int64)
        self._is_checked = np.zeros(len(self._checksums), bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordFile, (self.path,)

    def __len__(self) -> int:
        return int(self._row_starts[-1])

    def _find_index(self) -> bytes:
        version = (self._reader.schema.metadata or {}).get(VERSION_KEY)
        if version not in (None, b"%d" % VERSION):
            raise DataError(
                f"{self.path} has record format version {shorten(version.decode('latin-1'))}, and "
                f"this lodflow reads version {VERSION}.",
                fix="upgrade lodflow; if it is the newest, the file is damaged.",
            )
        text = _index_text(self._reader)
        if text is None:
            raise DataError(
                f"{self.path} is an Arrow file without a record file's index: another program "
                "wrote it, or it is damaged.",
                fix="open another program's file with ArrowDataset.",
            )
        return text

    def _read_index(self, text: bytes) -> None:
        index = json.loads(text)
        batches = np.array(index["batches"], np.int64).reshape(-1, 3)
        rows, sizes, self._checksums = batches.T
        if (batches < 0).any() or sum(sizes.tolist()) > len(self._map) or (rows > 8 * sizes).any():
            raise ValueError("its index claims more than the file holds")
        self._row_starts, self._byte_starts = offsets_of(rows), offsets_of(sizes)
        self.data_bytes = int(self._byte_starts[-1])
        tail = self._map[self.data_bytes :]
        place, digits = seal_of(tail, text) if text in tail else (slice(0), None)
        if digits is None or tail[place] != digits:
            raise ValueError("the checksum of its index is wrong")
        self.identity = zlib.crc32(batches.tobytes())
        self._shard, self._shards, self.set_id = map(int, index["shard"])
        schema = self._reader.schema
        self.types = {
            name: ColumnType(column["type"], tuple(map(int, column["shape"])))
            for name, column in zip(schema.names, index["columns"], strict=True)
        }
        kinds = self.types.values()
        if not (
            kinds
            and all(kind.element in ELEMENT_TYPES and len(kind.shape) <= MAX_RANK for kind in kinds)
            and schema.equals(arrow_schema(self.types))
            and self._reader.num_record_batches == len(batches) + 1
            and 0 <= self._shard < self._shards <= MAX_FILES
        ):
            raise ValueError("its index does not describe its contents")

    def shard_paths(self) -> list[Path]:
        if self._shards == 1:
            return [self.path]
        stem = self.path.name.removesuffix(str(self._shard))
        if stem == self.path.name:
            raise DataError(
                f"{self.path} is file {self._shard} of {self._shards}, and was renamed.",
                fix="give a list of the files to read.",
            )
        return [self.path.with_name(f"{stem}{number}") for number in range(self._shards)]

    def verify(self) -> int:
        check_still_whole(self.path, self._map)
        for number in range(len(self._checksums)):
            self._check_batch(number)
        return len(self._checksums) + 1

    def _check_batch(self, number: int) -> None:
        start, stop = self._byte_starts[number : number + 2].tolist()
        first, end = self._row_starts[number : number + 2].tolist()
        which = f"batch {number} (rows {first} to {end - 1})"
        if zlib.crc32(memoryview(self._map)[start:stop]) != self._checksums[number]:
            raise damaged(self.path, f"the checksum of {which} is wrong")
        try:
            batch = self._reader.get_batch(number)
            batch.validate(full=True)
        except ARROW_ERRORS as error:
            raise damaged(self.path, f"{which}: {error}") from None
        buffers = [buffer for column in batch.columns for buffer in column.buffers()]
        places = [b.address - self._buffer.address if b and b.size else start for b in buffers]
        is_in_place = all(start <= place < stop and place % 8 == 0 for place in places)
        if batch.num_rows != end - first or not is_in_place or any(map(_has_nulls, batch.columns)):
            raise damaged(self.path, f"{which} is not what the index describes")
        self._places[:, number], self._is_checked[number] = places, True

    def take(self, rows: Index, columns: Sequence[str]) -> Block:
        check_still_whole(self.path, self._map)
        batches = np.searchsorted(self._row_starts, rows, side="right") - 1
        for number in sorted(set(batches[~self._is_checked[batches]].tolist())):
            self._check_batch(number)
        rows = rows - self._row_starts[batches]
        return tuple(self._column(name, batches, rows) for name in columns)

    def _column(self, name: str, batches: Index, rows: Index) -> Packed:
        kind, buffers = self.types[name], iter(self._places[self._first_buffer[name] :])
        element, rank = kind.element or "", len(kind.shape)
        if rank == 0:
            return Packed.of_scalars(element, self._elements(buffers, element, batches, rows))
        if rank == 1:
            packed = self._vectors(buffers, element, batches, rows)
        else:
            next(buffers)  # every Arrow array begins with a bitmap of nulls
            packed = self._vectors(buffers, element, batches, rows)
            next(buffers)
            shapes = self._elements(
                buffers, "int64", batches, rows * rank, np.full(len(rows), rank)
            )
            packed.shapes = shapes.reshape(-1, rank)
            if (shapes < 0).any():
                packed.lengths = self._vectors(buffers, "int64", batches, rows)
        fits = ((packed.shapes == kind.shape) | (np.array(kind.shape) < 0)).all()
        if not fits or (rank > 1 and not packed.is_consistent()):
            raise damaged(self.path, f"a shape in the column {name!r} does not fit its values")
        return packed

    def _view(self, dtype: Any) -> Array:
        return np.frombuffer(self._map, dtype, len(self._map) // np.dtype(dtype).itemsize)

    def _bounds(self, buffers: Iterator[Index], batches: Index, rows: Index) -> tuple[Index, Index]:
        """Read a list's or a string's offsets: where each row starts, and its length."""
        next(buffers)
        offsets, at = self._view(np.int64), next(buffers)[batches] // 8 + rows
        starts = offsets[at]
        return starts, offsets[at + 1] - starts

    def _vectors(
        self, buffers: Iterator[Index], element: str, batches: Index, rows: Index
    ) -> Packed:
        starts, counts = self._bounds(buffers, batches, rows)
        values = self._elements(buffers, element, batches, starts, counts)
        return Packed(element, values, offsets_of(counts), counts[:, None])

    def _elements(
        self,
        buffers: Iterator[Index],
        element: str,
        batches: Index,
        starts: Index,
        counts: Index | None = None,
    ) -> Array:
        """Copy `counts` elements from each of `starts`, or one from each."""
        if element in TEXT_TYPES:
            if counts is not None:
                batches, starts = batches.repeat(counts), spans(starts, counts, offsets_of(counts))
            starts, sizes = self._bounds(buffers, batches, starts)
            starts += next(buffers)[batches]
            items = map(
                self._map.__getitem__, map(slice, starts.tolist(), (starts + sizes).tolist())
            )
            texts = map(bytes.decode, items) if element == "str" else items
            return np.fromiter(texts, object, len(starts))
        next(buffers)
        if element == "bool":
            bits = next(buffers)[batches] * 8 + starts
            bits = bits if counts is None else spans(bits, counts, offsets_of(counts))
            return (self._view(np.uint8)[bits >> 3] >> (bits & 7) & 1).astype(bool)
        view = self._view(element)
        starts = next(buffers)[batches] // view.itemsize + starts
        if counts is None:
            return view[starts]
        offsets = offsets_of(counts)
        if offsets[-1] > _LONG_ROW * len(counts):
            return np.concatenate([view[s : s + n] for s, n in zip(starts, counts, strict=True)])
        return view[spans(starts, counts, offsets)]


def _has_nulls(array: Any) -> bool:
    if pa.types.is_struct(array.type):
        parts = array.flatten()
    else:
        parts = [array.values] if pa.types.is_nested(array.type) else []
    return array.null_count > 0 or any(map(_has_nulls, parts))
