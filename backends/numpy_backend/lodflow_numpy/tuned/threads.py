"""One thread pool for all kernels. The calling thread runs every part that no worker has taken."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

# Work is counted in multiply-adds of a matrix product. Waking a thread costs about this many.
MIN_WORK_PER_THREAD = 4_000_000
# The cost of one element in a memory-bound pass, and in a pass with exp or tanh.
STREAMED, TRANSCENDENTAL = 12, 30


def configured_count() -> int:
    """The number of threads that the environment asks for, or else of usable processors."""
    for name in ("LODFLOW_NUM_THREADS", "OMP_NUM_THREADS"):
        first = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP allows a list
        if first.isdecimal() and int(first) > 0:
            return int(first)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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


def _serve(jobs: SimpleQueue[_Job]) -> None:
    while True:
        job = jobs.get()
        while (part := job.claim()) is not None:
            try:
                job.task(part)
            except BaseException as error:
                job.outcomes.put(error)
            else:
                job.outcomes.put(None)


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.size = configured_count()
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._started = 0
        self._lock = threading.Lock()

    def offer(self, job: _Job, workers: int) -> None:
        with self._lock:
            while self._started < workers:
                try:
                    threading.Thread(None, _serve, "lodflow", (self._jobs,), daemon=True).start()
                except RuntimeError:  # the system has no more threads, or Python is exiting
                    break
                self._started += 1
        for _ in range(min(workers, self._started)):
            self._jobs.put(job)


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)


def count_for(work: int, most: int) -> int:
    """How many threads `work` is worth, if it can be cut into `most` parts."""
    return max(1, min(pool.size, most, work // MIN_WORK_PER_THREAD))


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


def run_range(loop: Callable[..., None], count: int, work: int, *rest: Any, unit: int = 1) -> None:
    """Call `loop(begin, end, *rest)` on spans that cover `count`, cut at multiples of `unit`."""
    if work < 2 * MIN_WORK_PER_THREAD or pool.size == 1:
        loop(0, count, *rest)
        return
    units = -(-count // unit)
    parts = count_for(work, units)
    edges = [min(count, units * part // parts * unit) for part in range(parts + 1)]
    run_parts(lambda part: loop(edges[part], edges[part + 1], *rest), parts, parts)
