"""Read a text file's lines, however it was saved."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lodflow_core.errors import ArgumentError, DataError
from lodflow_datasets.arguments import shorten
from lodflow_datasets.formats.files import damaged, system_errors

LONGEST_LINE = 2**26  # characters
_GZIP_MAGIC = b"\x1f\x8b"
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")


class EncodingError(DataError):
    """Bytes are not text in the encoding that was tried."""

    __module__ = "lodflow.datasets"


def check_encoding(encoding: Any) -> str | None:
    try:
        if encoding is not None:
            b" ".decode(encoding, "ignore")
    except (LookupError, TypeError):
        raise ArgumentError(
            f"The encoding {shorten(encoding)} is unknown.", fix="use one such as 'utf-8' or 'gbk'."
        ) from None
    return encoding


def _wrong_encoding(place: str, problem: str, example: str = "gbk") -> EncodingError:
    return EncodingError(
        f"{place}: {problem}.",
        fix=f"name the file's encoding, such as encoding={example!r} (--encoding {example}).",
    )


def file_lines(
    path: Path, encoding: str | None, keep_marks: bool = False
) -> Iterator[tuple[int, str]]:
    with system_errors(path, "read"), open(path, "rb") as file:
        yield from stream_lines(file, str(path), encoding, keep_marks)


def stream_lines(
    stream: Any, name: str, encoding: str | None, keep_marks: bool = False
) -> Iterator[tuple[int, str]]:
    """Yield each line's number, from 1, and its text with its line end.

    Files that were joined have a byte-order mark before later lines too.
    """
    number = 0
    try:
        with _as_text(stream, encoding) as text:
            encoding = text.encoding.removesuffix("-sig")
            while line := text.readline(LONGEST_LINE + 1):
                number += 1
                if "\0" in line or len(line) > LONGEST_LINE or not line.isascii():
                    _check_line(line, f"{name}, line {number}", encoding, is_first=number == 1)
                    line = line if keep_marks else line.removeprefix("\ufeff") or "\n"
                yield number, line
    except UnicodeError:
        raise _wrong_encoding(f"{name}, after line {number}", f"it is not {encoding}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(name, f"after line {number}: {error}") from None


@contextlib.contextmanager
def _as_text(stream: Any, encoding: str | None) -> Iterator[Any]:
    if isinstance(stream, io.BytesIO):  # has no peek
        stream = io.BufferedReader(io.BytesIO(stream.read()))
    if stream.peek(2).startswith(_GZIP_MAGIC):
        stream = gzip.GzipFile(fileobj=stream)
    start = stream.peek(4)
    marked = next((name for marks, name in _MARKS if start.startswith(marks)), None)
    text = io.TextIOWrapper(stream, marked or encoding or "utf-8", "surrogateescape", newline="")
    try:
        yield text
    finally:
        with contextlib.suppress(ValueError):
            text.detach()  # or else it would close the stream, which may be standard input


def _check_line(line: str, place: str, encoding: str, is_first: bool) -> None:
    if len(line) > LONGEST_LINE:
        raise DataError(f"{place} is longer than the limit of {LONGEST_LINE:,} characters.")
    if is_first and "\0" in line:
        problem = "it holds zero bytes, so it is binary, or UTF-16 with no byte-order mark"
        raise _wrong_encoding(place, problem, "utf-16-le")
    if undecoded := _UNDECODED.search(line):
        byte = ord(undecoded[0]) & 0xFF
        raise _wrong_encoding(place, f"the byte 0x{byte:02x} is not valid {encoding} text")
