"""Parse the text of a CSV or TSV cell. Readers and writers share these rules."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Any

# An apostrophe makes a spreadsheet take a cell as text. The invisible word joiner after it tells
# our apostrophe from one that belongs to the data, so only ours is removed on reading.
ESCAPE = "'\u2060"
_GAPS = frozenset({"", "NA", "#N/A", "NULL", "null"})
# Not Python's own syntax, which would also take "1_000", and make 7 of the code "007".
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_FLOAT = re.compile(
    r"[-+]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|nan|inf(inity)?)", re.I
)
_FORMATTED_NUMBER = re.compile(r"[-+\u2212(]?[$€£¥]?\s?[0-9][0-9.,'\s]*[%$€£¥)-]?")
_COMMA_NUMBER = re.compile(
    r"[-+]?([1-9][0-9]{0,2}([.\s][0-9]{3})+|[0-9]+)(,[0-9]+([eE][-+]?\d+)?)?"
)
_BOOLEANS = {"true": True, "false": False}
_MAX_DIGITS = 400  # more than any float has, and fewer than `int` accepts


class Text(str):
    """A cell that its file marks as text, by quotes or by `ESCAPE`."""

    __slots__ = ()


def is_numeral(cell: str) -> bool:
    """Whether the cell is a number and nothing else, which no spreadsheet would run."""
    return bool(_FLOAT.fullmatch(cell) or _COMMA_NUMBER.fullmatch(cell))


def unescape(cell: str) -> str:
    return Text(cell.removeprefix(ESCAPE)) if cell.startswith(ESCAPE) else cell


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {twice!r} stands twice")
    return record


decode_json = json.JSONDecoder(object_pairs_hook=_refuse_repeats).decode


def literal(cell: str) -> Any:
    """Return the number, truth value or list that a cell spells, or None."""
    text = cell.strip()
    if _INTEGER.fullmatch(text):
        return int(text) if len(text) <= _MAX_DIGITS else None
    if _FLOAT.fullmatch(text):
        return float(text)
    if text.startswith("["):
        try:
            return decode_json(text)
        except (ValueError, RecursionError):
            return None
    return _BOOLEANS.get(text.lower())


def is_gap(cell: str) -> bool:
    """Whether a cell stands for a missing value, in a column that is not text."""
    return cell.strip() in _GAPS


def has_decimal_comma(cell: str) -> bool:
    return "," in cell and bool(_COMMA_NUMBER.fullmatch(cell.strip()))


def with_decimal_point(cell: str) -> str | None:
    """Respell "1.234,5" as "1234.5". None for a cell that is no such number."""
    if not _COMMA_NUMBER.fullmatch(cell.strip()):
        return None
    return re.sub(r"[.\s]", "", cell).replace(",", ".")


def vote(cell: str) -> int:
    """Return 1 for a number or a list, -1 for text, and 0 for a missing value.

    A column is numeric if its votes sum to more than 0. "1,5" and "12%" count as numbers, so that
    such a column raises an error instead of silently becoming text.
    """
    if type(cell) is Text:
        return -1
    if is_gap(cell):
        return 0
    text = cell.strip()
    if literal(text) is not None or has_decimal_comma(text):
        return 1
    is_code = text.isdigit() or " " in text or text.count(".") > 1
    return 1 if not is_code and _FORMATTED_NUMBER.fullmatch(text) else -1
