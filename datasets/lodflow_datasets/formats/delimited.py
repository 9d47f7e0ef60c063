"""Split CSV and TSV files into fields."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from lodflow_core.errors import DataError, plural
from lodflow_datasets.arguments import listed, shorten
from lodflow_datasets.formats.lines import LONGEST_LINE, file_lines
from lodflow_datasets.pipeline.workers import Failure, deferring_errors, raising_errors

_LINES_COMPARED = 100
_DATA = re.compile(r"(?!(19|20)\d\d$)[-+]?\d+(\.\d+)?|\[.*\]")
Fields = tuple[int, list[str]]  # a line's number and its fields


def tab_fields(lines: Iterator[tuple[int, str]], delimiter: str = "\t") -> Iterator[Fields]:
    """Split lines in which a quote is text, leaving out blank ones."""
    for number, line in lines:
        if not line.isspace():
            yield number, line.rstrip("\r\n").split(delimiter)


def fit_fields(fields: list[str], columns: Sequence[str], place: str, hint: str = "") -> list[str]:
    """Return one field for each column. Empty fields beyond the last column mean nothing."""
    width = len(columns)
    if len(fields) == width:
        return fields
    extra = [field for field in fields[width:] if field.strip()]
    if len(fields) > width and not extra:
        return fields[:width]
    if extra:
        problem = f"The value {shorten(extra[0])} follows the last column, {columns[-1]!r}."
    else:
        problem = f"The column {columns[len(fields)]!r} is missing, after {shorten(fields[-1])}."
    raise DataError(
        f"{place} has {plural(len(fields), 'field')} for "
        f"{plural(width, 'column')} ({listed(columns)}).",
        problem,
        hint,
        fix="mend the line; a separator inside a value, or a missing one, does this.",
    )


def is_header(fields: Sequence[str], columns: Sequence[str]) -> bool:
    names = [field.strip().casefold() for field in fields]
    return names[: len(columns)] == [name.casefold() for name in columns]


@dataclass
class Dialect:
    """How to read a delimited file. `delimiter` None means the usual one."""

    is_quoted: bool
    delimiter: str | None
    encoding: str | None
    names: tuple[str, ...] | None
    header: bool | None
    skip_lines: int
    keeps_empty_rows: bool = False  # such as ",,", which is how spreadsheets write a blank line

    @property
    def _is_one_column(self) -> bool:
        return self.names is not None and len(self.names) == 1

    def open(self, path: Path) -> tuple[tuple[str, ...], Iterator[Fields]]:
        """Return the file's columns, and its records with one field for each."""
        lines = islice(file_lines(path, self.encoding), self.skip_lines, None)
        if self.is_quoted:
            records = self._quoted_fields(lines, path)
        else:
            records = tab_fields(lines, self.delimiter or "\t")
        first = next(records, None)
        if first is None:
            if self.names is None:
                raise DataError(f"{path} is empty, so it has no header line to name its columns.")
            return self.names, records
        place = f"{path}, line {first[0]}"
        self._check_delimiter(first[1], place)
        names = self.names or _header_names(first[1], place)
        if self.names is None and self.header is None:
            records = deferring_errors(records)
            following = list(islice(records, _LINES_COMPARED))
            _check_not_data(names, [r[1] for r in following if type(r) is not Failure], place)
            records = raising_errors(chain(following, records))
        recognised = self.header is None and is_header(first[1], names)
        if not (self.names is None or self.header or recognised):
            records = chain([first], records)
        return names, self._fitted(records, names, path, first[0])

    def _fitted(
        self, records: Iterator[Fields], names: tuple[str, ...], path: Path, first_line: int
    ) -> Iterator[Fields]:
        hint = ""
        if self.names is None:
            hint = f"Line {first_line} is read as the header; skip a title with skip_lines=."
        for number, fields in records:
            if len(names) > 1 and tuple(fields) == names and self.header is not False:
                raise DataError(
                    f"{path}, line {number} repeats the header, as when files are joined.",
                    fix="delete the line, or give a list of the files.",
                )
            if len(fields) != len(names):
                fields = fit_fields(fields, names, f"{path}, line {number}", hint)
            hint = hint if len(names) == 1 else ""
            yield number, fields

    def _check_delimiter(self, fields: list[str], place: str) -> None:
        other = re.search(r"[;\t|,]", fields[0])
        if self.delimiter is None and len(fields) == 1 and other and not self._is_one_column:
            raise DataError(
                f"{place} is one field, {shorten(fields[0])}: its separator seems to be "
                f"{other[0]!r}, or it is a title.",
                fix=f"pass field_delim={other[0]!r} (--delimiter), or skip_lines= (--skip-lines).",
            )

    def _quoted_fields(self, lines: Iterator[tuple[int, str]], path: Path) -> Iterator[Fields]:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        read: list[tuple[int, str]] = []
        first = next((line for line in lines if not line[1].isspace()), None)
        if first is None:
            return

        delimiter = self.delimiter or ","
        if self.delimiter is None and not self._is_one_column:
            # Spreadsheets write ";" where the comma is the decimal mark.
            unquoted = "".join(first[1].split('"')[::2])
            delimiter = next((mark for mark in ",\t;" if mark in unquoted), ",")

        def noting(line: tuple[int, str]) -> str:
            read.append(line)
            return line[1]

        # A header written as "a, b, c" shows that the spaces belong to the separator.
        is_spaced = self.names is None and 0 < first[1].count(delimiter) == first[1].count(
            f"{delimiter} "
        )
        texts = map(noting, chain([first], lines))
        try:
            for fields in csv.reader(
                texts, delimiter=delimiter, strict=True, skipinitialspace=is_spaced
            ):
                number, text = read[0]
                read.clear()
                is_kept = self.keeps_empty_rows and len(fields) > 1
                if is_kept or '"' in text or any(map(str.strip, fields)):
                    yield number, fields
        except csv.Error as error:
            raise DataError(
                f"{path}, line {read[0][0]}: a quoted field is malformed ({error}).",
                f"The line is {shorten(read[0][1].rstrip())}.",
                fix='close the quote, and write a quote inside a field as "".',
            ) from None


def _header_names(fields: list[str], place: str) -> tuple[str, ...]:
    names = [field.strip() for field in fields]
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
            fix="name the columns with column_names= (--names), or skip a title with skip_lines= "
            "(--skip-lines).",
        )
    return tuple(names)


def _check_not_data(names: tuple[str, ...], following: list[list[str]], place: str) -> None:
    """Refuse a first line that would be lost as a header: it holds numbers, or the column's own
    values, such as a label. Years and a count such as 0, 1, 2 are names, beside other names."""
    numbers = [name for name in names if name.isdigit()]
    counts = [list(map(str, range(first, first + len(numbers)))) for first in (0, 1)]
    if 3 <= len(numbers) < len(names) and numbers in counts:
        return
    rows = [fields for fields in following if len(fields) == len(names) and tuple(fields) != names]
    recurs = any(sum(row[n].strip() == name for row in rows) > 1 for n, name in enumerate(names))
    if recurs or any(map(_DATA.fullmatch, names)) or len(numbers) == len(names):
        raise DataError(
            f"{place} is no header: {listed(names)} look like data.",
            fix="name the columns with column_names= (--names), or if it is a header, pass "
            "header=True (--header).",
        )
