"""Settings for all datasets, under MindSpore's names."""

from __future__ import annotations

import multiprocessing
import random

import numpy as np

from lodflow_core.base import listed, shorten, whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_core.primitives import random_state

__all__ = [
    "get_multiprocessing_start_method",
    "get_seed",
    "set_multiprocessing_start_method",
    "set_seed",
]

_seed: int | None = None
_times_seeded = 0
_start_method: str | None = None


@api
def set_seed(seed: int) -> None:
    """Seed the order and randomness of datasets. It takes precedence over `lodflow.seed`.

    As in MindSpore, it also seeds `random` and `numpy.random`, which a generator function may
    use, and every `create_*_iterator` then starts at the same epoch, 0.
    """
    global _seed, _times_seeded
    _seed, _times_seeded = whole_number("set_seed", "seed", seed), _times_seeded + 1
    random.seed(_seed)
    np.random.seed(_seed % 2**32)


def get_seed() -> int:
    """Return the seed that was set here or by `lodflow.seed`, or 0 if none was."""
    return common_seed(current_seed())


def current_seed() -> int:
    """The seed that a new iterator will use, which is a fresh one if none was set."""
    return random_state.current_seed() if _seed is None else _seed


def common_seed(seed: int) -> int:
    """Replace a fresh seed with 0, for choices such as splits that all processes must share."""
    return 0 if random_state.is_fresh(seed) else seed


def seeding() -> tuple[int, int]:
    """Return something that changes whenever the seed in use is set, even to the same number."""
    return current_seed(), -random_state.times_seeded if _seed is None else _times_seeded


@api
def set_multiprocessing_start_method(start_method: str | None) -> None:
    """Start worker processes by "fork", "spawn" or "forkserver"; None follows Python's choice."""
    global _start_method
    available = multiprocessing.get_all_start_methods()
    if start_method is not None and start_method not in available:
        raise ArgumentError(
            f"The start method {shorten(start_method)} does not exist on this system.",
            fix=f"use one of {listed(available)}.",
        )
    _start_method = start_method


def get_multiprocessing_start_method() -> str:
    """Return how worker processes will be started."""
    chosen = _start_method or multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]
