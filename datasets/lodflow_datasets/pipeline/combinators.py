"""The steps repeat, concat, zip, project and prefetch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

from lodflow_core.base import listed
from lodflow_core.errors import ArgumentError
from lodflow_core.lod import Index
from lodflow_datasets.arguments import column_list
from lodflow_datasets.pipeline.node import ENDLESS, Node, Resized, Run
from lodflow_datasets.pipeline.workers import Prefetcher, WorkerGroup
from lodflow_datasets.values import Row

_T = TypeVar("_T")


def _from_row(node: Node, run: Run, start: int, packed: bool) -> Generator[Any, None, int]:
    """Yield the items from row `start` on, and return the size of `node`."""
    size = node.count(run) if start and node.is_countable else node.size()
    if size is not None:
        if start < size:
            yield from node.stream(run, start) if packed else node.rows(run, start)
        return size
    size = 0
    for size, row in enumerate(node.rows(run), 1):
        if size > start:
            yield row
    return size


class Repeat(Resized):
    def __init__(self, source: Node, times: int | None) -> None:
        super().__init__(source, recipe=("repeat", times))
        self.times = times
        self.packed = source.packed and source.size() is not None

    def resize(self, size: int) -> int:
        return min(ENDLESS, size * (ENDLESS if self.times is None else self.times))

    def size(self) -> int | None:
        return ENDLESS if self.times is None and self.input.size() is None else super().size()

    def origin(self, run: Run, position: int) -> int | None:
        size = self.input.size()
        return self.input.origin(run.branch(position // size), position % size) if size else None

    def count(self, run: Run) -> int:
        return Node.count(self, run) if self.times is None else super().count(run)

    def stream(self, run: Run, start: int) -> Iterator[Any]:
        size = self.input.size()
        first, start = divmod(start, size) if size else (0, start)
        for lap in itertools.count(first) if self.times is None else range(first, self.times):
            run.workers.check()  # a filter after this step may never let a row through
            size = yield from _from_row(self.input, run.branch(lap), start, self.packed)
            if size == 0 and self.times is None:
                return  # repeating nothing for ever would hang
            start = max(0, start - size)


class Concat(Node):
    def __init__(self, *inputs: Node) -> None:
        super().__init__(*inputs, recipe=("concat",))
        if any(node.size() == ENDLESS for node in inputs[:-1]):
            raise ArgumentError(
                "concat: a dataset that repeats for ever would keep the next from being read.",
                fix="repeat after joining them.",
            )

    def _total(self, sizes: Sequence[int | None]) -> int | None:
        return None if None in sizes else min(ENDLESS, sum(filter(None, sizes)))

    def size(self) -> int | None:
        return self._total([node.size() for node in self.inputs])

    def count(self, run: Run) -> int:
        counts = [node.count(run.branch(place)) for place, node in enumerate(self.inputs)]
        return self._total(counts) or 0

    def depths(self) -> dict[str, int]:
        # Columns that are fixed in each input may still differ between them.
        known = [node.depths() for node in self.inputs]
        deepest = {name: max(depths.get(name, 0) for depths in known) for name in self.columns}
        return {name: depth for name, depth in deepest.items() if depth}

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        for place, node in enumerate(self.inputs):
            size = yield from _from_row(node, run.branch(place), start, packed=False)
            start = max(0, start - size)


def in_column_order(node: Node, columns: tuple[str, ...]) -> Node:
    """Return `node` with its columns in the order of another dataset's."""
    if set(node.columns) != set(columns):
        raise ArgumentError(
            f"concat: one dataset has the columns {listed(columns)}, and another "
            f"{listed(node.columns)}.",
            fix="make them agree with rename or project.",
        )
    return Project(node, [node.columns.index(name) for name in columns], columns)


class Zip(Node):
    def __init__(self, *inputs: Node) -> None:
        super().__init__(*inputs, recipe=("zip",))
        self.columns = column_list("zip", [name for node in inputs for name in node.columns])

    def size(self) -> int | None:
        sizes = [node.size() for node in self.inputs]
        return None if None in sizes else min(size or 0 for size in sizes)

    def depths(self) -> dict[str, int]:
        return {name: depth for node in self.inputs for name, depth in node.depths().items()}

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        for rows in zip(*(node.rows(run, start) for node in self.inputs), strict=False):
            yield sum(rows, ())


class Project(Resized):
    """The columns at `places`, under the given names."""

    keeps_positions = True

    def __init__(self, source: Node, places: Sequence[int], names: tuple[str, ...]) -> None:
        super().__init__(source)
        self.columns, self._places = names, places
        self.salt, self.random_access, self.packed = (
            source.salt,
            source.random_access,
            source.packed,
        )

    @cached_property
    def _old_names(self) -> list[str]:
        return [self.input.columns[place] for place in self._places]

    def depths(self) -> dict[str, int]:
        known, pairs = self.input.depths(), zip(self.columns, self._old_names, strict=True)
        return {new: known[old] for new, old in pairs if old in known}

    def _pick(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            yield tuple([item[place] for place in self._places])

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Any]:
        return self._pick(self.input.read(run, chunks))

    def stream(self, run: Run, start: int) -> Iterator[Any]:
        return self._pick(self.input.stream(run, start))


class Prefetch(Resized):
    keeps_positions = True

    def __init__(self, source: Node, size: int) -> None:
        super().__init__(source)
        self.salt, self.random_access, self._size = source.salt, source.random_access, size

    def _ahead(
        self, run: Run, rows_of: Callable[[Run, _T], Iterator[Row]], where: _T
    ) -> Iterator[Row]:
        if self.input.borrows_globals():  # the caller may draw from them at any moment
            return rows_of(run, where)
        background = dataclasses.replace(run, workers=WorkerGroup(), in_background=True)
        return Prefetcher(rows_of(background, where), self._size, background.workers).read(
            run.workers
        )

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Row]:
        return self._ahead(run, self.input.rows_at, chunks)

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        return self._ahead(run, self.input.rows, start)
