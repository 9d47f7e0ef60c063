"""Reader decorators. A reader is a function of no arguments that returns an iterator."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lodflow.fluid._readers.batches import as_count
from lodflow.fluid._readers.epochs import (
    BackgroundPass,
    Reader,
    as_reader,
    in_process,
    in_turn,
    opened,
    opened_later,
    with_user_frames,
)
from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentTypeError, DataError, api
from lodflow_datasets.arguments import function
from lodflow_datasets.pipeline.workers import Pool, WorkerGroup

__all__ = [
    "ComposeNotAligned",
    "buffered",
    "cache",
    "chain",
    "compose",
    "firstn",
    "map_readers",
    "multiprocess_reader",
    "shuffle",
    "xmap_readers",
]

_MAX_READ_AHEAD = 10_000  # stands for a size of 0, by which Fluid means no bound


class ComposeNotAligned(DataError):
    """The readers given to `compose` differ in length."""

    __module__ = "paddle.reader"


def _reader_of(generator: Callable[[], Iterator[Any]]) -> Reader:
    def reader() -> Iterator[Any]:
        return with_user_frames(generator())

    return reader


@api
def cache(reader: Any) -> Reader:
    """Read everything now, once, and give it from memory in each pass."""
    source = as_reader("cache", reader)
    items = tuple(with_user_frames(opened(source)))
    return lambda: iter(items)


@api
def map_readers(func: Callable[..., Any], *readers: Any) -> Reader:
    """Yield `func(a, b, ...)` for an item of each reader, until one of them ends."""
    func, sources = function("func", func), [as_reader("map_readers", each) for each in readers]

    def mapped() -> Iterator[Any]:
        for items in zip(*map(opened, sources), strict=False):
            yield func(*items)

    return _reader_of(mapped)


@api
def shuffle(reader: Any, buf_size: int) -> Reader:
    """Shuffle each run of `buf_size` items with Python's `random`, in Fluid's order."""
    source = as_reader("shuffle", reader)
    size = max(as_count("shuffle", "buf_size", buf_size), 1)

    def shuffled() -> Iterator[Any]:
        items = opened(source)
        while group := list(itertools.islice(items, size)):
            random.shuffle(group)
            yield from group

    return _reader_of(shuffled)


@api
def chain(*readers: Any) -> Reader:
    """All of the first reader's items, then all of the second's, and so on."""
    sources = [as_reader("chain", each) for each in readers]
    return _reader_of(lambda: itertools.chain.from_iterable(map(opened, sources)))


@api
def compose(*readers: Any, check_alignment: bool = True) -> Reader:
    """Join an item of each reader into one tuple; items that are tuples are spliced in."""
    sources, ended = [as_reader("compose", each) for each in readers], object()

    def composed() -> Iterator[tuple[Any, ...]]:
        for count, items in enumerate(
            itertools.zip_longest(*map(opened, sources), fillvalue=ended)
        ):
            short = [at for at, item in enumerate(items) if item is ended]
            if short and check_alignment:
                raise ComposeNotAligned(
                    f"compose: reader {short[0]} ends after {count} items, but another goes on.",
                    fix="make them equally long, or pass check_alignment=False to stop there.",
                )
            if short:
                return
            yield tuple(x for item in items for x in (item if isinstance(item, tuple) else (item,)))

    return _reader_of(composed)


@api
def buffered(reader: Any, size: int) -> Reader:
    """Read up to `size` items ahead in a thread."""
    source = as_reader("buffered", reader)
    size = as_count("buffered", "size", size) or _MAX_READ_AHEAD
    return lambda: BackgroundPass(lambda workers: opened_later(source), size)


@api
def firstn(reader: Any, n: int) -> Reader:
    """The first `n` items; with -1, all."""
    source, count = as_reader("firstn", reader), as_count("firstn", "n", n, -1)

    def first() -> Iterator[Any]:
        yield from itertools.islice(opened(source), None if count < 0 else count)

    return _reader_of(first)


@api
def xmap_readers(
    mapper: Callable[[Any], Any],
    reader: Any,
    process_num: int,
    buffer_size: int,
    order: bool = False,
) -> Reader:
    """Yield `mapper(item)`, computed ahead in `process_num` threads. The order is always kept."""
    mapper, source = function("mapper", mapper), as_reader("xmap_readers", reader)
    threads = as_count("xmap_readers", "process_num", process_num, 1)
    size = as_count("xmap_readers", "buffer_size", buffer_size) or _MAX_READ_AHEAD

    def mapped(workers: WorkerGroup) -> Iterator[Any]:
        return Pool(mapper, threads, use_processes=False).map(opened_later(source), workers)

    return lambda: BackgroundPass(mapped, size)


@api
def multiprocess_reader(
    readers: Sequence[Any], use_pipe: bool = True, queue_size: int = 1000
) -> Reader:
    """Run each reader in a process of its own, and yield an item from each in turn."""
    if not isinstance(readers, list | tuple) or not readers:
        raise ArgumentTypeError(
            f"multiprocess_reader: readers is {shorten(readers)}.", fix="pass a list of readers."
        )
    size = max(
        (as_count("multiprocess_reader", "queue_size", queue_size) or _MAX_READ_AHEAD)
        // len(readers),
        1,
    )
    sources = [as_reader("multiprocess_reader", each) for each in readers]
    makers = [functools.partial(in_process, source, size) for source in sources]
    return _reader_of(lambda: in_turn([BackgroundPass(make, size) for make in makers]))
