"""Random order and random numbers as pure functions of the seed, the epoch and the row."""

from __future__ import annotations

import hashlib
import random
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentError, api
from lodflow_core.lod import Index
from lodflow_core.primitives import random_state

_Words = NDArray[np.uint64]
_FEISTEL_ROUNDS = 6
_MAX_TABLE_SIZE = 4096
_MAX_VALUES_SHOWN = 100
_current = threading.local()


def derive_key(*parts: object) -> int:
    """Hash numbers and strings to 64 bits, the same on every system."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def _scramble(words: _Words, key: int) -> _Words:
    """SplitMix64's output function."""
    words = (words + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def random_words(key: int, start: int, stop: int) -> _Words:
    """Numbers `start` to `stop` of the random sequence that `key` names."""
    return _scramble(np.arange(start, stop, dtype=np.uint64), key)


class Permutation:
    """A random order of range(size) that is computed on demand, so it takes no memory.

    A Feistel network permutes the next power of two; a result beyond `size` is put through
    again. Small sizes, which such a network mixes badly, use a table.
    """

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._table = np.argsort(random_words(key, 0, size)) if size <= _MAX_TABLE_SIZE else None
        self._keys = random_words(key, 0, _FEISTEL_ROUNDS).tolist()
        self._bits = (size - 1).bit_length()

    def _encrypt(self, words: Any) -> _Words:
        low_bits = self._bits // 2
        for key in self._keys:
            high_bits = self._bits - low_bits
            low = words & np.uint64((1 << low_bits) - 1)
            high = (words >> np.uint64(low_bits)) ^ (
                _scramble(low, key) >> np.uint64(64 - high_bits)
            )
            words, low_bits = (low << np.uint64(high_bits)) | high, high_bits
        return words

    def __call__(self, positions: Index) -> Index:
        if self._table is not None:
            return self._table[positions]
        words = self._encrypt(positions.astype(np.uint64))
        outside = np.flatnonzero(words >= self._size)
        while len(outside):
            words[outside] = self._encrypt(words[outside])
            outside = outside[words[outside] >= self._size]
        return words.astype(np.int64)


@api
def row_rng() -> np.random.Generator:
    """Return the random generator of the row that is being loaded.

    Call it inside a function given to `map` or `filter`, or in a source's `__getitem__`. Its
    numbers depend only on the seed, the epoch and the row.
    """
    state = getattr(_current, "row", None)
    if state is None:
        raise ArgumentError(
            "row_rng() was called while no row is being loaded.",
            fix="call it in a function given to map or filter, or in a source's __getitem__.",
        )
    if state[1] is None:
        state[1] = np.random.default_rng(state[0])
    return state[1]


class RowError(Exception):
    """Wraps an exception from the user's function, adding the position of the row."""


def call_for_row(function: Callable[..., Any], key: int, position: int, payload: Any) -> Any:
    """Call `function(position, payload)` with `row_rng` set up for that row."""
    outer = getattr(_current, "row", None)
    _current.row = [(key, position), None]
    try:
        return function(position, payload)
    except Exception as error:
        raise RowError(position, _preview(payload)) from error
    finally:
        _current.row = outer


def _preview(payload: Any) -> str:
    if type(payload) is not tuple or not all(hasattr(value, "tolist") for value in payload):
        return ""
    shown = [v.tolist() if v.size <= _MAX_VALUES_SHOWN else f"<{v.shape}>" for v in payload]
    return shorten(shown, 100)


def seed_globals(key: int, position: int) -> None:
    """Seed `random` and `numpy.random` for one row."""
    seed = derive_key(key, position)
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])


class WorkerGenerators:
    """Seeds the generators of a worker process for each row.

    They start as copies of the caller's, so unseeded they would repeat in every worker and epoch.
    """

    def __init__(self, own: Sequence[object]) -> None:
        # Each one's present state goes into its seeds, so the seed that the user gave it counts.
        self._own = [(each, derive_key(at, _state_of(each))) for at, each in enumerate(own)]

    def seed(self, key: int, position: int) -> None:
        seed_globals(key, position)
        seed = derive_key(key, position, "libraries") >> 1
        random_state.STATE.adopt(np.array([seed, 0], np.int64), None)
        if hasattr(torch := sys.modules.get("torch"), "default_generator"):
            torch.default_generator.manual_seed(seed)  # type: ignore[union-attr]
        for generator, salt in self._own:
            _reseed(generator, derive_key(key, position, salt))


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.random()
    if isinstance(generator, np.random.RandomState):
        return generator.bytes(8)
    if isinstance(generator, np.random.BitGenerator):
        return generator.random_raw()
    return generator.initial_seed()


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed([seed & 0xFFFFFFFF, seed >> 32])
        except TypeError:  # only MT19937 can be seeded in that way
            _reseed(generator._bit_generator, seed)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    else:
        generator.manual_seed(seed)


class GlobalsSnapshot:
    """The state of `random` and `numpy.random` at one moment."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)
        # Lists can be compared, and NumPy restores them many times faster than arrays.
        for name, part in self._numpy["state"].items():
            self._numpy["state"][name] = np.asarray(part).tolist()

    def _numpy_words(self) -> list[Any]:
        return [self._numpy["state"], self._numpy["has_gauss"]]

    def is_current(self) -> bool:
        now = GlobalsSnapshot()
        return self._python == now._python and self._numpy_words() == now._numpy_words()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
