"""The contract of a pipeline's steps.

A step's output is a pure function of a `Run`, so an iterator's whole state is its seed, its epoch
and how many rows it has delivered. Each step starts at any row as cheaply as it can.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from lodflow_core.lod import Index
from lodflow_datasets.columns import Block, measure_depths
from lodflow_datasets.config import common_seed
from lodflow_datasets.pipeline.randomness import derive_key
from lodflow_datasets.pipeline.workers import WorkerGroup
from lodflow_datasets.values import Row

ENDLESS = 2**62  # the size of a step that never ends
CHUNK_ROWS = 8192
_FIRST_CHUNK_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Run:
    """One pass over a pipeline."""

    epoch: int
    order_key: int  # decides which rows come, and in what order
    common_key: int  # like order_key, but equal in all processes that were given no seed
    epoch_key: int  # like order_key without the seed, for a shuffle that has its own
    draw_key: int  # decides the random numbers of the user's functions
    workers: WorkerGroup
    in_background: bool = False
    is_preview: bool = False  # a look at sizes or shapes, which must not use up a source
    holds_slices: bool = True  # False for the rest of an epoch whose saved state has no "cuts"

    @staticmethod
    def begin(seed: int, epoch: int) -> Run:
        key = derive_key(seed, epoch)
        return Run(
            epoch, key, derive_key(common_seed(seed), epoch), derive_key(epoch), key, WorkerGroup()
        )

    @staticmethod
    @contextlib.contextmanager
    def preview(seed: int) -> Iterator[Run]:
        run = dataclasses.replace(Run.begin(seed, 0), is_preview=True)
        with contextlib.closing(run.workers):
            yield run

    def branch(self, label: object) -> Run:
        """The run of one repetition or one input, with randomness of its own."""
        return dataclasses.replace(
            self,
            order_key=derive_key(self.order_key, label),
            common_key=derive_key(self.common_key, label),
            epoch_key=derive_key(self.epoch_key, label),
            draw_key=derive_key(self.draw_key, label),
        )

    def frozen(self, seed: int) -> Run:
        """This run, with the rows in the order that `seed` gives them in epoch 0."""
        key = derive_key(seed, 0)
        return dataclasses.replace(self, order_key=key, common_key=key, epoch_key=derive_key(0))


def position_chunks(start: int, stop: int) -> Iterator[Index]:
    """Yield range(start, stop) in pieces: small at first, so that the first row comes soon."""
    size = _FIRST_CHUNK_ROWS
    while start < stop:
        yield np.arange(start, min(start + size, stop))
        start, size = start + size, min(2 * size, CHUNK_ROWS)


def each_position(chunks: Iterable[Index]) -> Iterator[int]:
    for chunk in chunks:
        yield from chunk.tolist()


def in_chunks(positions: Iterator[int]) -> Iterator[Index]:
    size = _FIRST_CHUNK_ROWS
    while chunk := list(islice(positions, size)):
        yield np.array(chunk, np.int64)
        size = min(2 * size, CHUNK_ROWS)


def unpack(blocks: Iterable[Block]) -> Iterator[Row]:
    for block in blocks:
        yield from zip(*block, strict=True)


class Node:
    """A step. Subclasses give `stream`, or set `random_access` and give `read`."""

    random_access = False  # `read` takes any positions, and the size is known
    packed = False  # items are Blocks of many rows, not single Rows
    reorders = False  # this step itself gives another order in each epoch
    keeps_positions = False  # row n comes from row n of the input
    _calls: Any = None  # the RowCalls of a step that calls a function of the user's

    def __init__(self, *inputs: Node, recipe: tuple[object, ...] = ()) -> None:
        """`recipe` is the arguments that affect the output. They are hashed into `salt`."""
        self.inputs = inputs
        self.salt: int = derive_key(*recipe, *(node.salt for node in inputs))
        self.is_shuffled: bool = any(node.is_shuffled for node in inputs)
        # False if the user's code may go on for ever, or can be read only once.
        self.is_countable: bool = all(node.is_countable for node in inputs)

    @property
    def input(self) -> Node:
        return self.inputs[0]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return self.input.columns

    def depths(self) -> dict[str, int]:
        """How many leading axes vary from row to row, for the columns where that is known."""
        return self.input.depths() if self.inputs else {}

    def size(self) -> int | None:
        """The number of rows, if that is known without reading them."""
        return None

    def count(self, run: Run) -> int:
        """The number of rows, reading as little as possible."""
        size = self.size()
        return sum(1 for _ in self.rows(run)) if size is None else size

    def borrows_globals(self) -> bool:
        """Whether this step or an earlier one seeds the caller's `random` and `numpy.random`."""
        own = self._calls is not None and self._calls.borrows_globals
        return own or any(node.borrows_globals() for node in self.inputs)

    def is_repeatable(self) -> bool:
        """Whether a row can be read again, and should then be the same."""
        own = self._calls is None or not self._calls.has_own_generators
        return own and all(node.is_repeatable() for node in self.inputs)

    def identity(self) -> object:
        """A cheap summary of this step's data, which goes into a saved state's fingerprint."""
        return None

    def origin(self, run: Run, position: int) -> int | None:
        """The number that a row has in its source, if that can be told without reading."""
        if not self.inputs:
            return position
        return self.input.origin(run, position) if self.keeps_positions else None

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Any]:
        """Yield the items that hold the rows at these positions, in that order."""
        raise TypeError(f"{type(self).__name__} has no random access")

    def stream(self, run: Run, start: int) -> Iterator[Any]:
        """Yield the items from row `start` on."""
        return self.read(run, position_chunks(start, self.count(run)))

    def rows(self, run: Run, start: int = 0) -> Iterator[Row]:
        items = self.stream(run, start)
        return unpack(items) if self.packed else items

    def rows_at(self, run: Run, chunks: Iterator[Index]) -> Iterator[Row]:
        items = self.read(run, chunks)
        return unpack(items) if self.packed else items

    def walk(self) -> Iterator[Node]:
        yield self
        for node in self.inputs:
            yield from node.walk()


class Resized(Node):
    """A step whose size follows from its input's."""

    def resize(self, size: int) -> int:
        return size

    def size(self) -> int | None:
        size = self.input.size()
        return None if size is None else self.resize(size)

    def count(self, run: Run) -> int:
        return self.resize(self.input.count(run))


class Rereadable(Node):
    """A source that runs no user code, so that an extra pass can find its LoD depths."""

    @cached_property
    def _depths(self) -> dict[str, int]:
        with Run.preview(0) as run:
            return measure_depths(self.columns, self.rows(run))

    def depths(self) -> dict[str, int]:
        return self._depths
