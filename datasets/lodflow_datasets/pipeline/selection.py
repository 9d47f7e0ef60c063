"""Steps that choose rows and order them: shuffle, take, skip, shard, split and samplers."""

from __future__ import annotations

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

import numpy as np

from lodflow_core.base import shorten, whole_number
from lodflow_core.errors import ArgumentError, DataError, IndexRangeError, plural
from lodflow_core.lod import Index
from lodflow_datasets.pipeline.node import (
    ENDLESS,
    Node,
    Resized,
    Run,
    each_position,
    in_chunks,
    position_chunks,
)
from lodflow_datasets.pipeline.randomness import Permutation, derive_key, random_words
from lodflow_datasets.values import Array, Row

_STREAM_BUFFER_ROWS = 10_000
_INDICES_COMPARED = 64


class Selection(Resized):
    """A step that picks rows. With random access it maps positions, and reads no other row."""

    def __init__(self, source: Node, *recipe: object) -> None:
        super().__init__(source, recipe=recipe)
        self.random_access = source.random_access
        self.packed = source.random_access and source.packed

    def locate(self, run: Run) -> Callable[[Index], Index]:
        """Return the function from positions here to positions in the input."""
        raise NotImplementedError

    def select(self, run: Run, start: int) -> Iterator[Any]:
        """Stream from an input that can only be read in order."""
        raise NotImplementedError

    def origin(self, run: Run, position: int) -> int | None:
        if not self.random_access:
            return None
        return self.input.origin(run, int(self.locate(run)(np.array([position]))[0]))

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Any]:
        return self.input.read(run, map(self.locate(run), chunks))

    def stream(self, run: Run, start: int) -> Iterator[Any]:
        return super().stream(run, start) if self.random_access else self.select(run, start)


class Slice(Selection):
    def __init__(self, source: Node, skip: int = 0, take: int | None = None) -> None:
        super().__init__(source, "slice", skip, take)
        self._skip, self._take = skip, ENDLESS if take is None else take

    def resize(self, size: int) -> int:
        return min(self._take, size if size == ENDLESS else max(0, size - self._skip))

    def count(self, run: Run) -> int:
        if self.input.size() is None and self._take < ENDLESS:
            return Node.count(self, run)  # the input may be a generator without end
        return super().count(run)

    def locate(self, run: Run) -> Callable[[Index], Index]:
        return lambda positions: positions + self._skip

    def origin(self, run: Run, position: int) -> int | None:
        return self.input.origin(run, position + self._skip)

    def select(self, run: Run, start: int) -> Iterator[Row]:
        yield from islice(self.input.rows(run, self._skip + start), max(0, self._take - start))


def _in_common(run: Run) -> Run:
    return dataclasses.replace(run, order_key=run.common_key)


class Shard(Selection):
    """Every `shards`-th row. `equal` fills short shards up with rows from the beginning.

    Other processes take the other shards, so the input's order never follows a fresh seed.
    """

    def __init__(self, source: Node, shards: int, index: int, equal: bool) -> None:
        super().__init__(source, "shard", shards, index, equal)
        self._shards, self._index, self._equal = shards, index, equal

    def resize(self, size: int) -> int:
        first = 0 if self._equal else self._index
        return size if size == ENDLESS else len(range(first, size, self._shards))

    def locate(self, run: Run) -> Callable[[Index], Index]:
        size = self.input.count(run)
        return lambda positions: (positions * self._shards + self._index) % size

    def count(self, run: Run) -> int:
        return super().count(_in_common(run))

    def origin(self, run: Run, position: int) -> int | None:
        return super().origin(_in_common(run), position)

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Any]:
        return super().read(_in_common(run), chunks)

    def select(self, run: Run, start: int) -> Iterator[Row]:
        run = _in_common(run)
        if self._equal:
            return islice(self._equal_rows(run), start, None)
        rows = self.input.rows(run, start * self._shards + self._index)
        return islice(rows, 0, None, self._shards)

    def _equal_rows(self, run: Run) -> Iterator[Row]:
        head, size = [], 0
        for size, row in enumerate(self.input.rows(run), 1):
            if size <= self._shards:
                head.append(copy.deepcopy(row))  # a later step may change it in place
            if (size - 1) % self._shards == self._index:
                yield row
        if 0 < size % self._shards <= self._index:
            yield head[(self._index - size % self._shards) % len(head)]


def shard(source: Node, num_shards: Any, shard_id: Any, equal: bool) -> Node:
    shards, index = (
        whole_number("shard", "num_shards", num_shards, 1),
        whole_number("shard", "shard_id", shard_id),
    )
    if index >= shards:
        raise ArgumentError(
            f"There is no shard {index} among {shards}.", fix=f"use 0 to {shards - 1}."
        )
    return Shard(source, shards, index, equal)


def _through_buffer(items: Iterator[Any], size: int, key: int) -> Iterator[Any]:
    buffer = list(islice(items, size))
    draws = (
        word for start in count(0, 512) for word in random_words(key, start, start + 512).tolist()
    )
    for item in items:
        place = next(draws) % size
        chosen, buffer[place] = buffer[place], item
        yield chosen
    for place in np.argsort(random_words(derive_key(key), 0, len(buffer))).tolist():
        yield buffer[place]


class Shuffle(Selection):
    reorders = True

    def __init__(self, source: Node, buffer_size: int, seed: int | None = None) -> None:
        super().__init__(source, "shuffle", buffer_size, seed)
        self.buffer_size, self._seed = buffer_size, seed
        self.random_access = source.random_access and buffer_size >= (source.size() or 0)
        self.is_shuffled = True

    def _key(self, run: Run) -> int:
        key = run.order_key if self._seed is None else run.epoch_key
        return derive_key(key, self.salt)

    def locate(self, run: Run) -> Callable[[Index], Index]:
        return Permutation(self.input.count(run), self._key(run))

    def select(self, run: Run, start: int) -> Iterator[Any]:
        by_position = self.input.random_access
        items = iter(range(self.input.count(run))) if by_position else self.input.rows(run)
        shuffled = islice(_through_buffer(items, self.buffer_size, self._key(run)), start, None)
        yield from self.input.read(run, in_chunks(shuffled)) if by_position else shuffled


def shuffle_all(source: Node) -> Node:
    """Shuffle as thoroughly as can be done without holding all rows."""
    return Shuffle(source, ENDLESS if source.random_access else _STREAM_BUFFER_ROWS)


class SplitPart(Node):
    """Rows `first` to `stop` of an input whose order is the same in every epoch.

    The input's order is frozen, or else rows would move between the parts of a split.
    """

    def __init__(
        self, source: Node, size: int, first: int, stop: int, randomize: bool, seed: int
    ) -> None:
        super().__init__(source, recipe=("part", first, stop, randomize))
        self._input_size, self._first, self._stop = size, first, stop
        self._place: Callable[[Index], Index] = np.asarray
        if randomize:
            self._place = Permutation(size, derive_key(seed, "split", source.salt))
        self._seed = seed
        self.random_access = source.random_access
        self.packed = source.random_access and source.packed

    def size(self) -> int:
        return self._stop - self._first

    def identity(self) -> object:
        return self._seed

    def origin(self, run: Run, position: int) -> int | None:
        if not self.random_access:
            return None
        place = self._place(np.array([position + self._first]))[0]
        return self.input.origin(run.frozen(self._seed), int(place))

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Any]:
        places = (self._place(chunk + self._first) for chunk in chunks)
        return self.input.read(run.frozen(self._seed), places)

    def stream(self, run: Run, start: int) -> Iterator[Any]:
        if self.random_access:
            return super().stream(run, start)
        return islice(self._members(run), start, None)

    def _members(self, run: Run) -> Iterator[Row]:
        places = each_position(map(self._place, position_chunks(0, self._input_size)))
        for row in self.input.rows(run.frozen(self._seed)):
            place = next(places, None)
            if place is None:
                raise self._changed("more")
            if self._first <= place < self._stop:
                yield row
        if next(places, None) is not None:
            raise self._changed("fewer")

    def _changed(self, how: str) -> DataError:
        return DataError(
            f"split: the dataset had {plural(self._input_size, 'row')}, and now gives {how}.",
            fix="split a dataset that gives the same rows every time, such as a saved one.",
        )


def split_sizes(sizes: Any, total: int) -> list[int]:
    """Turn row counts, or fractions that sum to 1, into row counts."""
    numbers = (int, float, np.integer, np.floating)
    if not isinstance(sizes, list | tuple) or not all(isinstance(s, numbers) for s in sizes):
        raise ArgumentError(f"split: sizes is {shorten(sizes)}, not a list of numbers.")
    if all(isinstance(size, int | np.integer) for size in sizes):
        counts = [int(size) for size in sizes]
        if sum(counts) != total:
            raise ArgumentError(
                f"split: the sizes sum to {sum(counts)}, but there are {plural(total, 'row')}.",
                fix="give fractions, such as [0.9, 0.1].",
            )
    else:
        if not abs(sum(sizes) - 1) <= 1e-5:
            raise ArgumentError(f"split: the fractions sum to {sum(sizes):g}, not to 1.")
        counts = [round(size * total) for size in sizes]
        excess = sum(counts) - total
        counts[next((n for n, size in enumerate(counts) if size > excess), 0)] -= excess
    if min(counts, default=0) <= 0:
        raise ArgumentError(f"split: {list(sizes)} of {plural(total, 'row')} leaves a part empty.")
    return counts


def checked_index(index: Any, source: Node) -> int:
    size = source.size() or 0
    if not isinstance(index, int | np.integer) or not 0 <= index < size:
        raise IndexRangeError(
            f"The sampler gave {shorten(index)}, which is no index of {plural(size, 'row')}."
        )
    return int(index)


class Subset(Selection):
    """The rows at some positions of an input with random access."""

    def __init__(self, source: Node, indices: Iterable[Any]) -> None:
        self._indices = np.array([checked_index(index, source) for index in indices], np.int64)
        super().__init__(source, "subset", zlib.crc32(self._indices.data))

    def resize(self, size: int) -> int:
        return len(self._indices)

    def locate(self, run: Run) -> Callable[[Index], Index]:
        return self._indices.__getitem__


class RandomDraw(Selection):
    """Rows drawn at random from an input with random access, by weight or all alike."""

    reorders = True

    def __init__(self, source: Node, weights: Array | None, replacement: bool) -> None:
        super().__init__(source, "drawn", weights is None or zlib.crc32(weights.data), replacement)
        self._weights, self.replacement, self.is_shuffled = weights, replacement, True

    def resize(self, size: int) -> int:
        if self.replacement or self._weights is None:
            return size
        return int(np.count_nonzero(self._weights))

    def locate(self, run: Run) -> Callable[[Index], Index]:
        size, weights = self.input.count(run), self._weights
        among, odds = (size, None) if weights is None else (len(weights), weights / weights.sum())
        generator = np.random.default_rng(derive_key(run.order_key, self.salt))
        return generator.choice(among, self.resize(size), self.replacement, odds).__getitem__


class SamplerOrder(Node):
    """The rows whose indices a user's sampler yields, asked anew in each pass."""

    def __init__(self, source: Node, sampler: Iterable[Any]) -> None:
        super().__init__(source, recipe=("sampler",))
        if isinstance(sampler, Iterator):
            sampler = list(sampler)
        self.packed, self._sampler, self.is_countable = source.packed, sampler, False
        self.first_indices: tuple[int, ...] = ()  # of the latest pass, to tell if the order varies

    def size(self) -> int | None:
        return len(self._sampler) if isinstance(self._sampler, list | tuple | range) else None

    def count(self, run: Run) -> int:
        return sum(1 for _ in self._sampler)

    def stream(self, run: Run, start: int) -> Iterator[Any]:
        indices = (checked_index(n, self.input) for n in self._sampler)
        self.first_indices = tuple(islice(indices, _INDICES_COMPARED))
        wanted = islice(chain(self.first_indices, indices), start, None)
        return self.input.read(run, in_chunks(wanted))
