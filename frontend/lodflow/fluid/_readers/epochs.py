"""One pass over a user's reader: opening it, and running it in a thread or a process."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentTypeError, LodflowError, hide_frames, user_site
from lodflow_datasets.pipeline.processes import Outcome, WorkerProcess, pickle_for_workers
from lodflow_datasets.pipeline.workers import AbandonedError, Prefetcher, WorkerGroup

Reader = Callable[[], Iterable[Any]]


def as_reader(op_name: str, reader: Any) -> Reader:
    """A function of no arguments that starts a pass. A list or a dataset stands for one."""
    if callable(reader):
        try:
            with contextlib.suppress(ValueError):  # some built-ins have no signature
                inspect.signature(reader, follow_wrapped=False).bind()
        except TypeError as error:
            raise ArgumentTypeError(
                f"{op_name}: the reader {_name(reader)} cannot be called without "
                f"arguments: {error}.",
                fix="pass `lambda: reader(path)`, or call it if it returns a reader.",
            ) from None
        return reader
    if isinstance(reader, Iterator):
        raise ArgumentTypeError(
            f"{op_name}: the reader is a {type(reader).__name__} object, which would be empty from "
            "the second epoch on.",
            fix="pass the generator function itself, without calling it, or `lambda: reader(...)`.",
        )
    if not isinstance(reader, Iterable) or isinstance(reader, str | bytes | Mapping):
        raise ArgumentTypeError(
            f"{op_name}: {shorten(reader)} is not a reader.",
            fix="pass a function of no arguments that yields the data.",
        )
    return reader.__iter__


def _name(reader: Any) -> str:
    return repr(getattr(reader, "__name__", type(reader).__name__))


def opened(reader: Reader) -> Iterator[Any]:
    items = reader()
    if isinstance(items, Iterable) or hasattr(items, "__getitem__"):
        return iter(items)
    raise ArgumentTypeError(
        f"The reader {_name(reader)} returned {shorten(items)}, which cannot be iterated.",
        fix="it makes a reader, so pass what it returns: add the brackets."
        if callable(items)
        else "yield the data from it.",
    )


def opened_later(reader: Reader) -> Iterator[Any]:
    """Like `opened`, but call the reader in the thread that asks for the first item."""
    yield from opened(reader)


def blame_user(error: BaseException) -> None:
    """Remove lodflow's frames from the traceback. Follow it with a bare `raise`."""
    if isinstance(error, LodflowError) and error.site is None:
        error.site = user_site()
    hide_frames(error)


def with_user_frames(items: Iterable[Any]) -> Iterator[Any]:
    try:
        yield from items
    except Exception as error:
        blame_user(error)
        raise


class BackgroundPass:
    """Reads up to `size` items of `make(workers)` ahead in a thread.

    It stops when it is closed, when it is dropped, and when Python exits.
    """

    def __init__(
        self, make: Callable[[WorkerGroup], Iterator[Any]], size: int, timeout: float | None = None
    ) -> None:
        self._workers, upstream = WorkerGroup(), WorkerGroup()
        self._prefetcher = Prefetcher(make(upstream), size, upstream, timeout)
        self._items = self._prefetcher.read(self._workers)
        self.close = weakref.finalize(self, _stop, self._workers, self._prefetcher)

    def start(self) -> BackgroundPass:
        """Begin to read now, rather than at the first request."""
        self._prefetcher.start()
        return self

    @property
    def waiting(self) -> int:
        return self._prefetcher.waiting if self.close.alive else 0

    def __iter__(self) -> BackgroundPass:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._items)
        except AbandonedError:
            raise StopIteration from None
        except BaseException as error:
            self.close()
            blame_user(error)
            raise

    next = __next__


def _stop(workers: WorkerGroup, prefetcher: Prefetcher) -> None:
    workers.is_closed = True
    with workers.managing(prefetcher):  # it may have started before anything was asked of it
        pass


class _Streaming:
    """In a worker: each call gives the items that are ready, at least one; none at the end."""

    def __init__(self, reader: Reader, size: int) -> None:
        self._reader, self._size = reader, size
        self._ahead: Prefetcher | None = None

    def _pickled(self) -> Iterator[bytes]:
        yield from map(pickle.dumps, opened(self._reader))  # at once: it may reuse its buffer

    def __call__(self, _: list[Any]) -> Outcome:
        if self._ahead is None:
            self._ahead = Prefetcher(self._pickled(), self._size, WorkerGroup())
            self._items = self._ahead.read(WorkerGroup())
        results: list[bytes] = []
        try:
            results += islice(self._items, 1)
            results += islice(self._items, self._ahead.waiting)
        except BaseException as error:
            return results, error
        return results, None


class _Process(WorkerProcess):
    pause = close = WorkerProcess.kill


def _received(process: _Process, workers: WorkerGroup) -> Iterator[Any]:
    with workers.managing(process):
        yield None
        while True:
            workers.check()
            results, error = process([])
            yield from map(pickle.loads, results)
            if error is not None:
                raise error
            if not results:
                return


def in_process(reader: Reader, size: int, workers: WorkerGroup) -> Iterator[Any]:
    """The items of a reader that runs in a process of its own, `size` items ahead.

    The process starts now: a later fork could copy a lock that the training loop holds.
    """
    work = _Streaming(reader, size)
    items = _received(_Process(work, pickle_for_workers(work)), workers)
    next(items)  # from here on, closing the group ends the process
    return items


def in_turn(passes: list[BackgroundPass]) -> Iterator[Any]:
    """An item from each pass in turn, so that the order does not depend on timing."""
    try:
        running = [each.start() for each in passes]
        while running:
            for each in list(running):
                try:
                    item = next(each)
                except StopIteration:
                    running.remove(each)
                else:
                    yield item
    finally:
        for each in passes:
            each.close()
