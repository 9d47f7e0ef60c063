"""The products that NumPy's BLAS does better, on our threads instead of its own.

Two thread pools would compete for the cores, so BLAS is limited to one thread while it works for a
kernel. Its setting is restored afterwards, for the user's own NumPy code.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array

# BLAS sums in an order that depends on the shape, so the parts must not depend on the threads.
_MIN_PART_WORK = 1 << 24
_MIN_PART_SIDE = 256


@functools.cache
def _libraries() -> list[Any]:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


class _Limit:
    """Limits BLAS to one thread, process-wide. The last caller to leave restores the setting."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers: set[object] = set()
        self._saved: list[tuple[Any, int]] = []

    def run(self, function: Callable[..., Any], *arguments: Any) -> None:
        caller = object()
        try:
            with self._lock:
                self._callers.add(caller)
                for library in _libraries():
                    if (count := library.num_threads or 1) > 1:
                        self._saved.append((library, count))
                        library.set_num_threads(1)
            function(*arguments)
        finally:
            with self._lock:
                self._callers.discard(caller)
                if not self._callers:
                    self._restore()

    def _restore(self) -> None:
        while self._saved:
            library, count = self._saved.pop()
            library.set_num_threads(count)

    def after_fork(self) -> None:
        self._lock, self._callers = threading.Lock(), set()
        self._restore()


_limit = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.after_fork)


def _in_parts(task: Callable[[slice], Any], count: int, work: int, least: int) -> None:
    size = max(least, count * _MIN_PART_WORK // max(work, 1))
    parts = -(-count // size)

    def run(part: int) -> None:
        with np.errstate(all="ignore"):  # errstate is per thread
            _limit.run(task, slice(part * size, (part + 1) * size))

    threads.run_parts(run, parts, threads.count_for(work, parts))


def multiply(a: Array, b: Array) -> Array:
    """a @ b for two matrices."""
    out = arrays.empty((len(a), b.shape[1]), a.dtype)

    def some_rows(span: slice) -> None:
        np.matmul(a[span], b, out=out[span])

    def some_columns(span: slice) -> None:
        np.matmul(a, b[:, span], out=out[:, span])

    task = some_rows if len(a) >= b.shape[1] else some_columns
    _in_parts(task, max(out.shape), out.size * len(b), _MIN_PART_SIDE)
    return out


def multiply_stacks(a: Array, b: Array) -> Array:
    """a @ b for stacks of matrices, of one rank, whose leading axes broadcast."""
    lead = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    out = arrays.empty((*lead, a.shape[-2], b.shape[-1]), a.dtype)

    def some_matrices(span: slice) -> None:
        np.matmul(a[span] if len(a) > 1 else a, b[span] if len(b) > 1 else b, out=out[span])

    _in_parts(some_matrices, len(out), out.size * a.shape[-1], 1)
    return out
