"""The steps that read CSV, TSV and JSON Lines files, and find their columns' types."""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lodflow_core.errors import DataError
from lodflow_datasets.arguments import listed, nearest, shorten
from lodflow_datasets.columns import ColumnType
from lodflow_datasets.formats.delimited import Dialect
from lodflow_datasets.formats.lines import file_lines
from lodflow_datasets.pipeline.node import Rereadable, Run
from lodflow_datasets.values import (
    Row,
    UnfitValueError,
    as_value,
    cast_value,
    element_type,
    is_untyped,
    rank_of,
    shape_of,
)

_Record = tuple[Path, int, Sequence[Any]]  # a file, a line, and a cell for each column
# Not Python's own syntax, which would also take "1_000", and make 7 of the code "007".
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"[-+]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|nan|inf)", re.I)
_FORMATTED_NUMBER = re.compile(r"[-+\u2212(]?[$€£¥]?\s?[0-9][0-9.,'\s]*[%$€£¥)-]?")
_BOOLEANS = {"true": True, "false": False}
_AS_TEXT = "read the column as text with column_types={name: 'str'} (--text NAME)"


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {twice!r} stands twice")
    return record


_decode_json = json.JSONDecoder(object_pairs_hook=_refuse_repeats).decode


class _Inference:
    """The type of a column so far. Whole numbers among floats are floats."""

    def __init__(self) -> None:
        self.element: str | None = None
        self._rank = 0
        self._saw_empty_list = False

    def add(self, value: Any) -> None:
        if is_untyped(value) and (self._rank or self.element is None):
            self._saw_empty_list = True
            return
        element, rank = element_type(value), rank_of(value)
        if self.element is None:
            self.element, self._rank = element, max(rank, self._saw_empty_list)
        kinds = {element, self.element}
        if value.size == 0:
            kinds = {self.element}
        if rank != self._rank or not (len(kinds) == 1 or kinds <= {"int64", "uint64", "float64"}):
            raise UnfitValueError(
                f"{shorten(value.tolist())} is {ColumnType(element, (-1,) * rank)}, but the lines "
                f"before it hold {ColumnType(self.element, (-1,) * self._rank)}",
                "give a column one type in every line.",
            )
        self.element = min(kinds, key=["float64", "uint64", self.element, element].index)


class TextRows(Rereadable):
    """Subclasses give the records and parse a cell. A column with no declared type takes a pass
    over the files to find it."""

    def __init__(self, paths: Sequence[Path], kind: str) -> None:
        super().__init__(recipe=(kind,))
        self.paths = paths
        self.declared: dict[str, Any] = {}  # a NumPy dtype, or "str"
        self.defaults: dict[str, Any] = {}
        self._empty_shapes: dict[str, tuple[int, ...]] = {}

    def identity(self) -> object:
        return [path.stat().st_size for path in self.paths]

    def records(self) -> Iterator[_Record]:
        raise NotImplementedError

    def parse(self, cell: Any, kind: Any) -> Any:
        """Return a cell as a value. `kind` is its column's type, or None while that is sought."""
        raise NotImplementedError

    def text_columns(self, names: list[str]) -> set[str]:
        """Which of these columns hold text that need not be parsed."""
        return set()

    def count(self, run: Run) -> int:
        return sum(1 for _ in self.records())

    @cached_property
    def _kinds(self) -> list[Any]:
        unknown = [name for name in self.columns if name not in self.declared]
        known: dict[str, Any] = dict.fromkeys(self.text_columns(unknown) if unknown else (), "str")
        sought = {name: _Inference() for name in unknown if name not in known}
        for path, line, cells in self.records() if sought else ():
            for name, cell in zip(self.columns, cells, strict=True):
                try:
                    if name in sought:
                        sought[name].add(self.parse(cell, None))
                except UnfitValueError as unfit:
                    raise unfit.at(f"{path}, line {line}", name) from None
        # np.dtype("str") stands for parsed lists of strings, and "str" for a cell's own text.
        kinds = {
            name: np.dtype(found.element or "float64") for name, found in sought.items()
        } | known
        return [self.declared.get(name, kinds.get(name)) for name in self.columns]

    def _empty_shape(self, name: str) -> tuple[int, ...]:
        """The shape of `[]`: it has the other axes of the column's first value that is filled."""
        if name not in self._empty_shapes:
            place = self.columns.index(name)
            shape: tuple[int, ...] = ()
            values = (self.parse(cells[place], self._kinds[place]) for *_, cells in self.records())
            with contextlib.suppress(DataError, UnfitValueError):  # reported with its line
                shape = next((shape_of(value) for value in values if value.shape != (0,)), ())
            self._empty_shapes[name] = (0, *(max(size, 0) for size in shape[1:]))
        return self._empty_shapes[name]

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        kinds = self._kinds
        for path, line, cells in islice(self.records(), start, None):
            row = []
            for name, cell, kind in zip(self.columns, cells, kinds, strict=True):
                try:
                    if name in self.defaults and not cell:
                        cell = str(self.defaults[name])
                    value = cast_value(self.parse(cell, kind), np.dtype(kind))
                    row.append(
                        value.reshape(self._empty_shape(name)) if value.shape == (0,) else value
                    )
                except UnfitValueError as unfit:
                    raise unfit.at(f"{path}, line {line}", name) from None
            yield tuple(row)


def _literal(cell: str) -> Any:
    """Return the number, truth value or list that a cell spells, or None."""
    text = cell.strip()
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if text.startswith("["):
        try:
            return _decode_json(text)
        except (ValueError, RecursionError):
            return None
    return _BOOLEANS.get(text.lower())


class DelimitedRows(TextRows):
    def __init__(self, paths: Sequence[Path], dialect: Dialect) -> None:
        super().__init__(paths, "delimited")
        self.dialect = dialect
        self.columns = self.all_columns = dialect.open(paths[0])[0]

    def records(self) -> Iterator[_Record]:
        for path in self.paths:
            names, records = self.dialect.open(path)
            if set(names) != set(self.all_columns):
                raise DataError(
                    f"{path} has the columns {listed(names)}, but {self.paths[0]} has "
                    f"{listed(self.all_columns)}."
                )
            places = [names.index(name) for name in self.columns]
            for line, fields in records:
                yield path, line, [fields[place] for place in places]

    def text_columns(self, names: list[str]) -> set[str]:
        """Those where at most half of the cells that are filled look like numbers or lists."""
        balance = dict.fromkeys(names, 0)
        for _, _, cells in self.records():
            for name, cell in zip(self.columns, cells, strict=True):
                if name in balance and cell.strip():
                    balance[name] += 1 if _looks_like_data(cell) else -1
        return {name for name in names if balance[name] <= 0}

    def parse(self, cell: str, kind: Any) -> Any:
        if isinstance(kind, str):
            return as_value(cell)
        literal = _literal(cell)
        if literal is None and kind is not None and cell.strip().isdecimal():
            literal = _literal(cell.strip().lstrip("0") or "0")
        if literal is None:
            raise UnfitValueError(
                f"{shorten(cell)} is not a number or a list of them, as the column's values are",
                f"write numbers like -1234.5, pass header=True for a header, or {_AS_TEXT}.",
            )
        return as_value(literal)


def _looks_like_data(cell: str) -> bool:
    """Also true of "1,5" and "12%", so that such a column is refused and not taken for text."""
    text = cell.strip()
    is_code = text.isdigit() or len(text.split()) > 1 or text.count(".") > 1
    return _literal(text) is not None or (not is_code and bool(_FORMATTED_NUMBER.fullmatch(text)))


class JsonLinesRows(TextRows):
    def __init__(self, paths: Sequence[Path], encoding: str | None) -> None:
        super().__init__(paths, "json lines")
        self._encoding = encoding
        first = next(self._objects(), None)
        if first is None or not first[2]:
            raise DataError(f"{paths[0]} holds no object with keys, so it has no columns.")
        self.columns = tuple(first[2])
        self.allows_other_keys = False

    def _objects(self) -> Iterator[tuple[Path, int, dict[str, Any]]]:
        for path in self.paths:
            for line, text in file_lines(path, self._encoding):
                if not text.isspace():
                    yield path, line, _json_object(text, path, line)

    def records(self) -> Iterator[_Record]:
        wanted = set(self.columns)
        for path, line, record in self._objects():
            if record.keys() != wanted and not (self.allows_other_keys and wanted <= record.keys()):
                missing = [name for name in self.columns if name not in record]
                extra = [name for name in record if name not in wanted]
                problem = (
                    f"lacks the key {missing[0]!r}" if missing else f"adds the key {extra[0]!r}"
                )
                raise DataError(
                    f"{path}, line {line} {problem}; the columns are {listed(self.columns)}.",
                    nearest(missing[0], extra) if missing else "",
                    fix="give every line the same keys, or choose with columns_list= (--columns).",
                )
            yield path, line, [record[name] for name in self.columns]

    def parse(self, cell: Any, kind: Any) -> Any:
        if cell is None or isinstance(cell, dict):
            raise UnfitValueError(
                f"the value is {'null' if cell is None else 'an object'}, which no tensor can hold",
                "mend the line, or leave the column out with columns_list= (--columns).",
            )
        return as_value(cell)


def _json_object(text: str, path: Path, line: int) -> dict[str, Any]:
    try:
        record = _decode_json(text)
        if isinstance(record, dict):
            return record
        problem = "it is not an object"
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError as error:
        problem = str(error)
    except RecursionError:
        problem = "it is nested too deeply"
    if line == 1 and text.lstrip().startswith("["):
        problem = "it begins an array, and JSON Lines has none around its rows"
    raise DataError(
        f"{path}, line {line} is not a JSON object: {problem}.",
        f"The line is {shorten(text.strip())}.",
        fix="write each row as one whole JSON object on a line of its own.",
    )
