"""One thread pool for all kernels. The calling thread runs every part that no worker has taken.

Handing a compiled loop to a worker takes a microsecond or two: use `run_range` with the loop
itself, or `run_calls`. A Python function has to wait for the GIL, so it needs far more work.
"""

from __future__ import annotations

import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from queue import SimpleQueue
from typing import Any

import numpy as np

from lodflow_core.backend import cpu_quota, uninterrupted
from lodflow_numpy.tuned import workers
from lodflow_numpy.tuned.arrays import INT64
from lodflow_numpy.tuned.jit.compiler import COMPILED_LOOPS
from lodflow_numpy.tuned.jit.system import native_form

# Work is counted in multiply-adds of a matrix product. A compiled part should have this many,
MIN_WORK_PER_THREAD = 250_000
_PYTHON_FACTOR = 16  # and a part that starts in Python, this many times more
# The cost of one element in a memory-bound pass, and in a pass with exp or tanh.
STREAMED, TRANSCENDENTAL = 12, 30

Spans = tuple[tuple[int, int], ...]


def configured_count() -> int:
    """The number of threads that the environment asks for, or else of usable processors."""
    for name in ("LODFLOW_NUM_THREADS", "OMP_NUM_THREADS"):
        first = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP allows a list
        if first.isdecimal() and int(first) > 0:
            return int(first)
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Rounded down: a process that overruns its quota is stopped for the rest of the period.
    return max(1, int(min(count or 1, cpu_quota())))


class _Job:
    def __init__(self, task: Callable[[int], Any], parts: int) -> None:
        self.task: Any = task
        self.unclaimed = list(reversed(range(parts)))
        self.outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def claim(self) -> int | None:
        try:
            return self.unclaimed.pop()
        except IndexError:
            return None

    def help(self) -> None:
        while (part := self.claim()) is not None:
            try:
                self.task(part)
            except BaseException as error:
                self.outcomes.put(error)
            else:
                self.outcomes.put(None)


def _serve(starter: int, wait: Callable[[], None], jobs: deque[_Job]) -> None:
    if threading.get_native_id() == starter:  # a green thread's wait would stop its starter too
        return
    while True:
        wait()
        while jobs:
            jobs.popleft().help()


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.size = configured_count()
        self.board: Any = None
        self._jobs: list[deque[_Job]] = []  # of each worker
        self._lock = threading.Lock()

    def started(self, wanted: int) -> int:
        """Start workers until there are `wanted`, and say how many of those there are."""
        if len(self._jobs) >= wanted:
            return wanted
        serve, starter = workers.serve[INT64], threading.get_native_id()
        # No mailbox may get two readers, so Ctrl-C must not come between a start and its record.
        with self._lock, uninterrupted():
            if self.board is None:
                self.board = workers.new_board()
            while (number := len(self._jobs)) < min(wanted, workers.MAX_WORKERS):
                workers.add_mailbox(self.board, number)
                jobs: deque[_Job] = deque()
                arguments = starter, functools.partial(serve, self.board, number), jobs
                thread = threading.Thread(None, _serve, "lodflow", arguments, daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # the system has no more threads, or Python is exiting
                    break
                if thread.native_id == starter:  # gevent or eventlet has replaced the threads
                    self.size = 1
                    break
                self._jobs.append(jobs)
            return min(wanted, len(self._jobs))

    def offer(self, job: _Job, wanted: int) -> None:
        announce, count = workers.announce_tasks[INT64], self.started(wanted)
        for jobs in self._jobs[:count]:
            jobs.append(job)
        announce(self.board, count)


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)


def count_for(work: int, most: int, compiled: bool = False) -> int:
    """How many threads `work` is worth, if it can be cut into `most` parts.

    With `compiled` the parts are for `run_calls`, and otherwise for `run_parts`.
    """
    count = work // (MIN_WORK_PER_THREAD if compiled else MIN_WORK_PER_THREAD * _PYTHON_FACTOR)
    return 1 if count < 2 else max(1, min(pool.size, most, count))


def run_calls(loop: Callable[..., None], calls: list[tuple[Any, ...]], threads: int = 0) -> None:
    """Call a compiled `loop[dtype]` with each tuple of arguments, on up to `threads` threads.

    By default each call may have a thread.
    """
    parts = len(calls)
    threads = min(threads or pool.size, parts)
    if threads <= 1:
        for arguments in calls:
            loop(*arguments)
        return
    (adapter, code, kinds), count = native_form(loop), pool.started(threads - 1)
    width = len(kinds)
    words = np.empty(parts * width, INT64)
    launch = workers.launch[INT64]
    launch(pool.board, count, adapter, code, kinds, width, id(calls), parts, id(None), words)


def run_parts(task: Callable[[int], Any], parts: int, threads: int) -> None:
    """Call `task(part)` for each part, on up to `threads` threads."""
    if threads <= 1:
        for number in range(parts):
            task(number)
        return
    job, elsewhere = _Job(task, parts), parts
    try:
        pool.offer(job, threads - 1)
        while (part := job.claim()) is not None:
            elsewhere -= 1
            task(part)
        for _ in range(elsewhere):
            if (error := job.outcomes.get()) is not None:
                raise error
    except BaseException:
        # After Ctrl-C a worker finishes only its current part, whose arrays the task keeps alive.
        job.unclaimed.clear()
        raise
    job.task = None  # an idle worker still holds the job, so release the task's arrays


def spans(count: int, work: int, unit: int = 1, compiled: bool = True) -> Spans:
    """One (begin, end) for each thread that `work` is worth, cut at multiples of `unit`."""
    if work < 2 * MIN_WORK_PER_THREAD or pool.size == 1:
        return ((0, count),)
    return _cut(count, count_for(work, -(-count // unit), compiled), unit)


@functools.lru_cache(1024)
def _cut(count: int, parts: int, unit: int) -> Spans:
    units = -(-count // unit)
    return tuple(pairwise([*(units * part // parts * unit for part in range(parts)), count]))


def run_range(loop: Callable[..., None], count: int, work: int, *rest: Any, unit: int = 1) -> None:
    """Call `loop(begin, end, *rest)` on spans that cover `count`, cut at multiples of `unit`."""
    if work < 2 * MIN_WORK_PER_THREAD or pool.size == 1:
        loop(0, count, *rest)
    elif loop in COMPILED_LOOPS:
        run_calls(loop, [span + rest for span in spans(count, work, unit)])
    else:
        found = spans(count, work, unit, compiled=False)
        run_parts(lambda part: loop(*found[part], *rest), len(found), len(found))
