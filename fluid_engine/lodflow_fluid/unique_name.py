"""Generated names, such as `fc_0`. Saved parameters are found by them."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lodflow_core.errors import ArgumentTypeError
from lodflow_fluid.guards import guard_function

__all__ = ["generate", "guard", "switch"]


class UniqueNameGenerator:
    """Numbers the uses of each key from 0."""

    def __init__(self, prefix: str | None = None) -> None:
        self.ids: Counter[str] = Counter()
        self.prefix = prefix or ""

    def __call__(self, key: str) -> str:
        self.ids[key] += 1
        return f"{self.prefix}{key}_{self.ids[key] - 1}"


class _Rehearsal(threading.local):
    keys: list[str] | None = None


generator, _rehearsal = UniqueNameGenerator(), _Rehearsal()


def generate(key: str) -> str:
    """`key_N`, where N counts the earlier calls with this key."""
    if _rehearsal.keys is None:
        return generator(key)
    _rehearsal.keys.append(key)
    return key


@contextlib.contextmanager
def rehearsal() -> Iterator[list[str]]:
    """List the keys that this thread asks for inside the block, and count none of them."""
    try:
        _rehearsal.keys = keys = list[str]()
        yield keys
    finally:
        _rehearsal.keys = None


generate_with_ignorable_key = generate


def is_latest(name: str) -> bool:
    """Whether `name`, or the layer's name that it extends, is the last one made of its key."""
    if not isinstance(generator, UniqueNameGenerator):
        return False
    key, _, number = name.removesuffix(".out").removeprefix(generator.prefix).rpartition("_")
    return key in generator.ids and number == str(generator.ids[key] - 1)


def switch(new_generator: Any = None, new_para_name_checker: Any = None) -> Any:
    """Count with another generator, or afresh. Returns a pair that restores the old one."""
    global generator
    if isinstance(new_generator, tuple):
        new_generator = new_generator[0]
    if isinstance(new_generator, bytes):
        new_generator = new_generator.decode()
    if new_generator is None or isinstance(new_generator, str):
        new_generator = UniqueNameGenerator(new_generator)
    if not callable(new_generator):
        raise ArgumentTypeError(
            f"unique_name: {new_generator!r:.60} is neither a prefix nor a generator.",
            fix="give a string, or nothing.",
        )
    old, generator = generator, new_generator
    return old, None


@guard_function
def guard(new_generator: Any = None) -> Iterator[None]:
    """Count afresh inside a `with` block. A string becomes the prefix of every name."""
    old = switch(new_generator)
    try:
        yield
    finally:
        switch(*old)
