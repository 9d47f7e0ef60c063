"""Write MindRecord files, and the SQLite index that MindSpore needs beside each."""

from __future__ import annotations

import contextlib
import json
import re
import sqlite3
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import msgpack
import numpy as np

from lodflow_core.errors import DataError
from lodflow_core.files import warn
from lodflow_datasets.columns import TEXT_TYPES, ColumnType
from lodflow_datasets.formats import mindrecord_layout as layout
from lodflow_datasets.values import Row, UnfitValueError

MAX_COLUMNS = 100
_DEFAULT_PAGE_BYTES = 2**25
_PAGE_ENTRY_BYTES = 256
_OUR_FORMAT = "save in lodflow's own format, which holds it."
_INDEX_FIELDS = (
    "ROW_ID",
    "PAGE_ID_RAW",
    "PAGE_OFFSET_RAW",
    "PAGE_OFFSET_RAW_END",
    "ROW_GROUP_ID",
    "PAGE_ID_BLOB",
    "PAGE_OFFSET_BLOB",
    "PAGE_OFFSET_BLOB_END",
)


class MindRecordLimits:
    """Refuses what the format cannot hold, and measures the rows, which decide the page size."""

    def __init__(self, columns: Sequence[str]) -> None:
        for name in columns:
            if not re.fullmatch(r"[0-9A-Za-z_]+", name):
                raise DataError(
                    f"MindRecord cannot hold the column name {name!r}.",
                    fix="rename it, with only ASCII letters, digits and underscores.",
                )
        if len(columns) > MAX_COLUMNS:
            raise DataError(f"MindRecord holds at most {MAX_COLUMNS} columns.", fix=_OUR_FORMAT)
        self.largest_row = self.total_bytes = self._row_bytes = 0
        self._first_column = columns[0]
        self._with_empty_values: dict[str, int] = {}

    def __call__(self, number: int, name: str, value: Any, column: ColumnType) -> None:
        shape, element = column.shape, column.element
        if shape and element in TEXT_TYPES:
            raise UnfitValueError(f"MindRecord cannot hold an array of {element}", _OUR_FORMAT)
        if sum(size <= 0 for size in shape) > 1 or getattr(value, "lod", None) is not None:
            raise UnfitValueError(
                f"with this value of shape {value.shape} the column is {column}, but MindRecord "
                "lets only one axis vary or be empty",
                _OUR_FORMAT,
            )
        if element == "uint64" and value.max(initial=0) >= 2**63:
            raise UnfitValueError(f"{value.max()} is beyond MindRecord's int64", _OUR_FORMAT)
        if element in TEXT_TYPES:
            size = len(value.item().encode()) if element == "str" else len(value)
        else:
            width = 8 if layout.stored_type(element or "float64").endswith("64") else 4
            size = value.size * width + value.size // 4
        if size == 0 and element != "str":
            self._with_empty_values.setdefault(name, number)
        size += len(name) + 32  # more than any framing takes
        self._row_bytes = size if name == self._first_column else self._row_bytes + size
        self.largest_row = max(self.largest_row, self._row_bytes)
        self.total_bytes += size
        if self._row_bytes > layout.MAX_PAGE_BYTES:
            raise UnfitValueError("the row is larger than a MindRecord page, 256 MiB", _OUR_FORMAT)

    def warn_of_empty_values(self, path: Path) -> None:
        if self._with_empty_values:
            name, number = next(iter(self._with_empty_values.items()))
            warn(
                f"{path} holds empty values, the first in row {number}, column {name!r}. lodflow "
                "reads them back, but MindSpore 2.10 reads an arbitrary scalar in their place."
            )


@dataclass
class _Page:
    number: int
    entry: dict[str, Any]
    used: int = 0
    checksum: int = 0
    groups: list[dict[str, int]] = field(default_factory=list)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class MindRecordWriter:
    """Writes one file of a set, whose rows `limits` has passed."""

    def __init__(self, types: Mapping[str, ColumnType], limits: MindRecordLimits) -> None:
        self._types = dict(sorted(types.items()))
        self._places = {name: place for place, name in enumerate(types)}
        self._stored = {name: layout.stored_type(t.element or "") for name, t in types.items()}
        self._blob_fields = [n for n, t in self._types.items() if t.shape or t.element == "bytes"]
        self._raw_fields = [name for name in self._types if name not in self._blob_fields]
        wanted = min(_DEFAULT_PAGE_BYTES, limits.total_bytes // 16)
        self._page_size = _power_of_two(max(layout.MIN_PAGE_BYTES, limits.largest_row, wanted))
        # Any two pages in a row are more than one page full, and there are two kinds of page.
        self._max_pages = 8 * (limits.total_bytes // self._page_size + 1)
        self._pages: list[_Page] = []
        self._header_size = layout.MIN_HEADER_BYTES

    def write(
        self,
        data: Path,
        index: Path,
        rows: Iterable[Row],
        names: list[str],
        shard: int,
        set_id: int,
    ) -> None:
        described = len(self._header(names, shard, set_id))
        self._header_size = _power_of_two(
            max(layout.MIN_HEADER_BYTES, described + 64 + self._max_pages * _PAGE_ENTRY_BYTES)
        )
        try:
            with open(data, "wb") as file, contextlib.closing(sqlite3.connect(index)) as database:
                _write_index(database, names[shard], self._write_rows(file, rows))
                header = self._header(names, shard, set_id)
                file.seek(0)
                file.write(len(header).to_bytes(8, "little") + header)
        except sqlite3.Error as error:
            raise OSError(str(error)) from None

    def _records(self, row: Row) -> tuple[bytes, bytes]:
        scalars = {name: row[self._places[name]].item() for name in self._raw_fields}
        raw = msgpack.packb({k: int(v) if type(v) is bool else v for k, v in scalars.items()})
        payloads = [self._payload(name, row[self._places[name]]) for name in self._blob_fields]
        if len(payloads) > 1:
            payloads = [len(payload).to_bytes(8, "big") + payload for payload in payloads]
        return raw if scalars else msgpack.packb({"id": 0}), b"".join(payloads or [bytes(4)])

    def _payload(self, name: str, value: Any) -> bytes:
        stored = self._stored[name]
        if stored.startswith("int"):
            return layout.pack_integers(value)
        return bytes(value) if stored == "bytes" else np.asarray(value, stored).tobytes()

    def _new_page(self, kind: str, first_row: int) -> _Page:
        same_kind = sum(page.entry["page_type"] == kind for page in self._pages)
        entry = {"page_type": kind, "page_type_id": same_kind}
        entry.update(start_row_id=first_row, end_row_id=first_row)
        self._pages.append(_Page(len(self._pages), entry))
        return self._pages[-1]

    def _append(self, file: IO[bytes], page: _Page, record: bytes) -> tuple[int, int, int]:
        data, start = len(record).to_bytes(8, "little") + record, page.used
        file.seek(self._header_size + page.number * self._page_size + start)
        file.write(data)
        page.used, page.checksum = start + len(data), zlib.crc32(data, page.checksum)
        return page.number, start, page.used

    def _write_rows(self, file: IO[bytes], rows: Iterable[Row]) -> Iterable[tuple[int, ...]]:
        """Write each row, and yield its line of the index."""
        blob_page = raw_page = None
        for number, row in enumerate(rows):
            raw, blob = self._records(row)
            raw_is_full = raw_page is None or raw_page.used + 8 + len(raw) > self._page_size
            # A row group is one blob page and a run of one raw page, and ends when either is full.
            if blob_page is None or raw_is_full or blob_page.used + 8 + len(blob) > self._page_size:
                blob_page = self._new_page("BLOB_DATA", number)
                blob_page.groups.append({"id": 0, "offset": 0})
                if raw_page is None or raw_is_full:
                    raw_page = self._new_page("RAW_DATA", 0)
                group = blob_page.entry["page_type_id"]
                raw_page.groups.append({"id": group, "offset": raw_page.used})
            assert raw_page is not None
            blob_page.entry["end_row_id"] = number + 1
            raw_place = self._append(file, raw_page, raw)
            yield number, *raw_place, group, *self._append(file, blob_page, blob)

    def _field(self, name: str) -> dict[str, Any]:
        shape = [size if size > 0 else -1 for size in self._types[name].shape]
        return {"type": self._stored[name], **({"shape": shape} if shape else {})}

    def _header(self, names: list[str], shard: int, set_id: int) -> bytes:
        pages = [
            page.entry
            | {"page_id": page.number, "page_size": page.used, "shard_id": shard}
            | {"row_group_ids": page.groups}
            for page in self._pages
        ]
        fields = {name: self._field(name) for name in self._types}
        header = {
            "header_size": self._header_size,
            "index_fields": None,
            "page": pages,
            "page_size": self._page_size,
            "compression_size": 0,
            "schema": [{"blob_fields": self._blob_fields, "desc": "lodflow", "schema": fields}],
            "shard_addresses": names,
            "shard_id": shard,
            "statistics": None,
            "version": layout.VERSION,
            layout.EXTRAS_KEY: {
                "version": 1,
                "types": {name: column.element for name, column in self._types.items()},
                "pages": [page.checksum for page in self._pages],
                "set": set_id,
            },
        }
        sealed = json.dumps(header, separators=(",", ":")).encode()[:-1]
        return b'%s,"%s":%d}' % (sealed, layout.SEAL_KEY.encode(), zlib.crc32(sealed))


def _write_index(database: sqlite3.Connection, name: str, lines: Iterable[tuple[int, ...]]) -> None:
    database.execute("PRAGMA journal_mode = OFF")  # the whole file is a draft
    columns = ", ".join(f"{field} INT NOT NULL" for field in _INDEX_FIELDS)
    database.execute(f"CREATE TABLE INDEXES({columns}, PRIMARY KEY(ROW_ID))")
    database.execute("CREATE TABLE SHARD_NAME(NAME TEXT NOT NULL)")
    database.execute("INSERT INTO SHARD_NAME VALUES(?)", [name])
    database.executemany(f"INSERT INTO INDEXES VALUES({','.join('?' * len(_INDEX_FIELDS))})", lines)
    database.commit()
