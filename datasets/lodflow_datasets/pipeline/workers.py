"""Bounded, ordered work in background threads or processes."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, Protocol

from lodflow_core.errors import Site, WorkerError, _is_hidden
from lodflow_core.files import warn
from lodflow_datasets.pipeline.processes import Outcome, Work, WorkerProcess, pickle_for_workers

JOBS_PER_WORKER = 2
MAX_JOB_ROWS = 32
_SHORT_JOB_SECONDS = 0.002
_STALL_SECONDS = 60.0  # warn of a reader that gives nothing for this long
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0


class Failure(NamedTuple):
    """An error met while reading ahead. It is raised once the items before it are delivered."""

    error: BaseException


def deferring_errors(items: Iterator[Any]) -> Iterator[Any]:
    """Yield the items, and last a Failure if reading them raised."""
    try:
        yield from items
    except Exception as error:
        yield Failure(error)


def raising_errors(items: Iterator[Any]) -> Iterator[Any]:
    for item in items:
        if type(item) is Failure:
            raise item.error
        yield item


class AbandonedError(BaseException):
    """Unwinds a background thread whose pass was closed."""


class _Member(Protocol):
    def pause(self) -> None: ...
    def close(self) -> None: ...


class WorkerGroup:
    """All the workers of one pass, so that they can be stopped from outside it."""

    def __init__(self) -> None:
        self._members: set[_Member] = set()
        self._process_id = os.getpid()
        self.is_closed = False

    def _may_stop(self) -> bool:
        """False in a forked child and at exit, when a dead thread may hold a member's lock."""
        return not sys.is_finalizing() and os.getpid() == self._process_id

    @contextlib.contextmanager
    def managing(self, member: _Member) -> Iterator[None]:
        self._members.add(member)
        try:
            yield
        finally:
            self._members.discard(member)
            if self._may_stop():
                member.close()

    def pause(self) -> None:
        """End the workers. They start again, losing nothing, if the pass goes on."""
        for member in list(self._members) if self._members and self._may_stop() else ():
            member.pause()

    def close(self) -> None:
        self.is_closed = True
        for member in list(self._members) if self._members and self._may_stop() else ():
            member.close()

    def check(self) -> None:
        if self.is_closed:
            raise AbandonedError


def _start_thread(target: Callable[..., None], *args: Any) -> threading.Thread:
    # A daemon, since a thread that is stuck in the user's code must not hold up exit.
    thread = threading.Thread(target=target, args=args, name="lodflow-worker", daemon=True)
    thread.start()
    return thread


def _join(threads: list[threading.Thread]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


@dataclass
class _Job:
    items: list[Any]
    outcome: Outcome = field(default_factory=lambda: ([], None))
    done: threading.Event = field(default_factory=threading.Event)
    is_taken: bool = False
    seconds: float = 0.0


@dataclass
class _EachItem:
    function: Callable[[Any], Any]

    def __call__(self, items: list[Any]) -> Outcome:
        results = []
        try:
            for item in items:
                results.append(self.function(item))
        except BaseException as error:
            return results, error
        return results, None


class Pool:
    """Applies a function to items in order. A process is driven by a thread of its own."""

    def __init__(self, function: Callable[[Any], Any], size: int, use_processes: bool) -> None:
        self._work, self._size, self._use_processes = _EachItem(function), size, use_processes
        self._pending: deque[_Job] = deque()
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._paused = threading.Event()
        self._threads: list[threading.Thread] = []
        self._processes: list[WorkerProcess] = []
        self._lock = threading.RLock()  # a prefetch thread may be starting what another closes

    def map(self, items: Iterator[Any], workers: WorkerGroup) -> Generator[Any, None, None]:
        items, job_size = deferring_errors(items), 1
        with workers.managing(self):
            while True:
                self._wake(workers)
                while len(self._pending) < JOBS_PER_WORKER * self._size:
                    if not self._submit(list(islice(items, job_size))):
                        break
                if not self._pending:
                    return
                job = self._next_done(workers)
                if job.seconds < _SHORT_JOB_SECONDS:
                    job_size = min(MAX_JOB_ROWS, max(job_size, 2 * len(job.items)))
                results, error = job.outcome
                yield from results
                if error is not None:
                    raise error

    def _submit(self, items: list[Any]) -> bool:
        failure = items.pop() if items and type(items[-1]) is Failure else None
        if items:
            self._pending.append(_Job(items))
            self._queue.put(self._pending[-1])
        if failure is not None:
            self._pending.append(_Job([], ([], failure.error), is_taken=True))
            self._pending[-1].done.set()
        return bool(items)

    def _next_done(self, workers: WorkerGroup) -> _Job:
        # Short waits, because Windows delivers Ctrl-C only between them.
        while not self._pending[0].done.wait(_POLL_SECONDS):
            workers.check()
            for process in self._processes:
                if process.has_died():
                    raise process.exit_error()
        return self._pending.popleft()

    def _wake(self, workers: WorkerGroup) -> None:
        with self._lock:
            workers.check()
            if self._threads:
                return
            self._queue, self._paused = queue.SimpleQueue(), threading.Event()
            for job in self._pending:
                # A thread always finishes the job that it took; a process was killed in it.
                if not job.done.is_set() and (self._use_processes or not job.is_taken):
                    self._queue.put(job)
            if self._use_processes:
                pickled = pickle_for_workers(self._work)
                for _ in range(self._size):
                    self._processes.append(WorkerProcess(self._work, pickled))
            for work in [*self._processes] if self._processes else [self._work] * self._size:
                self._threads.append(_start_thread(self._serve, work, self._queue, self._paused))

    def _serve(
        self, work: Work, jobs: queue.SimpleQueue[_Job | None], paused: threading.Event
    ) -> None:
        while (job := jobs.get()) is not None and not paused.is_set():
            job.is_taken, started = True, time.perf_counter()
            try:
                outcome = work(job.items)
            except BaseException as error:
                outcome = [], error
            if self._use_processes and paused.is_set():
                return
            job.outcome, job.seconds = outcome, time.perf_counter() - started
            job.done.set()

    def pause(self) -> None:
        with self._lock:
            self._paused.set()
            threads, self._threads = self._threads, []
            processes, self._processes = self._processes, []
            for _ in threads:
                self._queue.put(None)
            for process in processes:
                process.kill()
        _join(threads)

    close = pause


class Prefetcher:
    """Reads up to `size` items ahead in a thread. `upstream` is the group that makes them."""

    _END = object()

    def __init__(
        self, items: Iterator[Any], size: int, upstream: WorkerGroup, timeout: float | None = None
    ) -> None:
        self._items, self._size, self._upstream = items, size, upstream
        self._timeout = timeout
        self._ready: deque[Any] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_paused = self._has_ended = self._has_warned = False

    def read(self, workers: WorkerGroup) -> Iterator[Any]:
        with workers.managing(self):
            while (item := self._next(workers)) is not self._END:
                if type(item) is Failure:
                    raise item.error
                yield item

    def start(self) -> None:
        """Begin to read ahead. Asking for an item does this too."""
        with self._changed:
            self._is_paused = False
            if self._thread is None and not self._has_ended:
                self._thread = _start_thread(self._fill)

    @property
    def waiting(self) -> int:
        """How many items are ready."""
        with self._changed:
            return max(len(self._ready) - self._has_ended, 0)

    def _next(self, workers: WorkerGroup) -> Any:
        asked = time.monotonic()
        with self._changed:
            while True:
                workers.check()
                self.start()
                if self._ready:
                    self._changed.notify_all()
                    return self._ready.popleft()
                waited = time.monotonic() - asked
                if waited > _STALL_SECONDS and not self._has_warned:
                    self._has_warned = True
                    stalled = f"The reader has given nothing for {_STALL_SECONDS:g} seconds."
                    warn(f"{stalled} {self._waiting_at()}".strip())
                if self._timeout is not None and waited > self._timeout:
                    raise WorkerError(
                        f"A worker gave no batch within the timeout of {self._timeout:g} seconds.",
                        self._waiting_at(),
                        fix="raise timeout, or set it to 0 to wait without a limit.",
                    )
                self._changed.wait(_POLL_SECONDS)

    def _waiting_at(self) -> str:
        """The user's line that the thread is at, if it is in their code at all."""
        frame = sys._current_frames().get((self._thread and self._thread.ident) or 0)
        for each, line in traceback.walk_stack(frame) if frame else ():
            package = each.f_globals.get("__name__", "").partition(".")[0]
            if package not in sys.stdlib_module_names and not _is_hidden(each):
                return f"It is waiting at {Site(each.f_code.co_filename, line)}"
        return ""

    def _fill(self) -> None:
        while self._wait_for_room():
            try:
                item = next(self._items, self._END)
            except BaseException as error:
                item = Failure(error)
            with self._changed:
                self._ready.append(item)
                self._has_ended = item is self._END or type(item) is Failure
                self._changed.notify_all()
        self._upstream.pause()
        with self._changed:
            self._thread = None
            self._changed.notify_all()

    def _wait_for_room(self) -> bool:
        with self._changed:
            while not (self._is_paused or self._has_ended):
                if len(self._ready) < self._size:
                    return True
                self._changed.wait()
            return False

    def pause(self) -> None:
        with self._changed:
            self._is_paused, thread = True, self._thread
            self._changed.notify_all()
        _join([thread] if thread else [])

    def close(self) -> None:
        self._upstream.close()
        self.pause()
