"""A caching allocator for large arrays.

A training step frees and allocates the same few megabytes. The C allocator hands them back to the
system in between, and the page faults can cost as much as the arithmetic.
"""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

import numpy as np

MIN_BYTES = 1 << 14  # smaller arrays are left to NumPy
_MAX_KEPT_BYTES = 1 << 28
_CACHE_LINE = 64


class _Block(np.ndarray):
    """Raw bytes.

    NumPy collapses a chain of bases only within one type. With this subclass as the base, a view
    keeps the allocated array alive, and not just the block.
    """

    start: int  # the first byte on a cache line's boundary


class _Lease(weakref.ref[np.ndarray]):
    __slots__ = ("block",)
    block: _Block


# Block sizes are powers of two; a large block's untouched pages cost nothing. A lease's callback is
# a method written in C, so it needs no lock and cannot swallow a Ctrl-C.
_returned: list[deque[Any]] = [deque() for _ in range(_MAX_KEPT_BYTES.bit_length())]
_leases: list[dict[int, _Lease]] = [{} for _ in _returned]  # the latest of each block


def _new_block(size: int) -> _Block:
    block = _Block((size + _CACHE_LINE,), np.uint8)
    block.start = -block.ctypes.data % _CACHE_LINE
    return block


def _idle_block(power: int) -> _Block | None:
    try:
        return _returned[power].pop().block  # the latest, which may still be in the cache
    except IndexError:
        return None


def kept_bytes() -> int:
    """The total size of all blocks, in use or idle."""
    return sum(len(leases) << power for power, leases in enumerate(_leases))


def _make_room(size: int) -> bool:
    """Free idle blocks until `size` more bytes may be kept. False if that is not enough."""
    excess = kept_bytes() + size - _MAX_KEPT_BYTES
    for power in range(len(_returned)):
        while excess > 0 and (block := _idle_block(power)) is not None:
            del _leases[power][id(block)]
            excess -= 1 << power
    return excess <= 0


def allocate(shape: tuple[int, ...], dtype: np.dtype, size: int) -> np.ndarray:
    """An array of `size` bytes that starts on a cache line, so that no vector straddles two."""
    power = (size - 1).bit_length()
    if size <= _MAX_KEPT_BYTES // 8:
        block = _idle_block(power)
        if block is None and (block := _idle_block(power + 1)) is not None:
            power += 1
        if block is None and _make_room(1 << power):
            block = _new_block(1 << power)
        if block is not None:
            array = np.ndarray(shape, dtype, block, block.start)
            lease = _Lease(array, _returned[power].append)
            lease.block = block
            _leases[power][id(block)] = lease
            return array
    block = _new_block(size)
    return np.ndarray(shape, dtype, block, block.start)
