"""Call a user's function on each row, so that the result does not depend on who runs it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from lodflow_datasets.pipeline.global_draws import names_global_generators
from lodflow_datasets.pipeline.node import Run
from lodflow_datasets.pipeline.randomness import GlobalsSnapshot, call_for_row, seed_globals
from lodflow_datasets.pipeline.workers import (
    JOBS_PER_WORKER,
    Pool,
    deferring_errors,
    raising_errors,
)

Item = tuple[int, Any]  # a row's position, and what the function needs for it
RowFunction = Callable[[int, Any], Any]

_ROWS_WATCHED = 64


def _call(function: RowFunction, key: int, item: Item) -> Any:
    return call_for_row(function, key, *item)


def _call_seeded(function: RowFunction, key: int, item: Item) -> Any:
    seed_globals(key, item[0])
    return call_for_row(function, key, *item)


class RowCalls:
    """Runs `function(position, payload)` inline, in threads or in processes.

    A process owns its `random` and `numpy.random`, and seeds them for every row. Here they are
    the caller's, and borrowing them is slow, so it is done only for a function whose code names
    them, or that is seen to use them. Threads cannot share them, so it runs in the caller's.
    """

    def __init__(self, function: RowFunction, workers: int = 1, processes: bool = False) -> None:
        self._function, self._workers = function, workers
        self._in_processes = processes and workers > 1
        self._uses_globals = self._tried_in_threads = False
        self._rows_to_watch = _ROWS_WATCHED

    @functools.cached_property
    def _names_globals(self) -> bool:
        # The function is an object of ours, whose fields hold the user's.
        return names_global_generators(vars(self._function).values())

    @property
    def borrows_globals(self) -> bool:
        """Whether the caller's `random` and `numpy.random` are seeded for each row."""
        return not self._in_processes and (self._uses_globals or self._names_globals)

    def __call__(self, run: Run, key: int, items: Iterator[Item]) -> Iterator[Any]:
        if self._in_processes:
            seeded = functools.partial(_call_seeded, self._function, key)
            return Pool(seeded, self._workers, use_processes=True).map(items, run.crew)
        self._uses_globals = self.borrows_globals
        if self._uses_globals or (self._workers == 1 and not run.in_background):
            return self._inline(key, items)
        if self._tried_in_threads:
            return self._unseeded(run, key, items)
        return self._try_in_threads(run, key, items)

    def _inline(self, key: int, items: Iterator[Item]) -> Iterator[Any]:
        for item in items:
            if self._uses_globals or self._rows_to_watch:
                yield self._borrowing_globals(key, item)
            else:
                yield call_for_row(self._function, key, *item)

    def _borrowing_globals(self, key: int, item: Item) -> Any:
        callers = GlobalsSnapshot()
        seed_globals(key, item[0])
        seeded = None if self._uses_globals else GlobalsSnapshot()
        try:
            return call_for_row(self._function, key, *item)
        finally:
            if seeded is not None:
                self._uses_globals = not seeded.is_current()
                self._rows_to_watch = max(0, self._rows_to_watch - 1)
            callers.restore()

    def _unseeded(self, run: Run, key: int, items: Iterator[Item]) -> Any:
        call = functools.partial(_call, self._function, key)
        if self._workers == 1:
            return (call(item) for item in items)
        return Pool(call, self._workers, use_processes=False).map(items, run.crew)

    def _try_in_threads(self, run: Run, key: int, items: Iterator[Item]) -> Iterator[Any]:
        """Start in threads, and begin again inline if the first row drew from the globals."""
        items = deferring_errors(items)
        # All that is read before the first result, so that only this function can draw.
        head = list(islice(items, JOBS_PER_WORKER * self._workers if self._workers > 1 else 1))
        copies = [copy.deepcopy(item) if type(item) is tuple else item for item in head]
        before = GlobalsSnapshot()
        results = self._unseeded(run, key, raising_errors(chain(copies, items)))
        first = list(islice(results, 1))
        self._uses_globals, self._tried_in_threads = not before.is_current(), bool(first)
        if self._uses_globals:
            results.close()
            before.restore()
            yield from self._inline(key, raising_errors(chain(head, items)))
        else:
            yield from first
            yield from results
