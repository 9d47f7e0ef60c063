"""The hook by which a front end, such as Fluid, turns batches into feeds for its programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from lodflow_core.errors import ArgumentError


class Feeder(Protocol):
    def is_active(self) -> bool:
        """Whether `FeatureDataset.start()` without places is meant for this front end."""

    def start(self, dataset: Any, places: Any) -> Iterator[Any]: ...

    def placeholders(self, dataset: Any) -> list[Any]: ...


_load: Callable[[], Feeder] | None = None


def register(load: Callable[[], Feeder]) -> None:
    """`load()` is called at the first use, so that registering imports nothing."""
    global _load
    _load = load


def is_active() -> bool:
    return _load is not None and _load().is_active()


def feeder(call: str) -> Feeder:
    if _load is None:
        raise ArgumentError(
            f"{call} is for Fluid programs, but Fluid has not been imported.",
            fix="write `from lodflow import fluid` first.",
        )
    return _load()
