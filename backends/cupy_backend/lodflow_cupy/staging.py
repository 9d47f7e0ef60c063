"""Pinned buffers that an upload may still be reading."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any, NamedTuple

import cupy

# One event follows this many buffers or bytes, since an event costs as much as a small upload.
_BATCH_COUNT, _BATCH_BYTES = 16, 1 << 20
_PAGE = 4096


class _Batch(NamedTuple):
    event: Any
    buffers: list[Any]
    size: int


class Staging:
    """Holds one GPU's buffers back from CuPy's pinned pool until their copies are done."""

    def __init__(self) -> None:
        self.size = 0  # the bytes that are held
        self._batches: deque[_Batch] = deque()
        self._latest: list[Any] = []
        self._latest_size = 0
        self._lock = threading.Lock()

    def hold(self, buffer: Any, size: int) -> None:
        """Keep `buffer`, whose copy has just been queued on the current stream."""
        size = max(size, _PAGE)
        with self._lock:
            self._latest.append(buffer)
            self._latest_size += size
            self.size += size
            if len(self._latest) < _BATCH_COUNT and self._latest_size < _BATCH_BYTES:
                return
            while self._batches and self._batches[0].event.done:
                self.size -= self._batches.popleft().size
            event = cupy.cuda.Event(disable_timing=True)
            event.record()
            self._batches.append(_Batch(event, self._latest, self._latest_size))
            self._latest, self._latest_size = [], 0

    def wait(self) -> None:
        """Wait for the default stream, and release the buffers that were queued before."""
        with self._lock:
            held = [self._batches, self._latest]
            self._batches, self._latest, self._latest_size, self.size = deque(), [], 0, 0
        cupy.cuda.runtime.streamSynchronize(0)
        held.clear()
