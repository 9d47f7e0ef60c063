"""Find the table in a CSV or TSV file: its header, below any title, and its rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from lodflow_core.base import listed, shorten
from lodflow_core.errors import DataError
from lodflow_datasets.formats.cells import ESCAPE, Text, literal, unescape, vote
from lodflow_datasets.formats.fields import (
    Record,
    csv_records,
    find_delimiter,
    fit_fields,
    peek,
    tsv_records,
)
from lodflow_datasets.formats.lines import file_lines

_MAX_TITLE_LINES = 20
_ROW_NAMES = "row_name"
_DATA = re.compile(r"(?!(19|20)\d\d$)[-+]?\d+([.,]\d+)?|\[.*\]")
_SKIP_TITLE = "skip a title with skip_lines= (--skip-lines)"


class Table(NamedTuple):
    names: tuple[str, ...]
    rows: Iterator[tuple[int, list[str]]]  # a line's number, and a cell for each column
    delimiter: str


def is_header(fields: Sequence[str], columns: Sequence[str]) -> bool:
    names = [unescape(field).strip().casefold() for field in fields]
    return names[: len(columns)] == [name.strip().casefold() for name in columns]


@dataclass
class Dialect:
    """How to read a delimited file. Options that are None are inferred from its first lines."""

    is_csv: bool
    delimiter: str | None
    encoding: str | None
    names: tuple[str, ...] | None
    header: bool | None
    skip_lines: int
    quoted: bool | None = None  # for TSV
    keeps_empty_rows: bool = False  # such as ",,", which is how spreadsheets write a blank line

    @property
    def _is_one_column(self) -> bool:
        return self.names is not None and len(self.names) == 1

    def open(self, path: Path) -> Table:
        delimiter, records = self._records(path)
        head, rest = peek(records)
        if not head:
            if self.names is None:
                raise DataError(f"{path} is empty, so it has no header line to name its columns.")
            return Table(self.names, iter(()), delimiter)
        if self.header is None:
            head = head[_title_length(head, self.names) :]
        first, place = head[0], f"{path}, line {head[0].line}"
        self._check_delimiter(first, place)
        marks_text = _marks_text(head, delimiter)
        fields, dropped = self._without_row_names(head, delimiter)
        names = self.names or _header_names(fields, place)
        if self.names is None and self.header is None and not _is_surely_header(head):
            _check_not_data(names, [record.fields[dropped:] for record in head[1:]], place)
        if self._is_header(fields):
            head = head[1:]
        hint = f"Line {first.line} is read as the header; {_SKIP_TITLE}." * (self.names is None)
        header = None if self.header is False or len(names) == 1 else list(names)
        if first.fields[0].startswith(ESCAPE):
            header = first.fields

        def rows(hint: str) -> Iterator[tuple[int, list[str]]]:
            for record in chain(head, rest):
                if record.fields[dropped:] == header:
                    raise DataError(
                        f"{path}, line {record.line} repeats the header, as when files are joined.",
                        fix="delete the line, or give a list of the files.",
                    )
                cells = _cells(record, marks_text)[dropped:]
                if len(cells) != len(names):
                    cells = fit_fields(cells, names, f"{path}, line {record.line}", hint)
                hint = hint if len(names) == 1 else ""
                yield record.line, cells

        return Table(names, rows(hint), delimiter)

    def _is_header(self, fields: list[str]) -> bool:
        if self.names is None or self.header is not None:
            return self.header is not False
        return is_header(fields, self.names) or is_header(fields, ["", *self.names])

    def _records(self, path: Path) -> tuple[str, Iterator[Record]]:
        lines = islice(file_lines(path, self.encoding), self.skip_lines, None)
        if not self.is_csv:
            delimiter = self.delimiter or "\t"
            return delimiter, tsv_records(lines, str(path), self._is_header, delimiter, self.quoted)
        head, rest = peek(lines)
        first = next((text for _, text in head if text.strip()), "")
        if announced := re.fullmatch(r"sep=(.)[\r\n]+", first):  # a line that is meant for Excel
            head = [line for line in head if line[1] is not first]
        delimiter = self.delimiter or (announced[1] if announced else "")
        if not delimiter:
            width = None if self.names is None else len(self.names)
            delimiter = "," if width == 1 else find_delimiter(head, width)
        # A header written as "a, b, c" shows that the spaces belong to the separator.
        top = next((text for _, text in head if delimiter in text), "")
        is_spaced = self.names is None and 0 < top.count(delimiter) == top.count(f"{delimiter} ")
        records = csv_records(
            chain(head, rest), str(path), delimiter, is_spaced, self.keeps_empty_rows
        )
        return delimiter, records

    def _check_delimiter(self, first: Record, place: str) -> None:
        if self.delimiter or self._is_one_column or len(first.fields) > 1 or first.quoted()[0]:
            return
        other = re.search(r"[;\t|,]", first.fields[0])
        if other and not first.fields[0].startswith(ESCAPE):
            raise DataError(
                f"{place} is one field, {shorten(first.fields[0])}: its separator seems to be "
                f"{other[0]!r}, or it is a title.",
                fix=f"pass field_delim={other[0]!r} (--delimiter), or skip_lines= (--skip-lines).",
            )

    def _without_row_names(self, head: list[Record], delimiter: str) -> tuple[list[str], int]:
        """R and pandas write a first column with no name. Return the header's fields, and 1 if
        that column is to be dropped because it only numbers the rows."""
        first, *rows = head
        if not rows or not self._is_header(first.fields):
            return first.fields, 0
        labels = [row.fields[0].strip() for row in rows]
        are_numbers = all(map(str.isdecimal, labels)) and len(set(labels)) == len(labels)
        if len(first.fields) > 1 and not first.fields[0].strip() and first.fields[1].strip():
            fields = first.fields[1:]
        elif _has_row_names(head, are_numbers, delimiter):
            fields = first.fields
        else:
            return first.fields, 0
        if self.names is not None:
            return fields, int(len(self.names) == len(fields))
        return (fields, 1) if are_numbers else ([_ROW_NAMES, *fields], 0)


def _has_row_names(head: list[Record], are_numbers: bool, delimiter: str) -> bool:
    """Whether the header is one field short because R's `write.table` wrote it."""
    first, *rows = head
    if {len(row.fields) for row in rows} != {len(first.fields) + 1}:
        return False
    if not any(row.fields[-1] for row in rows):
        return False
    if all(first.quoted()) and all(row.quoted()[0] for row in rows):
        return are_numbers or len(first.fields) > 1
    counted = [str(number + 1) for number in range(len(rows))]
    is_table = delimiter == "\t" and len(first.fields) > 1 and len(rows) > 1
    return is_table and [row.fields[0] for row in rows] == counted


def _filled(record: Record) -> list[str]:
    return [field.strip() for field in record.fields if field.strip()]


def _may_be_title(title: Record, header: Record) -> bool:
    filled = _filled(title)
    if len(title.fields) == len(header.fields) == len(filled) + 1 and not title.fields[0]:
        return False  # a header above row names
    is_note = len(filled) == 2 and filled[0].endswith(":") and not filled[1].endswith(":")
    return is_note or len(filled) < len(_filled(header))


def _title_length(head: list[Record], names: Sequence[str] | None) -> int:
    """The number of title records above the header, or 0 if that is ambiguous."""
    for count, record in enumerate(head[:_MAX_TITLE_LINES]):
        fields, above, below = _filled(record), head[:count], head[count + 1 :]
        if not above or len(fields) < 2:
            continue
        width = len(record.fields)
        is_narrower = all(_may_be_title(title, record) for title in above)
        if names is not None:
            if is_narrower and is_header(fields, names):
                return count
            continue
        if is_narrower and all(record.quoted()) and _has_row_names(head[count:], False, ""):
            return count
        widths = Counter(len(row.fields) for row in below).most_common(1)
        rows = [row.fields for row in below if len(row.fields) == width]
        if not widths or widths[0][0] != width or looks_like_data(record.fields, rows):
            continue
        heads_numbers = any(
            vote(name) < 0 < sum(vote(row[place]) for row in rows)
            for place, name in enumerate(record.fields)
        )
        is_apart = record.line > above[-1].line + 1 and below[0].line == record.line + 1
        is_phrase = all(len(_filled(t)) == 1 and " " in _filled(t)[0] for t in above)
        are_words = all(re.fullmatch(r"[\w.-]*", field) for field in record.fields)
        if is_narrower and (heads_numbers or is_apart or (is_phrase and are_words)):
            return count
        if count == 1 and heads_numbers and is_apart and are_words:  # a title with a comma in it
            return count
    return 0


def _has_bare_value(records: Iterable[Record]) -> bool:
    pairs = (pair for r in records for pair in zip(r.fields, r.quoted(), strict=True))
    return any(field.strip() and not is_quoted for field, is_quoted in pairs)


def _marks_text(head: list[Record], delimiter: str) -> bool:
    """Whether quoted cells are text: true if the header is quoted but some cell is not."""
    first = head[0]
    has_spare_quotes = any(
        is_quoted and not any(mark in field for mark in f'"\r\n{delimiter}')
        for field, is_quoted in zip(first.fields, first.quoted(), strict=True)
    )
    is_typed = len(first.fields) == 1 or _has_bare_value(head)
    return (has_spare_quotes or all(first.quoted())) and is_typed


def _cells(record: Record, marks_text: bool) -> list[str]:
    cells = record.fields
    if marks_text:
        cells = [
            Text(cell) if is_quoted and cell and not is_list(cell) else cell
            for cell, is_quoted in zip(cells, record.quoted(), strict=True)
        ]
    return [unescape(cell) for cell in cells] if ESCAPE in "".join(cells) else cells


def is_list(cell: str) -> bool:
    return "[" in cell and isinstance(literal(cell), list)


def _header_names(fields: list[str], place: str) -> tuple[str, ...]:
    names = [f.removeprefix(ESCAPE) if f.startswith(ESCAPE) else f.strip() for f in fields]
    while names and not names[-1]:
        names.pop()
    problem = ""
    if not names or "" in names:
        problem = f"column {[*names, ''].index('') + 1} has no name"
    elif len(set(names)) < len(names):
        problem = f"the name {next(n for n in names if names.count(n) > 1)!r} stands twice"
    if problem:
        raise DataError(
            f"{place} is no header: {problem}.",
            fix="name the columns with column_names= (--names), adding header=True (--header) if "
            f"this line is not data; or {_SKIP_TITLE}.",
        )
    return tuple(names)


def _is_surely_header(head: list[Record]) -> bool:
    first = head[0]
    return first.fields[0].startswith(ESCAPE) or (all(first.quoted()) and _has_bare_value(head[1:]))


def looks_like_data(fields: Sequence[str], following: Sequence[Sequence[str]]) -> bool:
    """Whether a would-be header holds numbers, or a value that recurs in its column.

    Years and runs such as 0, 1, 2 count as names if the line also has other names.
    """
    names = [field.strip() for field in fields]
    numbers = [name for name in names if name.isdigit()]
    counts = [list(map(str, range(first, first + len(numbers)))) for first in (0, 1)]
    if 3 <= len(numbers) < len(names) and numbers in counts:
        return False
    rows = [row for row in following if len(row) == len(names) and list(row) != names]
    recurs = any(
        sum(row[place].strip() == name for row in rows) > 1
        for place, name in enumerate(names)
        if name
    )
    return recurs or any(map(_DATA.fullmatch, names)) or len(numbers) == len(names)


def _check_not_data(names: tuple[str, ...], following: list[list[str]], place: str) -> None:
    if looks_like_data(names, following):
        raise DataError(
            f"{place} is no header: {listed(names)} look like data.",
            fix="name the columns with column_names= (--names), or if it is a header, pass "
            "header=True (--header).",
        )
