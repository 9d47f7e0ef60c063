"""Parse a MindRecord file's header, trusting none of its numbers."""

from __future__ import annotations

import json
import math
import mmap
import zlib
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from lodflow_core.base import shorten
from lodflow_core.errors import DataError
from lodflow_core.files import damaged
from lodflow_datasets.columns import ColumnType
from lodflow_datasets.formats import mindrecord_layout as layout
from lodflow_datasets.values import ELEMENT_TYPES, MAX_RANK


class Page(NamedTuple):
    start: int
    stop: int


class RowGroup(NamedTuple):
    rows: int
    blob: Page
    raw: Page  # from the group's first record to the end of its page


def _number(entry: Any, key: str, least: int, most: int) -> int:
    value = entry[key]
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{key} is {shorten(value)}, not from {least} to {most}")
    return value


class Header:
    def __init__(self, path: Path, file: mmap.mmap) -> None:
        length = int.from_bytes(file[:8], "little")
        if not 0 < length <= min(len(file) - 8, layout.MAX_HEADER_BYTES):
            raise damaged(path, f"it has {len(file)} bytes, and claims a header of {length}")
        text = file[8 : 8 + length]
        self.identity = zlib.crc32(text)
        try:
            header = json.loads(text.decode())
            self._read_extras(header, text)
            if header["version"] != layout.VERSION:
                raise DataError(
                    f"{path} has MindRecord version {shorten(header['version'])}, and lodflow "
                    f"reads version {layout.VERSION}."
                )
            self._read_schema(header)
            self._read_pages(header, 8 + length, len(file))
            # Only a name is taken, so that a header cannot point outside its own folder.
            self.shard_names = [PureWindowsPath(name).name for name in header["shard_addresses"]]
            self.shard = _number(header, "shard_id", 0, len(self.shard_names) - 1)
            if not all(name.isprintable() and name for name in self.shard_names):
                raise ValueError("shard_addresses holds something other than files' names")
        except DataError:
            raise
        except KeyError as error:
            raise damaged(path, f"its header lacks the entry {error}") from None
        except (AttributeError, IndexError, TypeError, ValueError, RecursionError) as error:
            raise damaged(path, f"in its header, {error}") from None

    def _read_extras(self, header: Any, text: bytes) -> None:
        self.checksums: list[int] = []
        self.set_id: int | None = None
        self._own_types: dict[str, str] = {}
        if layout.EXTRAS_KEY in header or layout.SEAL_KEY in header:
            sealed = text.rpartition(b',"%s":' % layout.SEAL_KEY.encode())[0]
            if header[layout.SEAL_KEY] != zlib.crc32(sealed):
                raise ValueError("the checksum is wrong")
            extras = header[layout.EXTRAS_KEY]
            # A later version may add entries, but these keep their meaning.
            self.checksums, self._own_types = list(extras["pages"]), dict(extras["types"])
            self.set_id = extras["set"]

    def _read_schema(self, header: Any) -> None:
        (schema,) = header["schema"]
        self.blob_fields: list[str] = list(schema["blob_fields"] or [])
        self.stored: dict[str, str] = {}
        self.types: dict[str, ColumnType] = {}
        for name, field in schema["schema"].items():
            stored, shape = field["type"], field.get("shape", [])
            element = self._own_types.get(name, "str" if stored == "string" else stored)
            if element not in ELEMENT_TYPES or layout.stored_type(element) != stored:
                raise ValueError(f"the field {name!r} has the type {shorten(stored)}")
            if field.keys() - {"type", "shape"} or not is_shape(shape):
                raise ValueError(f"the field {name!r} is {shorten(field)}")
            is_array = stored in layout.NUMBER_TYPES and "shape" in field
            if (is_array or stored == "bytes") != (name in self.blob_fields):
                raise ValueError(f"blob_fields does not agree with the field {name!r}")
            self.stored[name] = stored
            self.types[name] = ColumnType(element, tuple(shape) if is_array else ())
        named = set(self.blob_fields)
        if not self.types or named - self.types.keys() or len(named) < len(self.blob_fields):
            raise ValueError("blob_fields does not agree with the schema")

    def _read_pages(self, header: Any, header_end: int, file_size: int) -> None:
        first = _number(header, "header_size", header_end, layout.MAX_HEADER_BYTES)
        page_size = _number(header, "page_size", 1, layout.MAX_PAGE_BYTES)
        entries = header["page"] or []
        self.pages: list[Page] = []
        raws: dict[int, Page] = {}
        blobs = []
        for number, entry in enumerate(sorted(entries, key=lambda entry: entry["page_id"])):
            start = first + _number(entry, "page_id", number, number) * page_size
            page = Page(start, start + _number(entry, "page_size", 0, page_size))
            if page.stop > file_size:
                raise ValueError(f"page {number} ends at byte {page.stop} of {file_size}")
            self.pages.append(page)
            if entry["page_type"] == "BLOB_DATA":
                blobs.append((_number(entry, "start_row_id", 0, file_size), number, entry))
            elif entry["page_type"] == "RAW_DATA":
                for group in entry["row_group_ids"]:
                    offset = _number(group, "offset", 0, page.stop - start)
                    raws[group["id"]] = Page(start + offset, page.stop)
            else:
                raise ValueError(f"page {number} has the type {shorten(entry['page_type'])}")
        self.groups: list[RowGroup] = []
        row = 0
        for _, number, entry in sorted(blobs):
            page = self.pages[number]
            _number(entry, "start_row_id", row, row)
            end = _number(entry, "end_row_id", row, row + (page.stop - page.start) // 8)
            self.groups.append(RowGroup(end - row, page, raws.pop(entry["page_type_id"])))
            row = end
        if raws or (self.checksums and len(self.checksums) != len(self.pages)):
            raise ValueError("a page is missing")


def is_shape(shape: Any) -> bool:
    return (
        type(shape) is list
        and len(shape) <= MAX_RANK
        and all(type(size) is int and size >= -1 for size in shape)
        and 0 not in (shape if -1 in shape else shape[1:])  # row 0 may have been empty
        and shape.count(-1) <= 1
        and abs(math.prod(filter(None, shape))) < 2**32
    )
