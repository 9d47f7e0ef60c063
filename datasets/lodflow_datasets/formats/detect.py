"""Tell a data file's format from its name or its first bytes."""

from __future__ import annotations

from pathlib import Path
from string import digits

from lodflow_core.base import listed, shorten
from lodflow_core.errors import ArgumentError, DataError
from lodflow_core.files import first_bytes
from lodflow_datasets.formats.columnar import PARQUET_MAGIC
from lodflow_datasets.formats.record_reader import ARROW_MAGIC, is_record_file

TEXT_FILE_TYPES = ("csv", "tsv", "jsonl")
FILE_TYPES = ("record", "mindrecord", "parquet", "arrow", *TEXT_FILE_TYPES, "conll")
_SUFFIXES = {f".{name}": name for name in FILE_TYPES} | {
    ".feather": "arrow",
    ".pq": "parquet",
    ".tab": "tsv",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    **dict.fromkeys((".conllu", ".iob", ".bio"), "conll"),  # and so .iob2 and .conll03
}
_ARROW_STREAM_START = b"\xff\xff\xff\xff"


def check_file_type(file_type: object) -> None:
    if file_type is not None and file_type not in FILE_TYPES:
        raise ArgumentError(
            f"The file type {shorten(file_type)} is unknown.",
            fix=f"use one of {listed(FILE_TYPES)}.",
        )


def type_from_name(path: Path) -> str | None:
    """Go by the suffix, passing over a shard's number and ".gz"."""
    name = path.name.lower().rstrip(digits).removesuffix(".gz").rstrip(digits)
    return _SUFFIXES.get(f".{name.rpartition('.')[2]}") if "." in name else None


def type_from_content(path: Path) -> str | None:
    start = first_bytes(path, 16)
    if start.startswith(ARROW_MAGIC):
        return "record" if is_record_file(path) else "arrow"
    if start.startswith(PARQUET_MAGIC):
        return "parquet"
    if start[4:10] == b'\0\0\0\0{"':  # a header's length, then its JSON
        return "mindrecord"
    return "arrow" if start.startswith(_ARROW_STREAM_START) else None


def detect_type(path: Path) -> str:
    found = type_from_content(path) or type_from_name(path)
    if found is None:
        raise DataError(
            f"{path} is damaged, or in a format that neither its name nor its first bytes tell.",
            fix=f"name its format with file_type= (--from): one of {listed(FILE_TYPES)}.",
        )
    return found
