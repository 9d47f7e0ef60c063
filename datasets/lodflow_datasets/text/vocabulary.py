"""Vocabularies, keyed by UTF-8 bytes whatever they were given as."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lodflow_core.errors import ArgumentError, ArgumentTypeError, DataError
from lodflow_datasets.arguments import shorten, whole_number
from lodflow_datasets.formats.files import existing_file
from lodflow_datasets.formats.lines import EncodingError, check_encoding, file_lines

_BYTE_ORDER_MARK = "\ufeff".encode()
SMALLEST_ID = -(2**63)


class Vocabulary:
    """Entries are read when first needed, since the data's encoding may have to serve for them."""

    def __init__(self, file: Any, entries: Any, encoding: str | None) -> None:
        if file is not None and entries is not None:
            raise ArgumentError("Both vocab_file and vocab_dict are given.", fix="give only one.")
        if file is None and not isinstance(entries, Mapping):
            raise ArgumentTypeError(f"vocab_dict is {shorten(entries)}, not a dict of ids.")
        self._path = None if file is None else existing_file("vocab_file", file)
        self._entries, self._encoding = entries, check_encoding(encoding)
        self._ids: dict[bytes, int] | None = None

    def ids(self, data_encoding: str | None = None) -> dict[bytes, int]:
        if self._ids is None:
            try:
                self._ids = self._load(self._encoding, self._encoding or data_encoding)
            except EncodingError:
                if self._encoding or not data_encoding:
                    raise
        if self._ids is None:
            self._ids = self._load(data_encoding, data_encoding)
        return self._ids

    def _load(self, encoding: str | None, key_encoding: str | None) -> dict[bytes, int]:
        if self._path is not None:
            return _from_file(self._path, encoding)
        return _from_dict(self._entries, key_encoding)


def _from_file(path: Path, encoding: str | None) -> dict[bytes, int]:
    """One entry a line; its id is its place among the lines that are not blank."""
    texts = file_lines(path, encoding, keep_marks=True)  # U+FEFF may be a token
    lines = ((number, line.encode().strip()) for number, line in texts)
    ids = {}
    for place, (number, line) in enumerate(entry for entry in lines if entry[1]):
        entry, tab, rest = line.partition(b"\t")
        if tab and rest.strip() != b"%d" % place:
            raise DataError(
                f"{path}, line {number}: {shorten(line.decode())} has a tab, and what follows is "
                f"not the entry's id, {place}.",
                fix="write one entry a line, or read the file yourself and pass vocab_dict.",
            )
        ids[entry.strip()] = place
    if not ids:
        raise DataError(f"The vocabulary {path} is empty.")
    return ids


def _is_utf8(key: bytes) -> bool:
    return key.decode(errors="ignore").encode() == key


def _from_dict(entries: Mapping[Any, Any], encoding: str | None) -> dict[bytes, int]:
    is_utf8 = all(_is_utf8(key) for key in entries if isinstance(key, bytes))
    ids = {}
    for key, value in entries.items():
        if not isinstance(key, str | bytes | int):
            raise ArgumentTypeError(f"vocab_dict has the key {shorten(key)}, which is not text.")
        if isinstance(key, bytes) and encoding and not is_utf8:
            key = key.decode(encoding, "replace")
        key = key if isinstance(key, bytes) else str(key).encode()
        ids[key] = whole_number(f"The id of {shorten(key)}", value, SMALLEST_ID)
    # Keys that the user read from a file may still carry its line ends or its mark.
    for key, value in list(ids.items()):
        if clean := key.removeprefix(_BYTE_ORDER_MARK).strip():
            ids.setdefault(clean, value)
    return ids
