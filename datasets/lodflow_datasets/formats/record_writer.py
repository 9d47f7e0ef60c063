"""Write lodflow's record format, which docs/formats.md describes."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import IO, Any

import pyarrow as pa

from lodflow_datasets.columns import Block, ColumnType, Packed
from lodflow_datasets.formats.arrow_columns import arrow_schema, to_record_batch

VERSION = 1
VERSION_KEY = b"lodflow.version"
INDEX_KEY = b"lodflow.index"
_SEAL_PREFIX = b'{"seal":"'
_UNSEALED = b"00000000"


def seal_of(tail: bytes, index: bytes) -> tuple[slice, bytes]:
    """Return where the seal stands in the end of a file, and the digits that it must have."""
    start = tail.index(index) + len(_SEAL_PREFIX)
    place = slice(start, start + len(_UNSEALED))
    return place, b"%08x" % zlib.crc32(tail[: place.start] + _UNSEALED + tail[place.stop :])


class _Pending:
    """Buffers Arrow's output, so that its checksum can be taken before it is written."""

    closed = False

    def __init__(self) -> None:
        self._parts: list[Any] = []

    def write(self, data: Any) -> None:
        self._parts.append(data)

    def collect(self) -> bytes:
        data, self._parts = b"".join(self._parts), []
        return data


class RecordWriter:
    """Writes blocks of rows. Until `finish`, `types` may change only in which axes vary."""

    def __init__(self, file: IO[bytes], types: Mapping[str, ColumnType]) -> None:
        self._file, self._types = file, types
        self._schema = arrow_schema(types, {VERSION_KEY: str(VERSION)})
        self._pending = _Pending()
        options = pa.ipc.IpcWriteOptions(allow_64bit=True)
        self._writer = pa.ipc.new_file(self._pending, self._schema, options=options)
        self._batches: list[tuple[int, int, int]] = []

    def write(self, block: Block) -> None:
        self._writer.write_batch(to_record_batch(block, self._schema))
        data = self._pending.collect()
        self._file.write(data)
        self._batches.append((len(block[0]), len(data), zlib.crc32(data)))

    def finish(self, shard: tuple[int, int, int] = (0, 1, 0)) -> None:
        """Write the index. `shard` is this file's number, how many there are, and the set's id."""
        columns = [{"type": t.element, "shape": t.shape} for t in self._types.values()]
        index = {"seal": _UNSEALED.decode(), "columns": columns, "shard": shard}
        text = json.dumps({**index, "batches": self._batches}, separators=(",", ":")).encode()
        nothing = tuple(Packed.of_values([], column) for column in self._types.values())
        self._writer.write_batch(to_record_batch(nothing, self._schema), {INDEX_KEY: text})
        self._writer.close()
        tail = bytearray(self._pending.collect())
        place, digits = seal_of(bytes(tail), text)
        tail[place] = digits
        self._file.write(tail)
        self._file.flush()
