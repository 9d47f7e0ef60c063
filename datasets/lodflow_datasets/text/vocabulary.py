"""Vocabularies, keyed by UTF-8 bytes whatever they were given as."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from lodflow_core.base import shorten, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, DataError
from lodflow_core.files import existing_file
from lodflow_datasets.formats.lines import BOM, EncodingError, check_encoding, file_lines
from lodflow_datasets.sources import FileName

_SPACE = "  \t\r\v\f"  # not U+3000 and the like, which are parts of tokens
_NAME_ENCODING = "give the column the vocabulary's encoding, such as encoding='gbk' or 'utf-16'."
MIN_ID = -(2**63)


class Vocabulary:
    """Entries are read when first needed."""

    def __init__(
        self, file: FileName | None, entries: Any, encoding: str | None, is_of_labels: bool
    ) -> None:
        if file is not None and entries is not None:
            raise ArgumentError("Both vocab_file and vocab_dict are given.", fix="give only one.")
        if file is None and not isinstance(entries, Mapping):
            raise ArgumentTypeError(f"vocab_dict is {shorten(entries)}, not a dict of ids.")
        self._path = None if file is None else existing_file("vocab_file", file)
        self._entries, self._encoding = entries, check_encoding(encoding)
        self._is_of_labels = is_of_labels

    @cached_property
    def ids(self) -> dict[bytes, int]:
        if self._path is None:
            return _from_dict(self._entries, self._encoding)
        try:
            lines = [text.rstrip("\r\n") for _, text in file_lines(self._path, self._encoding)]
        except EncodingError as error:
            raise EncodingError(error.cause, fix=_NAME_ENCODING) from None
        return _from_lines(lines, self._path, self._is_of_labels)

    def check_keys(self) -> None:
        """Refuse keys that no text can match, since columns are given their fields in UTF-8."""
        for key in self.ids:
            _decoded(key, "utf-8")


def _split(line: str) -> tuple[str, str]:
    """Return a line's entry, and what follows it after a tab. White space alone is an entry."""
    if not line.strip(_SPACE):
        return line, ""
    entry, tab, rest = line.rstrip(_SPACE).rpartition("\t")
    entry, rest = (entry, rest) if tab else (rest, "")
    return entry.strip(_SPACE) or entry, rest.strip()


def _from_lines(lines: list[str], path: Path, is_of_labels: bool) -> dict[bytes, int]:
    """One entry a line, numbered from 0. An empty line takes no id, unless stated ids skip it."""
    entries = [_split(line.rstrip(_SPACE) if is_of_labels else line) for line in lines]
    # The weights of BERT and ERNIE have a row for every line, even an empty one.
    counts_empty_lines = {"[CLS]", "[SEP]"} <= {entry for entry, _ in entries}
    ids, place, empty = {}, 0, 0
    for number, (entry, stated) in enumerate(entries, 1):
        if not entry and not stated:
            empty += 1
            continue
        if stated == str(place + empty) or (counts_empty_lines and not stated):
            place += empty
        elif stated and stated != str(place):
            raise DataError(
                f"{path}, line {number}: {shorten(lines[number - 1])} has a tab, and what follows "
                f"is not the entry's id, {place}.",
                fix="write one entry a line, or read the file yourself and pass vocab_dict.",
            )
        ids[entry.encode()] = place
        place, empty = place + 1, 0
    if not ids:
        raise DataError(f"The vocabulary {path} is empty.")
    return ids


def _decoded(key: bytes, encoding: str) -> str:
    try:
        return key.decode(encoding)
    except UnicodeError:
        raise EncodingError(
            f"vocab_dict has the key {shorten(key)}, which is not valid {encoding} text.",
            fix=_NAME_ENCODING,
        ) from None


def _from_dict(entries: Mapping[Any, Any], encoding: str | None) -> dict[bytes, int]:
    ids = {}
    for key, value in entries.items():
        if not isinstance(key, str | bytes | int):
            raise ArgumentTypeError(f"vocab_dict has the key {shorten(key)}, which is not text.")
        if isinstance(key, bytes) and encoding:
            key = _decoded(key, encoding)
        key = key if isinstance(key, bytes) else str(key).encode()
        ids[key] = whole_number("vocab_dict", f"the id of {shorten(key)}", value, MIN_ID)
    # Keys that the user read from a file may still carry its line ends or its mark.
    for key, value in list(ids.items()):
        if clean := key.removeprefix(BOM.encode()).strip():
            ids.setdefault(clean, value)
    return ids
