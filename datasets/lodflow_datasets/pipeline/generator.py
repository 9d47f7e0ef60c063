"""Steps that take rows from a user's Python object."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from lodflow_core.base import listed, shorten
from lodflow_core.errors import ArgumentTypeError, DataError, plural
from lodflow_core.lod import Index
from lodflow_core.tensor import Tensor
from lodflow_datasets.columns import measure_depths
from lodflow_datasets.pipeline.batching import Batching, BatchRows
from lodflow_datasets.pipeline.calls import RowCalls
from lodflow_datasets.pipeline.layout import Layout
from lodflow_datasets.pipeline.map_filter import first_row, numbered_columns
from lodflow_datasets.pipeline.node import Node, Rereadable, Run, each_position
from lodflow_datasets.pipeline.randomness import derive_key
from lodflow_datasets.pipeline.reachable import own_generators
from lodflow_datasets.pipeline.selection import checked_index
from lodflow_datasets.values import Row, UnfitValueError, as_row, cast_value


@dataclass
class RowReader:
    """Turns what a source gives into a row."""

    columns: tuple[str, ...]
    dtypes: Sequence[np.dtype[Any]] = ()

    def __call__(self, number: int, given: Any) -> Row:
        row = as_row(self._parts(number, given), self.columns, "Row", number)
        if not self.dtypes:
            return row
        cast = []
        for name, value, dtype in zip(self.columns, row, self.dtypes, strict=True):
            try:
                cast.append(cast_value(value, dtype))
            except UnfitValueError as unfit:
                raise unfit.at(f"Row {number}", name) from None
        return tuple(cast)

    def _parts(self, number: int, given: Any) -> Sequence[Any]:
        width = len(self.columns)
        if isinstance(given, tuple):
            parts: Sequence[Any] = given
        elif isinstance(given, Mapping):
            if given.keys() != set(self.columns):
                raise DataError(
                    f"Row {number} has the keys {listed(given)}, but the columns are "
                    f"{listed(self.columns)}."
                )
            parts = [given[name] for name in self.columns]
        elif isinstance(given, list):
            # With one column, [array] is a row as in MindSpore, and any other list is a value.
            is_row = width > 1 or (len(given) == 1 and isinstance(given[0], np.ndarray | Tensor))
            parts = given if is_row else (given,)
        else:
            parts = (given,)
        if len(parts) != width:
            raise DataError(
                f"Row {number} has {plural(len(parts), 'value')} for "
                f"{plural(width, 'column')} ({listed(self.columns)}).",
                fix="give a tuple with one value for each column.",
            )
        return parts


class OneShot:
    """An iterator, which can be read only once. A preview leaves its items for the real pass."""

    def __init__(self, items: Iterator[Any], description: str, fix: str) -> None:
        self._items, self._description, self._fix = items, description, fix
        self._previewed: deque[Any] = deque()
        self._is_used = False

    def open(self, is_preview: bool) -> Iterator[Any]:
        if self._is_used:
            raise DataError(
                f"{self._description} can be read only once, and it was.", fix=self._fix
            )
        if is_preview:
            yield from list(self._previewed)
            for item in self._items:
                self._previewed.append(copy.deepcopy(item))
                yield item
            return
        self._is_used = True
        while self._previewed:
            yield self._previewed.popleft()
        yield from self._items


class IterableSource(Node):
    """Rows from a function that returns an iterator, an iterable, or an iterator."""

    def __init__(self, source: Any, reader: RowReader) -> None:
        super().__init__(recipe=("generator",))
        self.is_countable = False
        if isinstance(source, Iterator) and _is_single_pass(source):
            source = OneShot(
                source,
                "The source is a generator object or an iterator, which",
                "pass the generator function itself, without calling it.",
            )
        self.columns, self._source, self._reader = reader.columns, source, reader

    def count(self, run: Run) -> int:
        if not callable(self._source) and hasattr(self._source, "__len__"):
            return len(self._source)
        return super().count(run)

    def is_repeatable(self) -> bool:
        return not isinstance(self._source, OneShot | Iterator) and not own_generators(
            [self._source]
        )

    def _open(self, run: Run) -> Iterator[Any]:
        if isinstance(self._source, OneShot):
            return self._source.open(run.is_preview)
        items = self._source if isinstance(self._source, Iterable) else self._source()
        if not isinstance(items, Iterable):
            raise ArgumentTypeError(
                f"The source returned {shorten(items)}, not an iterator of rows.",
                fix="yield the rows.",
            )
        return iter(items)

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        for number, given in enumerate(islice(self._open(run), start, None), start):
            yield self._reader(number, given)


class FunctionSource(Node):
    """Rows from a generator function, with as many columns as its first row has values."""

    def __init__(self, function: Callable[[], Iterable[Any]]) -> None:
        super().__init__(recipe=("generator",))
        self.is_countable = False
        self._function = function

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return numbered_columns(len(first_row(self) or [None]))

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        reader = None
        for number, given in enumerate(islice(self._function(), start, None), start):
            parts = tuple(given) if isinstance(given, list | tuple) else (given,)
            reader = reader or RowReader(numbered_columns(len(parts)))
            yield reader(number, parts)


class ListSource(FunctionSource, Rereadable):
    """A `FunctionSource` whose function returns a list."""


def _is_single_pass(iterator: Iterator[Any]) -> bool:
    """Whether reading uses it up. A class written in Python may rewind in its `__iter__`."""
    return not hasattr(type(iterator).__iter__, "__code__")


@dataclass
class _GetRow:
    source: Any
    reader: RowReader

    def __call__(self, index: int, _: None) -> Row:
        return self.reader(index, self.source[index])


class IndexedSource(Node):
    """Rows from an object with `__getitem__` and `__len__`."""

    random_access = True

    def __init__(self, source: Any, reader: RowReader, workers: int, processes: bool) -> None:
        super().__init__(recipe=("rows", len(source)))
        self.columns, self._source = reader.columns, source
        self._get = _GetRow(source, reader)
        self.is_in_memory = type(source) in (list, tuple, range, np.ndarray)
        # These run no code of the user's, so workers would only add cost.
        if not self.is_in_memory:
            self._calls = RowCalls("__getitem__", None, self._get, workers, processes)
        self._depths: tuple[int, dict[str, int]] | None = None

    def size(self) -> int:
        return len(self._source)

    def depths(self) -> dict[str, int]:
        """Scan all rows of a list or tuple. Other sources may be slow to read."""
        if type(self._source) not in (list, tuple):
            return {}
        if self._depths is None or self._depths[0] != self.size():
            rows = (self._get(index, None) for index in range(self.size()))
            self._depths = self.size(), measure_depths(self.columns, rows)
        return self._depths[1]

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Row]:
        indices = each_position(chunks)
        if self._calls is None:
            return (self._get(index, None) for index in indices)
        key = derive_key(run.draw_key, self.salt)
        return self._calls(run, key, ((index, None) for index in indices))


class PaddedSource(Node):
    """A source with random access, followed by copies of one row."""

    random_access = True

    def __init__(self, source: Node, row: Row, copies: int) -> None:
        super().__init__(source, recipe=("extended", copies))
        self._row, self._copies, self._own = row, copies, source.size() or 0

    def size(self) -> int:
        return self._own + self._copies

    def depths(self) -> dict[str, int]:
        return {name: depth for name, depth in self.input.depths().items() if depth}

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Row]:
        for chunk in chunks:
            rows = self.input.rows_at(run, iter([chunk[chunk < self._own]]))
            for position in chunk.tolist():
                yield next(rows) if position < self._own else copy.deepcopy(self._row)


class SampledBatch(Batching):
    """Batches of the indices that a `batch_sampler` yields, joined by `collate_fn` if given."""

    def __init__(
        self,
        source: Node,
        batches: Iterable[Iterable[int]],
        collate_fn: Callable[..., Any] | None,
    ) -> None:
        super().__init__(source, Layout("batch_sampler", None), "batch_sampler")
        self.is_countable = False
        self._batches = list(batches) if isinstance(batches, Iterator) else batches
        self._collate_fn = collate_fn

    def group(self, run: Run, start: int) -> Iterator[BatchRows]:
        sizes: deque[int] = deque()

        def chunks() -> Iterator[Index]:
            for batch in islice(filter(None, map(list, self._batches)), start, None):
                sizes.append(len(batch))
                yield np.array([checked_index(index, self.input) for index in batch], np.int64)

        rows = self.input.rows_at(run, chunks())
        for first in rows:
            yield list(chain([first], islice(rows, sizes.popleft() - 1))), {}

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        if self._collate_fn is None:
            yield from super().stream(run, start)
            return
        reader = RowReader(self.columns)
        for number, (rows, _) in enumerate(self.group(run, start), start):
            samples = rows if len(self.columns) > 1 else [row[0] for row in rows]
            yield reader(number, self._collate_fn(samples))


def is_indexable(source: Any) -> bool:
    return hasattr(source, "__getitem__") and hasattr(source, "__len__")
