"""Split the lines of CSV and TSV files into fields."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple, TypeVar

from lodflow_core.base import listed, shorten
from lodflow_core.errors import DataError, plural
from lodflow_datasets.formats.cells import vote
from lodflow_datasets.formats.lines import BOM, MAX_LINE, SAMPLE_LINES, Line

_T = TypeVar("_T")
_CR = "\udc0d"  # stands in for a CR that `csv` would take for a line end; no decoded text has it
_QUOTED = r'"(?:[^"]|"")*+"'
_R_QUOTED = r'"(?:\\"|[^"])*+"'  # R's write.table puts a backslash before a quote


class Record(NamedTuple):
    line: int
    fields: list[str]
    source: str = ""  # the record as written, if it has quotes that are not text

    def quoted(self) -> list[bool]:
        """Which fields stood in quotes. The `csv` module does not tell."""
        if not self.source:
            return [False] * len(self.fields)
        flags, at = [], 0
        for field in self.fields:
            while self.source.startswith(" ", at) and not field.startswith(" "):
                at += 1
            flags.append(self.source.startswith('"', at))
            at += len(field) + 1 + (2 + field.count('"') if flags[-1] else 0)
        return flags


def peek(items: Iterator[_T], count: int = SAMPLE_LINES) -> tuple[list[_T], Iterator[_T]]:
    """Return the first items and the rest. An error among the first is deferred to the rest."""
    head: list[_T] = []

    def failing(error: DataError) -> Iterator[_T]:
        yield from ()
        raise error

    try:
        head.extend(islice(items, count))
    except DataError as error:
        if not head:
            raise
        return head, failing(error)
    return head, items


def csv_records(
    lines: Iterable[Line],
    name: str,
    delimiter: str,
    is_spaced: bool = False,
    keeps_empty_rows: bool = False,
) -> Iterator[Record]:
    """Split lines in which quotes enclose a field, leaving out blank ones."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    read: list[Line] = []

    def texts() -> Iterator[str]:
        for number, text in lines:
            text = text if read else text.removeprefix(BOM)  # files that were joined have several
            read.append((number, text))
            body = text.rstrip("\r\n")
            yield body.replace("\r", _CR) + text[len(body) :] if "\r" in body else text

    try:
        for fields in csv.reader(
            texts(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced
        ):
            number, source = read[0][0], "".join(text for _, text in read)
            read.clear()
            if "\r" in source:
                fields = [field.replace(_CR, "\r") for field in fields]
            if '"' in source:
                yield Record(number, fields, source)
            elif any(map(str.strip, fields)) or (keeps_empty_rows and len(fields) > 1):
                yield Record(number, fields)
    except csv.Error as error:
        raise DataError(
            f"{name}, line {read[0][0]}: a quoted field is malformed ({error}).",
            f"The line is {shorten(read[0][1].rstrip())}.",
            fix='close the quote, and write a quote inside a field as "".',
        ) from None


def find_delimiter(lines: Sequence[Line], width: int | None) -> str:
    """The delimiter that gives most lines the same number of fields: `width`, if it is known."""
    unquoted = re.sub(_QUOTED, "x", "".join(text for _, text in lines))
    texts = [text for text in re.split(r"[\r\n]", unquoted) if text.strip()] or [""]
    usual = next((mark for mark in ",\t;" if mark in texts[0]), None)
    # Spreadsheets write ";" where the comma is the decimal mark.
    are_commas_decimal = not re.search(r"(?<!\d),|,(?!\d)", unquoted)

    def merit(mark: str) -> tuple[bool, ...]:
        count, share = Counter(text.count(mark) for text in texts).most_common(1)[0]
        is_even = count > 0 and 2 * share > len(texts)
        fits = is_even and width in (None, count + 1)
        fits_first = fits and texts[0].count(mark) == count
        return fits_first, fits_first and mark == ";" and are_commas_decimal, fits, mark == usual

    return max(",\t;", key=merit)


def tsv_records(
    lines: Iterator[Line],
    name: str,
    is_header: Callable[[list[str]], bool],
    delimiter: str = "\t",
    quoted: bool | None = None,
) -> Iterator[Record]:
    """Split TSV lines. Quotes are plain text unless the file looks quoted, as by R or pandas."""
    width = 0  # of the widest line so far
    while line := next(lines, None):
        text = line[1].removeprefix(BOM)
        if quoted is None and '"' in text:
            fields = text.rstrip("\r\n").split(delimiter)
            is_top = width == 0 or width == 1 < len(fields)
            quoted = is_top and any(map(_is_quoted, fields))
            if not (quoted and is_header([field.strip('"') for field in fields])):
                head, rest = peek(chain([line], lines))
                lines = chain(head[1:], rest)
                quoted = quoted and _quotes_all_text(head, delimiter)
                quoted = quoted or _quotes_where_needed(head, delimiter, width)
        if quoted:
            doubled = ((n, _with_doubled_quotes(t, delimiter)) for n, t in chain([line], lines))
            yield from csv_records(doubled, name, delimiter)
            return
        if text.strip():
            fields = text.rstrip("\r\n").split(delimiter)
            width = max(width, len(fields))
            yield Record(line[0], fields)


def _is_quoted(field: str) -> bool:
    return bool(re.fullmatch(_QUOTED, field) or re.fullmatch(_R_QUOTED, field))


def _quotes_all_text(lines: list[Line], delimiter: str) -> bool:
    """Whether only numbers and gaps stand without quotes, as R writes."""
    rows = [text.rstrip("\r\n").split(delimiter) for _, text in lines if text.strip()]
    return len(rows) > 1 and all(
        _is_quoted(field) if '"' in field else vote(field) >= 0 for field in chain(*rows)
    )


def _quotes_where_needed(lines: list[Line], delimiter: str, width: int) -> bool:
    """Whether just those fields are quoted that must be, as pandas and spreadsheets write."""
    records: list[Record] = []
    try:
        records.extend(csv_records(lines, "", delimiter))
    except DataError:
        # Only a field that the end of the sample cuts short may be malformed.
        if len(lines) < SAMPLE_LINES or not records or records[-1].line < lines[-20][0]:
            return False
    for record in records:
        for field, is_quoted in zip(record.fields, record.quoted(), strict=True):
            if is_quoted != any(mark in field for mark in f'"\n{delimiter}') and "\r" not in field:
                return False
        # Two stray quotes can enclose whole rows, and then each line has a row's width.
        texts = record.source.rstrip("\r\n").split("\n")
        if len(texts) > 1 and {t.count(delimiter) + 1 for t in texts} == {len(record.fields)}:
            return False
    widths = {len(record.fields) for record in records}
    return len(widths) == 1 and width in (0, *widths)


def _with_doubled_quotes(line: str, delimiter: str) -> str:
    """Respell the quotes of a line that parses only with R's backslashes."""
    if '\\"' not in line:
        return line
    mark = re.escape(delimiter)
    parses = [
        re.fullmatch(rf'(?:(?:{quoted}|[^"{mark}]*+)(?:{mark}|[\r\n]*\Z))*+', line)
        for quoted in (_QUOTED, _R_QUOTED)
    ]
    return line.replace('\\"', '""') if parses[1] and not parses[0] else line


def fit_fields(fields: list[str], columns: Sequence[str], place: str, hint: str = "") -> list[str]:
    """Return one field for each column, dropping empty fields after the last."""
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
    if extra and any("\r" in field for field in fields):
        hint = "The line holds a CR, which ends no line in a file whose other lines end with LF."
    raise DataError(
        f"{place} has {plural(len(fields), 'field')} for "
        f"{plural(width, 'column')} ({listed(columns)}).",
        problem,
        hint,
        fix="mend the line; a separator inside a value, or a missing one, does this.",
    )
