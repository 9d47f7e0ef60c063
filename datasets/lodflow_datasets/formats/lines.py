"""Read a text file's lines."""

from __future__ import annotations

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentError, DataError
from lodflow_core.files import damaged, system_errors

MAX_LINE = 2**26  # characters
SAMPLE_LINES = 100  # how many lines tell a file's layout
BOM = "\ufeff"
_GZIP_MAGIC = b"\x1f\x8b"
_QUOTED_CELL = re.compile(r'(?<![^,;\t\r\n])"(?:[^"]|"")*+"(?![^,;\t\r\n])')
_NAME_ENCODING = (
    "save it as UTF-8, or name its encoding, such as encoding='gbk', 'cp1252' or 'utf-16' "
    "(--encoding)."
)
Line = tuple[int, str]  # a line's number, from 1, and its text with its line end


class EncodingError(DataError):
    """Bytes are not text in the encoding that was given."""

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


def file_lines(path: Path, encoding: str | None) -> Iterator[Line]:
    with system_errors(path, "read"), open(path, "rb") as file:
        yield from stream_lines(file, str(path), encoding)


def stream_lines(stream: io.BufferedReader, name: str, encoding: str | None) -> Iterator[Line]:
    """Yield the lines of a buffered binary stream, which may be compressed with gzip."""
    number, encoding = 0, encoding or "utf-8"
    is_gzip = stream.peek(2).startswith(_GZIP_MAGIC)
    text = io.TextIOWrapper(
        gzip.GzipFile(fileobj=stream) if is_gzip else stream, encoding, newline=""
    )
    try:
        for number, line in enumerate(_lines(text), 1):
            if len(line) > MAX_LINE:
                raise DataError(
                    f"{name}, line {number} is longer than the limit of {MAX_LINE:,} characters."
                )
            if number == 1 and "\0" in line:
                raise EncodingError(
                    f"{name}, line 1 holds zero bytes, so it is not {encoding} text.",
                    fix="if it is text, name its encoding, such as encoding='utf-16-le' "
                    "(--encoding).",
                )
            yield number, line.removeprefix(BOM) if number == 1 else line
    except UnicodeDecodeError as error:
        number += 1 + error.object.count(b"\n", 0, error.start)  # the decoder reads ahead
        raise EncodingError(
            f"{name}, line {number}: the byte 0x{error.object[error.start]:02x} is not valid "
            f"{encoding} text.",
            fix=_NAME_ENCODING,
        ) from None
    except UnicodeError as error:
        raise EncodingError(f"{name} is not {encoding}: {error}.", fix=_NAME_ENCODING) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(name, f"after line {number}: {error}") from None
    finally:
        with contextlib.suppress(ValueError):
            text.detach()  # or else it would close the stream, which may be standard input


def _lines(text: io.TextIOWrapper) -> Iterator[str]:
    """Split at LF. A lone CR is part of a line, unless the file has no other line ends."""
    pieces: Iterator[str] = iter(partial(text.readline, MAX_LINE + 1), "")
    head = list(islice(pieces, 1))
    if head and head[0].endswith("\r"):
        head += islice(pieces, SAMPLE_LINES)
        if _ends_lines_with_cr("".join(head)):
            yield from chain(head, pieces)
            return
    parts, size = [], 0
    for piece in chain(head, pieces):
        parts.append(piece)
        size += len(piece)
        if piece[-1] != "\r" or size > MAX_LINE:
            yield "".join(parts)
            parts, size = [], 0
    if parts:
        yield "".join(parts)


def _ends_lines_with_cr(sample: str) -> bool:
    # Excel for Mac writes LF inside quoted cells, and an editor may add one at the end.
    unquoted = _QUOTED_CELL.sub("x", sample)
    ends = re.findall(r"\r*\n|\r", unquoted.rstrip("\r\n"))[: SAMPLE_LINES // 2]
    return set(ends) <= {"\r"} and (len(ends) > 1 or "\n" not in unquoted)
