"""Find the types of a text file's columns, and the step that reads CSV and TSV files."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lodflow_core.base import listed, shorten
from lodflow_core.errors import DataError
from lodflow_datasets.columns import ColumnType
from lodflow_datasets.formats.cells import (
    has_decimal_comma,
    is_gap,
    literal,
    vote,
    with_decimal_point,
)
from lodflow_datasets.formats.delimited import Dialect, Table
from lodflow_datasets.pipeline.node import Rereadable, Run
from lodflow_datasets.values import (
    MAX_RANK,
    InexactIntegerError,
    Row,
    UnfitValueError,
    as_value,
    cast_value,
    check_exact,
    element_type,
    is_untyped,
    rank_of,
    shape_of,
)

Cells = tuple[Path, int, Sequence[Any]]  # a file, a line, and a cell for each column
LEAVE_OUT = "leave the column out with columns_list= (--columns)"
_MAX_EXACT_FLOAT = 2**53


class _NotANumberError(UnfitValueError):
    """A cell of a numeric column spells something else."""


def _as_text(name: str) -> str:
    return f"read the column as text with column_types={{{name!r}: 'str'}} (--text)"


def _mapped(item: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    if isinstance(item, list) and depth < MAX_RANK:
        return [_mapped(part, change, depth + 1) for part in item]
    return change(item)


def _leaves(item: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(item, found.append)
    return found


def _to_value(item: Any, dtype: np.dtype[Any] | None) -> Any:
    """Convert a parsed cell. A null inside a list is NaN, or "" in text."""
    try:
        return as_value(item)
    except InexactIntegerError:
        if dtype is None or dtype.kind != "f":
            raise
    except UnfitValueError:
        leaves = _leaves(item)
        if None not in leaves:
            raise
        is_text = str in map(type, leaves) or (dtype is not None and dtype.kind == "U")
        if bool in map(type, leaves) or (dtype is not None and dtype.kind in "biu"):
            raise UnfitValueError(f"{shorten(item)} holds null", "fill it in.") from None
        gap = "" if is_text else math.nan
        return _to_value(_mapped(item, lambda leaf: gap if leaf is None else leaf), dtype)
    # The column was declared as floats, so its integers may be rounded.
    try:
        return as_value(_mapped(item, lambda leaf: float(leaf) if type(leaf) is int else leaf))
    except OverflowError:
        raise UnfitValueError(f"{shorten(item)} does not fit the column's type, {dtype}") from None


class _Inference:
    """The type of a column so far. Whole numbers among floats or gaps are floats."""

    def __init__(self, name: str) -> None:
        self.name, self.rank = name, 0
        self._element: str | None = None
        self._shape: tuple[int, ...] | None = None  # -1 on each axis that varies
        self._saw_empty_list = self._saw_gap = False
        self._inexact: DataError | None = None  # for the first integer that a float would round

    def add(self, item: Any, place: str) -> None:
        if item is None:
            self._saw_gap = True
            return
        value = _to_value(item, None)
        if is_untyped(value) and (self.rank or self._element is None):
            self._saw_empty_list, self.rank = True, max(self.rank, 1)
            return
        element, rank = element_type(value), rank_of(value)
        if self._element is None:
            self._element, self.rank = element, max(rank, self._saw_empty_list)
        kinds = {element, self._element}
        if value.size == 0:
            kinds = {self._element}
        if rank != self.rank or not (len(kinds) == 1 or kinds <= {"int64", "uint64", "float64"}):
            raise UnfitValueError(
                f"{shorten(value.tolist())} is {ColumnType(element, (-1,) * rank)}, but the lines "
                f"before it hold {ColumnType(self._element, (-1,) * self.rank)}",
                "give a column one type in every line"
                + (f", or {_as_text(self.name)}." if rank == self.rank else "."),
            )
        self._element = min(kinds, key=["float64", "uint64", self._element, element].index)
        if (shape := shape_of(value)) != self._shape:
            pairs = zip(shape, self._shape or shape, strict=True)
            self._shape = tuple(size if size == earlier else -1 for size, earlier in pairs)
        if self._inexact is None and element in ("int64", "uint64"):
            try:
                check_exact(_leaves(item) if _is_large(value) else ())
            except InexactIntegerError as unfit:
                self._inexact = _located(unfit, place, self.name)

    def depth(self) -> int | None:
        """How many leading axes vary, or None if no line had a value."""
        if self._shape is None:
            return None
        has_empty_rows = self.rank > 0 and (self._saw_gap or self._saw_empty_list)
        return max(ColumnType(None, self._shape).depth, int(has_empty_rows))

    def dtype(self) -> np.dtype[Any]:
        element = self._element or "float64"
        if self._saw_gap and not self.rank and element in ("int64", "uint64"):
            element = "float64"
        if element == "float64" and self._inexact is not None:
            raise self._inexact
        return np.dtype(element)


def _is_large(value: Any) -> bool:
    if value.ndim == 0:
        return bool(abs(value.item()) >= _MAX_EXACT_FLOAT)
    return bool((np.abs(np.asarray(value, np.float64)) >= _MAX_EXACT_FLOAT).any())


def _located(unfit: UnfitValueError, place: str, name: str) -> DataError:
    if isinstance(unfit, InexactIntegerError):
        unfit.fix = f"{_as_text(name)}, or as 'float64' if it may be rounded."
    elif isinstance(unfit, _NotANumberError):
        unfit.fix = f"write numbers like -1234.5, leave a missing one empty, or {_as_text(name)}."
    return unfit.at(place, name)


class TextRows(Rereadable):
    """Base of the text sources. Subclasses implement `records` and `parse`.

    Inferring the types of undeclared columns takes one pass over the files.
    """

    def __init__(self, paths: Sequence[Path], kind: str) -> None:
        super().__init__(recipe=(kind,))
        self.paths = paths
        self.declared: dict[str, Any] = {}  # a NumPy dtype, or "str"
        self.defaults: dict[str, Any] = {}
        self._shapes: dict[str, tuple[int, ...] | None] = {}

    def identity(self) -> object:
        return [path.stat().st_size for path in self.paths]

    def records(self) -> Iterator[Cells]:
        raise NotImplementedError

    def parse(self, cell: Any, kind: Any) -> Any:
        """Return a cell as Python's numbers, text and lists, or None for a gap. `kind` is its
        column's type, or None while that is sought."""
        raise NotImplementedError

    @cached_property
    def text_columns(self) -> set[str]:
        """The columns whose cells are text as they stand."""
        return {name for name, kind in self.declared.items() if isinstance(kind, str)}

    def count(self, run: Run) -> int:
        return sum(1 for _ in self.records())

    @cached_property
    def _inferred(self) -> dict[str, _Inference]:
        """What one pass shows of the columns that are neither declared nor text."""
        known = self.text_columns | self.declared.keys()
        sought = {name: _Inference(name) for name in self.columns if name not in known}
        for path, line, cells in self.records() if sought else ():
            place = f"{path}, line {line}"
            for name, cell in zip(self.columns, cells, strict=True):
                try:
                    if name in sought:
                        sought[name].add(self.parse(cell, None), place)
                except UnfitValueError as unfit:
                    raise _located(unfit, place, name) from None
        return sought

    @cached_property
    def _kinds(self) -> list[Any]:
        # np.dtype("str") stands for parsed strings, and "str" for a cell's own text.
        inferred = {name: column.dtype() for name, column in self._inferred.items()}
        kinds = dict.fromkeys(self.text_columns, "str") | self.declared | inferred
        return [kinds[name] for name in self.columns]

    def depths(self) -> dict[str, int]:
        if len(self._inferred) < len(self.columns):
            return super().depths()
        found = {name: column.depth() for name, column in self._inferred.items()}
        return {name: depth for name, depth in found.items() if depth is not None}

    def _filled_shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of the column's first value that is neither a gap nor `[]`."""
        if name not in self._shapes:
            place, shape = self.columns.index(name), None
            kind = self._kinds[place]
            with contextlib.suppress(DataError, UnfitValueError):  # reported with its line
                for *_, cells in self.records():
                    if (item := self.parse(cells[place], kind)) is not None:
                        shape = shape_of(_to_value(item, np.dtype(kind)))
                        if shape != (0,):
                            break
            self._shapes[name] = shape
        return self._shapes[name]

    def _value(self, name: str, cell: Any, kind: Any) -> Any:
        item, dtype = self.parse(cell, kind), np.dtype(kind)
        if name in self.defaults and (item is None or item == ""):
            item = self.defaults[name]
        if item is None:
            if not self._filled_shape(name) and dtype.kind not in "fU":
                raise UnfitValueError(
                    f"the value is missing, and {dtype.name} has no NaN to stand for it",
                    f"fill it in, or read the column with column_types={{{name!r}: 'float32'}}.",
                )
            item = [] if self._filled_shape(name) else "" if dtype.kind == "U" else math.nan
        value = _to_value(item, dtype)
        if dtype.kind in "iu" and value.dtype.kind == "f" and _is_large(value):
            raise UnfitValueError(
                f"{shorten(cell)} is written as a float, and too large for one to be exact",
                "write the whole number without a point or an exponent.",
            )
        value = cast_value(value, dtype)
        if value.shape != (0,):
            return value
        return value.reshape(0, *(max(size, 0) for size in (self._filled_shape(name) or ())[1:]))

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        kinds = self._kinds
        for path, line, cells in islice(self.records(), start, None):
            row = []
            for name, cell, kind in zip(self.columns, cells, kinds, strict=True):
                try:
                    row.append(self._value(name, cell, kind))
                except UnfitValueError as unfit:
                    raise _located(unfit, f"{path}, line {line}", name) from None
            yield tuple(row)


class DelimitedRows(TextRows):
    def __init__(self, paths: Sequence[Path], dialect: Dialect) -> None:
        super().__init__(paths, "delimited")
        self.dialect = dialect
        self.columns = self.all_columns = dialect.open(paths[0]).names
        self._decimal_commas: dict[Path, bool] = {}

    def _table(self, path: Path) -> Table:
        names, rows, delimiter = self.dialect.open(path)
        if set(names) != set(self.all_columns):
            raise DataError(
                f"{path} has the columns {listed(names)}, but {self.paths[0]} has "
                f"{listed(self.all_columns)}."
            )
        places = [names.index(name) for name in self.columns]
        chosen = ((line, [cells[place] for place in places]) for line, cells in rows)
        return Table(self.columns, chosen, delimiter)

    def count(self, run: Run) -> int:
        return sum(1 for path in self.paths for _ in self._table(path).rows)

    def records(self) -> Iterator[Cells]:
        numeric = [at for at, name in enumerate(self.columns) if name not in self.text_columns]
        for path in self.paths:
            table = self._table(path)
            has_commas = table.delimiter == ";" and self._has_decimal_commas(path, numeric)
            for line, cells in table.rows:
                for at in numeric if has_commas else ():
                    number = with_decimal_point(cells[at])
                    if number is None and "." in cells[at] and "[" not in cells[at]:
                        unfit = UnfitValueError(
                            f"{shorten(cells[at])} has a point, but the file has decimal commas",
                            f"use one decimal mark, or {_as_text(self.columns[at])}.",
                        )
                        raise unfit.at(f"{path}, line {line}", self.columns[at])
                    cells[at] = number or cells[at]
                yield path, line, cells

    def _has_decimal_commas(self, path: Path, numeric: list[int]) -> bool:
        if numeric and path not in self._decimal_commas:
            with contextlib.suppress(DataError):  # reported when its line is reached
                cells = (row[at] for _, row in self._table(path).rows for at in numeric)
                self._decimal_commas[path] = any(map(has_decimal_comma, cells))
        return self._decimal_commas.get(path, False)

    @cached_property
    def text_columns(self) -> set[str]:
        """The columns declared as text, and those where at most half of the cells are numeric."""
        votes = {name: 0 for name in self.columns if name not in self.declared}
        for path in self.paths if votes else ():
            for _, cells in self._table(path).rows:
                for name, cell in zip(self.columns, cells, strict=True):
                    if name in votes:
                        votes[name] += vote(cell)
        declared = {name for name, kind in self.declared.items() if isinstance(kind, str)}
        return declared | {name for name, total in votes.items() if total <= 0}

    def parse(self, cell: str, kind: Any) -> Any:
        if isinstance(kind, str):
            return str(cell)
        item = literal(cell)
        if item is None and kind is not None and cell.strip().isdecimal():
            item = literal(cell.strip().lstrip("0") or "0")
        if item is None and not is_gap(cell):
            raise _NotANumberError(
                f"{shorten(cell)} is not a number or a list of them, as the column's values are"
            )
        return item
