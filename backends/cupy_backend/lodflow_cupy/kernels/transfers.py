"""Copying host values to the device. Arrays derived from a LoD are cached on that LoD."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_cupy.kernels.table import primitive
from lodflow_cupy.memory import Array, current

_index_copies: dict[tuple[Any, ...], tuple[Array, weakref.ref[np.ndarray]]] = {}


def derived(lod: LoD, key: Any, make: Callable[[], np.ndarray]) -> Array:
    """`make()` on the device, sent once for this LoD."""
    device = current.device
    return lod.derived((device, key), lambda: device.upload(make()))


def offsets_of(lod: LoD) -> Array:
    """A one-level LoD's offsets on the device."""
    return derived(lod, "offsets", lambda: lod.offsets[0])


@functools.lru_cache(maxsize=4096)
def _scalar(device: Any, dtype: np.dtype, content: bytes) -> Array:
    return device.upload(np.frombuffer(content, dtype).reshape(()))


@primitive("from_host")
def from_host(value: Any, *shape: int, dtype: np.dtype) -> Array:
    device = current.device
    with np.errstate(all="ignore"):
        array = np.asarray(value).astype(dtype, copy=False)
    if array.ndim == 0:
        return _scalar(device, dtype, array.tobytes())
    if array is not value or array.flags.writeable:
        return device.upload(array)
    key = device, id(array)  # a read-only array is an index map cached on a LoD
    if key not in _index_copies:
        watcher = weakref.ref(array, functools.partial(_index_copies.pop, key))
        _index_copies[key] = device.upload(array), watcher
    return _index_copies[key][0]
