"""Write Parquet, CSV, TSV and JSON Lines."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from lodflow_core.base import shorten
from lodflow_core.errors import DataError
from lodflow_datasets.columns import Block, ColumnType, join_blocks
from lodflow_datasets.formats.arrow_columns import arrow_schema, to_record_batch
from lodflow_datasets.formats.cells import ESCAPE, vote
from lodflow_datasets.formats.delimited import is_list, looks_like_data
from lodflow_datasets.formats.lines import BOM, SAMPLE_LINES
from lodflow_datasets.formats.parquet_seal import SEAL_KEY, UNSEALED, seal_parquet
from lodflow_datasets.pipeline.node import unpack
from lodflow_datasets.values import UnfitValueError, to_nested_lists

_BLOCKS_PER_ROW_GROUP = 32
_SEPARATORS = re.compile(r"[\t\r\n]")
# Spreadsheets may drop white space and quotes first, and some take the full-width signs too.
_FORMULA = re.compile(r'[\t\r\n]|[\s"\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]')
# Text that reads as a field which had to be quoted, or as the start of one that holds a tab.
_SEEMS_QUOTED = re.compile(r'"(?:[^"]*+""(?:[^"]|"")*+"|(?:[^"]|"")*+)\Z')


def write_parquet(path: Path, types: Mapping[str, ColumnType], blocks: Iterable[Block]) -> None:
    import pyarrow.parquet  # slow to import, and most runs never need it

    schema, group = arrow_schema(types), []
    with (
        open(path, "wb") as file,
        pyarrow.parquet.ParquetWriter(file, schema, write_page_checksum=True) as writer,
    ):
        for block in blocks:
            group.append(block)
            if len(group) == _BLOCKS_PER_ROW_GROUP:
                writer.write_batch(to_record_batch(join_blocks(group), schema))
                group = []
        if group:
            writer.write_batch(to_record_batch(join_blocks(group), schema))
        writer.add_key_value_metadata({SEAL_KEY: UNSEALED})
    seal_parquet(path)


class TextLimits:
    """Refuses values that would not read back from a text format."""

    def __init__(self, file_type: str, columns: Sequence[str]) -> None:
        self._is_tsv, self._columns, self._blank_cells = file_type == "tsv", columns, 0
        if self._is_tsv and any(map(_SEPARATORS.search, columns)):
            raise DataError("TSV cannot hold a column name with a tab or a line end in it.")

    def __call__(self, number: int, name: str, value: Any, column: ColumnType) -> None:
        if column.element == "bytes":
            raise UnfitValueError("a text file cannot hold bytes", "decode them, or use Parquet.")
        if not self._is_tsv:
            return
        text = value.item() if column.element == "str" and not column.shape else "."
        if _SEPARATORS.search(text):
            raise UnfitValueError(
                f"TSV cannot hold the tab or line end in {shorten(text)}", "use CSV."
            )
        earlier = 0 if name == self._columns[0] else self._blank_cells
        self._blank_cells = earlier + (not text.strip())
        if self._blank_cells == len(self._columns):
            raise UnfitValueError("in TSV this row would be a blank line", "use CSV.")


@contextlib.contextmanager
def text_file(path: Path, is_compressed: bool) -> Iterator[IO[str]]:
    with open(path, "wb") as file:
        stream: Any = gzip.GzipFile("", "wb", 6, file, mtime=0) if is_compressed else file
        with io.TextIOWrapper(stream, "utf-8", newline="") as text:
            yield text


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def write_text(
    path: Path, columns: Sequence[str], blocks: Iterable[Block], file_type: str, is_compressed: bool
) -> None:
    rows = ([to_nested_lists(value) for value in row] for row in unpack(blocks))
    with text_file(path, is_compressed) as file:
        if file_type == "jsonl":
            file.writelines(_to_json(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
            return
        # The header's quoting depends on all the rows, so spool them to a file first.
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n", dir=path.parent) as spool:
            table = _TableWriter(columns, file_type == "tsv")
            while chunk := list(islice(rows, SAMPLE_LINES)):
                table.survey(chunk)
                spool.write(_to_json(chunk) + "\n")
            spool.seek(0)
            table.write(file, chain.from_iterable(map(json.loads, spool)))


class _TableWriter:
    """Writes CSV or TSV that reads back as it was, and in which no text is a formula.

    Quotes mark text where possible, since other programs remove them too. TSV is quoted only if a
    text column looks numeric. `ESCAPE` marks the text that quotes cannot protect.
    """

    def __init__(self, columns: Sequence[str], is_tsv: bool) -> None:
        self._columns, self._is_tsv = list(columns), is_tsv
        self._votes = [0] * len(columns)
        self._sample: list[list[str]] = []
        self._has_numbers = self._repeats_header = False

    def survey(self, rows: list[list[Any]]) -> None:
        self._sample = self._sample or [list(map(str, row)) for row in rows]
        self._has_numbers = not all(isinstance(value, str | list) for value in rows[0])
        self._repeats_header |= self._columns in rows
        for place, values in enumerate(zip(*rows, strict=True)):
            if isinstance(values[0], str):
                self._votes[place] += sum(map(vote, values))

    def write(self, file: IO[str], rows: Iterable[list[Any]]) -> None:
        is_mistakable = [total > 0 for total in self._votes]
        is_quoted = not self._is_tsv or any(is_mistakable)
        delimiter, names = "\t" if self._is_tsv else ",", self._names(is_quoted)
        header = [_quote(name) if is_quoted else name for name in names]
        needs_escape = is_list
        if any(is_mistakable) and not self._has_numbers and len(names) > 1:
            # The reader ignores quotes if every field has them, so leave one name bare.
            plain = [n for n, name in enumerate(names) if not re.search(r'[,;"\t\r\n]', name)]
            if len(plain) > 1:
                header[plain[-1]] = names[plain[-1]]
            else:
                needs_escape = _looks_like_a_value

        def spell(value: Any, may_be_mistaken: bool) -> str:
            if isinstance(value, list):
                value = _to_json(value)
            elif not isinstance(value, str):
                return str(value)
            elif is_unsafe(value, is_quoted) or (may_be_mistaken and needs_escape(value)):
                value = ESCAPE + value
            return _quote(value) if is_quoted else value

        file.write(delimiter.join(header) + "\n")
        file.writelines(delimiter.join(map(spell, row, is_mistakable)) + "\n" for row in rows)

    def _names(self, is_quoted: bool) -> list[str]:
        """An escaped first name also tells the reader that the line is surely a header."""
        is_doubtful = (self._repeats_header and len(self._columns) > 1) or (
            not (is_quoted and self._has_numbers) and looks_like_data(self._columns, self._sample)
        )
        if not is_quoted and len(self._columns) == 1:
            is_doubtful |= bool(re.search(r"[,;|]", self._columns[0]))
        return [
            ESCAPE + name
            if is_unsafe(name, is_quoted)
            or name != name.strip()
            or (name.startswith('"') and not is_quoted)
            or (place == 0 and is_doubtful)
            else name
            for place, name in enumerate(self._columns)
        ]


def _quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _looks_like_a_value(cell: str) -> bool:
    return vote(cell) > 0


def is_unsafe(text: str, is_quoted: bool) -> bool:
    """Whether a spreadsheet could run the text, or a reader would change it."""
    if text.startswith(ESCAPE) or _FORMULA.match(text):
        return True
    return not is_quoted and bool(text.startswith(BOM) or _SEEMS_QUOTED.match(text))
