"""The records in which cases are written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lodflow import LodflowError
from lodflow_conformance.batches import EVERY_BATCH, Batch, Draw


@dataclass(frozen=True, eq=False)
class Case:
    """`call` on tensors must give what `reference` gives on arrays and `Packed` values.

    The name is "op" or "op/variant". The first case of each op belongs to the sample.
    """

    name: str
    inputs: Callable[[Draw], Any]
    call: Callable[..., Any]
    reference: Callable[..., Any]
    gradient: bool = True  # whether float inputs get theirs checked by finite differences
    exact: bool = False  # compare every digit, and leave out the float32 run
    slack: float = 1.0  # widens the tolerance, for long chains of rounding errors
    batches: tuple[Batch, ...] = EVERY_BATCH


@dataclass(frozen=True, eq=False)
class ErrorCase:
    """`call` must raise `error` with `message`, in which " ... " stands for anything."""

    name: str
    inputs: tuple[Any, ...]
    call: Callable[..., Any]
    error: type[LodflowError]
    message: str


@dataclass(frozen=True)
class Check:
    """One thing that passes or fails on the current backend."""

    name: str
    run: Callable[[], None]
    in_sample: bool = True
