"""The numbers of the op `uniform`, in plain NumPy."""

from __future__ import annotations

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def uniform_at(key: np.ndarray, places: np.ndarray) -> np.ndarray:
    """float32 in [0, 1): the numbers of the key [seed, counter] at the int64 flat `places`."""
    seed, counter = key.astype(np.uint64)
    stream = _mix(_mix(seed + _GOLDEN) + counter)
    bits = _mix(stream + _GOLDEN * (places + 1).view(np.uint64))
    return (bits >> 40).astype(np.float32) / (1 << 24)
