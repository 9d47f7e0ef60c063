"""Call a user's function on each row, with the same result for any kind of worker."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from lodflow_core.errors import DataError
from lodflow_datasets import config
from lodflow_datasets.pipeline import forks, reachable
from lodflow_datasets.pipeline.node import Node, Run
from lodflow_datasets.pipeline.randomness import (
    GlobalsSnapshot,
    RowError,
    WorkerGenerators,
    call_for_row,
    seed_globals,
)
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


def _users_objects(function: RowFunction) -> list[object]:
    """The user's objects that one of our callable wrappers holds in its fields."""
    return list(vars(function).values())


class _InWorker:
    """The call in a worker process, which seeds all its generators for every row."""

    def __init__(self, function: RowFunction, key: int) -> None:
        self._function, self._key = function, key
        # Search once before forking. A spawned worker has new modules, so it searches itself.
        self._own = self._search() if config.get_multiprocessing_start_method() == "fork" else None

    def _search(self) -> list[object]:
        return reachable.own_generators(_users_objects(self._function))

    @functools.cached_property
    def _generators(self) -> WorkerGenerators:
        return WorkerGenerators(self._search() if self._own is None else self._own)

    def __call__(self, item: Item) -> Any:
        self._generators.seed(self._key, item[0])
        return call_for_row(self._function, self._key, *item)


class RowCalls:
    """Runs `function(position, payload)` inline, in threads or in processes.

    A worker process seeds its own `random` and `numpy.random` for every row. In the caller's
    process they must also be saved and restored, which is slow. That is done only for a function
    that names them or is seen to use them, and such a function runs in the caller's thread.

    An error's note names `op_name`, and the row of `source` that it was given.
    """

    def __init__(
        self,
        op_name: str,
        source: Node | None,
        function: RowFunction,
        workers: int = 1,
        processes: bool = False,
    ) -> None:
        self._op_name, self._source, self._function = op_name, source, function
        self._processes, self._threads = (workers, 1) if processes else (1, workers)
        self._uses_globals = self._tried_in_threads = False
        self._rows_to_watch = _ROWS_WATCHED

    @functools.cached_property
    def _names_globals(self) -> bool:
        named = reachable.named_by(_users_objects(self._function))
        return any(map(reachable.is_global_generator, named))

    @functools.cached_property
    def has_own_generators(self) -> bool:
        """Whether the function may draw from a generator whose state no seed of ours restores."""
        return bool(reachable.own_generators(_users_objects(self._function)))

    def _in_processes(self) -> bool:
        """Whether to use worker processes: not if the function needs a library that forks break.

        It then runs inline. Spawned workers would lose the state of the program's modules, and
        threads would share the source's open files.
        """
        if self._processes == 1:
            return False
        if config.get_multiprocessing_start_method() != "fork" or not forks.broken_packages():
            return True
        # Many libraries name JAX in branches that this program never takes.
        named = reachable.named_by(_users_objects(self._function), through_libraries=False)
        return not forks.needs_broken_package(named)

    @property
    def borrows_globals(self) -> bool:
        """Whether the caller's `random` and `numpy.random` are seeded for each row."""
        return not self._in_processes() and (self._uses_globals or self._names_globals)

    def __call__(self, run: Run, key: int, items: Iterator[Item]) -> Iterator[Any]:
        try:
            yield from self._results(run, key, items)
            return
        except RowError as failed:
            error, (position, values) = failed.__cause__ or failed, failed.args
        # Raised out here, so that it does not take the RowError for its context.
        is_named = isinstance(error, DataError) and f"ow {position}" in error.cause
        if not (is_named and self._source is None):
            with contextlib.suppress(AttributeError):  # a frozen dataclass takes no note
                error.add_note(self._note(run, position, values))
        raise error

    def _note(self, run: Run, position: int, values: str) -> str:
        place = f"{'batch' if self._op_name == 'per_batch_map' else 'row'} {position}"
        if self._source is not None:
            origin = self._source.origin(run, position)
            in_epoch = f"{place} of its input in epoch {run.epoch}"
            place = in_epoch if origin is None else f"row {origin} of the source"
        return f"  In {self._op_name}, for {place}" + (f": {values}" if values else ".")

    def _results(self, run: Run, key: int, items: Iterator[Item]) -> Iterator[Any]:
        if self._in_processes():
            pool = Pool(_InWorker(self._function, key), self._processes, use_processes=True)
            return pool.map(items, run.workers)
        self._uses_globals = self._uses_globals or self._names_globals
        if self._uses_globals or (self._threads == 1 and not run.in_background):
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
        if self._threads == 1:
            return (call(item) for item in items)
        return Pool(call, self._threads, use_processes=False).map(items, run.workers)

    def _try_in_threads(self, run: Run, key: int, items: Iterator[Item]) -> Iterator[Any]:
        """Start in threads, and begin again inline if the first row drew from the globals."""
        items = deferring_errors(items)
        # Read the first inputs now, so that draws by earlier steps are not blamed on this one.
        head = list(islice(items, JOBS_PER_WORKER * self._threads if self._threads > 1 else 1))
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
