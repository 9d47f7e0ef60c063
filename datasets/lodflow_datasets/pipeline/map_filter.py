"""Steps that call the user's functions: map and filter."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import Any

from lodflow_core.base import listed, shorten
from lodflow_core.errors import DataError, plural
from lodflow_core.lod import Index
from lodflow_datasets import config
from lodflow_datasets.arguments import column_list
from lodflow_datasets.pipeline.calls import RowCalls
from lodflow_datasets.pipeline.node import ENDLESS, Node, Resized, Run, each_position
from lodflow_datasets.pipeline.randomness import derive_key
from lodflow_datasets.values import Row, as_row


class Replacement:
    """Puts a function's outputs in place of its inputs, or first if their counts differ."""

    def __init__(self, columns: Sequence[str], places: list[int], outputs: Sequence[str]) -> None:
        self.places, self.outputs = places, tuple(outputs)
        self._kept = [place for place in range(len(columns)) if place not in places]
        self.untouched = {columns[place] for place in self._kept}
        self.columns = column_list("output_columns", self.merge(columns, outputs))

    def merge(self, row: Sequence[Any], results: Sequence[Any]) -> Row:
        if len(results) != len(self.places):
            return (*results, *(row[place] for place in self._kept))
        merged = list(row)
        for place, result in zip(self.places, results, strict=True):
            merged[place] = result
        return tuple(merged)

    def results(self, returned: Any, op_name: str) -> Sequence[Any]:
        """Divide what a function returned into one object for each output column."""
        wanted = len(self.outputs)
        is_several = isinstance(returned, tuple) or (isinstance(returned, list) and wanted > 1)
        results = returned if is_several else (returned,)
        if returned is None:
            raise DataError(f"{op_name}: the function returned None.", fix="return the new values.")
        if len(results) != wanted:
            raise DataError(
                f"{op_name}: the function returned {plural(len(results), 'value')} for "
                f"{plural(wanted, 'column')} ({listed(self.outputs)}).",
                fix="name one column for each value in output_columns=.",
            )
        return results


@dataclass
class _MapColumns:
    operations: Sequence[Callable[..., Any]]
    replacement: Replacement

    def __call__(self, position: int, row: Row) -> Row:
        values = tuple([row[place] for place in self.replacement.places])
        for operation in self.operations[:-1]:
            returned = operation(*values)
            values = returned if isinstance(returned, tuple) else (returned,)
        results = self.replacement.results(self.operations[-1](*values), "map")
        converted = as_row(results, self.replacement.outputs, "map: row", position)
        return self.replacement.merge(row, converted)


@dataclass
class _MapRow:
    function: Callable[..., Any]

    def __call__(self, position: int, row: Row) -> Row:
        returned = self.function(*row)
        if returned is None:
            raise DataError("map: the function returned None.", fix="return the new row.")
        is_several = isinstance(returned, tuple | list)
        return as_row(returned if is_several else (returned,), (), "map: row", position)


class _MapBase(Resized):
    keeps_positions = True

    def __init__(self, source: Node, calls: RowCalls) -> None:
        super().__init__(source, recipe=("map",))
        self.random_access, self._calls = source.random_access, calls

    def _apply(self, run: Run, items: Iterator[tuple[int, Row]]) -> Iterator[Row]:
        return self._calls(run, derive_key(run.draw_key, self.salt), items)

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Row]:
        asked: deque[Index] = deque()  # not itertools.tee: the input may read in another thread

        def noting(chunk: Index) -> Index:
            asked.append(chunk)
            return chunk

        positions = each_position(asked.popleft() for _ in count())
        rows = self.input.rows_at(run, map(noting, chunks))
        return self._apply(run, ((next(positions), row) for row in rows))

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        return self._apply(run, enumerate(self.input.rows(run, start), start))


class Map(_MapBase):
    """Replaces some columns with the results of functions applied in turn."""

    def __init__(
        self,
        source: Node,
        operations: Sequence[Callable[..., Any]],
        replacement: Replacement,
        workers: int,
        processes: bool,
    ) -> None:
        function = _MapColumns(operations, replacement)
        super().__init__(source, RowCalls("map", source, function, workers, processes))
        self.columns, self._untouched = replacement.columns, replacement.untouched

    def depths(self) -> dict[str, int]:
        known = self.input.depths()
        return {name: known[name] for name in self._untouched if name in known}


class MapRows(_MapBase):
    """Replaces whole rows. Only a row of the result tells how many columns there are."""

    def __init__(self, source: Node, function: Callable[..., Any]) -> None:
        super().__init__(source, RowCalls("map", source, _MapRow(function)))

    def depths(self) -> dict[str, int]:
        return {}

    def _apply(self, run: Run, items: Iterator[tuple[int, Row]]) -> Iterator[Row]:
        width = None
        for row in super()._apply(run, items):
            if width not in (None, len(row)):
                raise DataError(
                    f"map: the function returned {plural(len(row), 'value')} for one row, and "
                    f"{width} for those before it."
                )
            width = len(row)
            yield row

    @cached_property
    def columns(self) -> tuple[str, ...]:
        row, names = first_row(self), self.input.columns
        return names if row is None or len(row) == len(names) else numbered_columns(len(row))


def numbered_columns(count: int) -> tuple[str, ...]:
    return tuple(f"column_{place}" for place in range(count))


def first_row(node: Node) -> Row | None:
    """Look at the first row, without using up a source or an epoch."""
    with Run.preview(config.current_seed()) as run:
        return next(node.rows(run), None)


@dataclass
class _Predicate:
    predicate: Callable[..., Any]
    places: list[int] | None

    def __call__(self, position: int, row: Row) -> Row | None:
        values = row if self.places is None else [row[place] for place in self.places]
        verdict = self.predicate(*values)
        if verdict is None or getattr(verdict, "size", 1) != 1:
            raise DataError(
                f"filter: the predicate returned {shorten(verdict)} for row {position}.",
                fix="return True or False; reduce an array with .any() or .all().",
            )
        return row if verdict else None


class Filter(Node):
    def __init__(
        self, source: Node, predicate: Callable[..., Any], places: list[int] | None, workers: int
    ) -> None:
        super().__init__(source, recipe=("filter",))
        self._calls = RowCalls("filter", source, _Predicate(predicate, places), workers)

    def size(self) -> int | None:
        return ENDLESS if self.input.size() == ENDLESS else None

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        rows = self._calls(
            run, derive_key(run.order_key, self.salt), enumerate(self.input.rows(run))
        )
        return islice(filter(None, rows), start, None)
