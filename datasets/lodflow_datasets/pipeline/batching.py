"""Steps that group rows into batches: by count, by length bucket and by token budget."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np

from lodflow_core.base import shorten, whole_number
from lodflow_core.errors import DataError
from lodflow_core.files import warn
from lodflow_datasets.columns import Block, ColumnType, join_blocks, slice_block
from lodflow_datasets.pipeline.calls import RowCalls
from lodflow_datasets.pipeline.collate import Pad, collate, collate_packed
from lodflow_datasets.pipeline.layout import Group, Layout
from lodflow_datasets.pipeline.map_filter import Replacement
from lodflow_datasets.pipeline.node import ENDLESS, Node, Run
from lodflow_datasets.pipeline.randomness import derive_key, random_words
from lodflow_datasets.values import Row, as_row, shape_of

BatchRows = tuple[list[Row], Mapping[str, Pad]]  # one batch's rows, and how to pad them


@dataclass(frozen=True)
class BatchInfo:
    """What `per_batch_map` and a `batch_size` function are told."""

    _epoch: int
    _number: int

    def get_epoch_num(self) -> int:
        """Return the epoch, counted from 0."""
        return self._epoch

    def get_batch_num(self) -> int:
        """Return the batch's number in its epoch, counted from 0."""
        return self._number


class Batching(Node):
    """Base of the batching steps. Subclasses implement `group`."""

    _pads: Mapping[str, Pad] = {}

    def __init__(self, source: Node, layout: Layout, *recipe: object) -> None:
        super().__init__(source, recipe=recipe)
        self.layout = layout

    def depths(self) -> dict[str, int]:
        return {}

    def size(self) -> int | None:
        return ENDLESS if self.input.size() == ENDLESS else None

    def group(self, run: Run, start: int) -> Iterator[BatchRows]:
        """Yield the rows of each batch from batch `start` on."""
        raise NotImplementedError

    def _groups(self, run: Run, start: int) -> Iterator[Group]:
        for number, (rows, pads) in enumerate(self.group(run, start), start):
            yield Group(number, list(zip(*rows, strict=True)), pads)

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        yield from self.layout.batches(self._groups(run, start), self.columns, self._known_depths())

    def _known_depths(self) -> dict[str, int]:
        """The input's LoD depths. Skip the pass that finds them if every column is padded."""
        return {} if self._pads.keys() >= set(self.columns) else self.input.depths()


class Batch(Batching):
    def __init__(
        self,
        source: Node,
        layout: Layout,
        batch_size: int | Callable[[BatchInfo], int],
        drop_remainder: bool,
        pads: Mapping[str, Pad],
    ) -> None:
        fixed = None if callable(batch_size) else batch_size
        super().__init__(source, layout, "batch", fixed, drop_remainder)
        self._batch_size, self.fixed_size = batch_size, fixed
        self._drop_remainder, self._pads = drop_remainder, pads

    def _resize(self, rows: int, size: int) -> int:
        return rows if rows == ENDLESS else (rows + (not self._drop_remainder) * (size - 1)) // size

    def size(self) -> int | None:
        rows = self.input.size()
        if rows is None or self.fixed_size is None:
            return super().size()
        return self._resize(rows, self.fixed_size)

    def count(self, run: Run) -> int:
        if self.fixed_size is None:
            return super().count(run)
        return self._resize(self.input.count(run), self.fixed_size)

    def group(self, run: Run, start: int) -> Iterator[BatchRows]:
        sizes = (self._size_of(BatchInfo(run.epoch, number)) for number in count())
        skipped = start * self.fixed_size if self.fixed_size else sum(islice(sizes, start))
        rows = self.input.rows(run, skipped)
        for size in sizes:
            group = list(islice(rows, size))
            if not group or (len(group) < size and self._drop_remainder):
                return
            yield group, self._pads

    def _size_of(self, info: BatchInfo) -> int:
        if callable(self._batch_size):
            return whole_number("batch", "the result of batch_size()", self._batch_size(info), 1)
        return self._batch_size

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        if self.input.packed and self.fixed_size and not self._pads:
            depths = self.layout.depths_if_known(self.columns, self.input.depths())
            if depths is not None:
                blocks = self.input.stream(run, start * self.fixed_size)
                return self._from_blocks(blocks, self.fixed_size, depths)
        return super().stream(run, start)

    def _from_blocks(self, blocks: Iterator[Block], size: int, depths: list[int]) -> Iterator[Row]:
        waiting: list[Block] = []
        rows = 0
        for block in blocks:
            waiting.append(block)
            rows += len(block[0])
            if rows >= size:
                block, whole = join_blocks(waiting), rows - rows % size
                for first in range(0, whole, size):
                    yield _cut_batch(block, first, first + size, depths)
                waiting = [slice_block(block, whole, rows)] if whole < rows else []
                rows -= whole
        if rows and not self._drop_remainder:
            yield _cut_batch(join_blocks(waiting), 0, rows, depths)


def _cut_batch(block: Block, start: int, stop: int, depths: list[int]) -> Row:
    batch = []
    for packed, depth in zip(block, depths, strict=True):
        if packed.lengths is None:
            batch.append(collate_packed(packed, start, stop, depth))
        else:
            column = ColumnType(packed.element, tuple(packed.shapes[start].tolist()))
            batch.append(collate(list(packed.slice(start, stop)), column, depth))
    return tuple(batch)


@dataclass
class _MapBatch:
    function: Callable[..., Any]
    replacement: Replacement

    def __call__(self, number: int, payload: tuple[int, Group]) -> Group:
        epoch, group = payload
        inputs = [list(group.columns[place]) for place in self.replacement.places]
        returned = self.function(*inputs, BatchInfo(epoch, number))
        results = self.replacement.results(returned, "per_batch_map")
        if not all(isinstance(values, list | tuple) or np.ndim(values) for values in results):
            raise DataError(
                f"per_batch_map: the function returned {shorten(returned)}.",
                fix="return a list of rows for each output column.",
            )
        converted = [
            as_row(list(values), [name] * len(values), "per_batch_map: batch", number)
            for name, values in zip(self.replacement.outputs, results, strict=True)
        ]
        return group._replace(columns=self.replacement.merge(group.columns, converted))


class MappedBatch(Batch):
    """A Batch whose lists of values pass through a function before they are joined."""

    def __init__(
        self,
        *batch_arguments: Any,
        function: Callable[..., Any],
        replacement: Replacement,
        workers: int,
        processes: bool,
    ) -> None:
        super().__init__(*batch_arguments)
        self.columns, self._replacement = replacement.columns, replacement
        self._calls = RowCalls(
            "per_batch_map", None, _MapBatch(function, replacement), workers, processes
        )

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        items = ((group.number, (run.epoch, group)) for group in self._groups(run, start))
        groups = self._calls(run, derive_key(run.draw_key, self.salt), items)
        untouched = self._replacement.untouched
        known = {name: depth for name, depth in self.input.depths().items() if name in untouched}
        return self.layout.batches(
            groups, self.columns, known, frozenset(self._replacement.outputs)
        )


@dataclass
class RowLength:
    """Measures a row: by a user's function of some columns, or as the longest of them."""

    places: list[int]
    function: Callable[..., Any] | None
    columns: Sequence[str]

    def __call__(self, row: Row) -> int:
        if self.function is not None:
            length = np.asarray(self.function(*(row[place] for place in self.places)))
            given = length.item() if length.size == 1 else length
            return whole_number("element_length_function", "its result", given)
        for place in self.places:
            if row[place].ndim == 0:
                raise DataError(
                    f"The column {self.columns[place]!r} holds scalars, which have no length.",
                    fix="name a column of sequences, or pass element_length_function.",
                )
        return max(shape_of(row[place])[0] for place in self.places)


class BucketBatch(Batching):
    def __init__(
        self,
        source: Node,
        layout: Layout,
        length: RowLength,
        boundaries: list[int],
        sizes: list[int],
        pads: Mapping[str, Pad],
        pad_to_boundary: bool,
        drop_remainder: bool,
    ) -> None:
        super().__init__(
            source, layout, "buckets", length.places, boundaries, sizes, drop_remainder
        )
        self._length, self._boundaries, self._sizes = length, boundaries, sizes
        self._pads, self._pad_to_boundary = pads, pad_to_boundary
        self._drop_remainder = drop_remainder

    def group(self, run: Run, start: int) -> Iterator[BatchRows]:
        return islice(self._fill_buckets(run), start, None)

    def _fill_buckets(self, run: Run) -> Iterator[BatchRows]:
        buckets: list[list[Row]] = [[] for _ in self._sizes]
        for row in self.input.rows(run):
            place = bisect.bisect_right(self._boundaries, self._length(row))
            buckets[place].append(row)
            if len(buckets[place]) == self._sizes[place]:
                yield buckets[place], self._pads_of(place)
                buckets[place] = []
        for place, rows in enumerate(buckets):
            if rows and not self._drop_remainder:
                yield rows, self._pads_of(place)

    def _pads_of(self, bucket: int) -> Mapping[str, Pad]:
        pads = dict(self._pads)
        for name, how in self._pads.items():
            if self._pad_to_boundary and how.shape is not None and None in how.shape:
                if bucket == len(self._boundaries):
                    raise DataError(
                        f"bucket_batch_by_length: a row is {self._boundaries[-1]} long or more, so "
                        "its bucket has no boundary to pad to.",
                        fix="add a larger boundary.",
                    )
                most = self._boundaries[bucket] - 1
                pads[name] = how._replace(shape=tuple(most if n is None else n for n in how.shape))
        return pads


class TokenBatch(Batching):
    """Sorts a window of rows by length and cuts it into batches that stay within a budget."""

    def __init__(
        self,
        source: Node,
        layout: Layout,
        length: RowLength,
        budget: int,
        window: int,
        pads: Mapping[str, Pad],
    ) -> None:
        super().__init__(source, layout, "tokens", length.places, budget, window, bool(pads))
        self._length, self._budget, self._window, self._pads = length, budget, window, pads
        self._has_warned, self.reorders = False, window > 1

    def group(self, run: Run, start: int) -> Iterator[BatchRows]:
        return ((rows, self._pads) for rows in islice(self._all_batches(run), start, None))

    def _all_batches(self, run: Run) -> Iterator[list[Row]]:
        rows, key = self.input.rows(run), derive_key(run.order_key, self.salt)
        if self._window == 1:
            yield from self._cut(rows)
            return
        unfinished: list[Row] = []
        made = 0
        while window := list(islice(rows, self._window)):
            # The last batch may have room left, so its rows join the next window.
            *batches, unfinished = self._cut(sorted(unfinished + window, key=self._length))
            for place in np.argsort(random_words(key, made, made + len(batches))).tolist():
                yield batches[place]
            made += len(batches)
        if unfinished:
            yield unfinished

    def _cut(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        batch: list[Row] = []
        total = longest = 0
        for row in rows:
            # An empty row counts as one token, so that the budget also bounds the number of rows.
            length = max(1, self._length(row))
            total, longest = total + length, max(longest, length)
            if batch and (longest * (len(batch) + 1) if self._pads else total) > self._budget:
                yield batch
                batch, total, longest = [], length, length
            batch.append(row)
            if length > self._budget and not self._has_warned:
                self._has_warned = True
                warn(
                    f"batch_by_tokens: a row of {length} tokens is longer than max_tokens="
                    f"{self._budget}. Each such row is a batch by itself."
                )
        if batch:
            yield batch
