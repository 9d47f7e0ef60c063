"""Iterators over a dataset, whose place can be saved and resumed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lodflow_core.base import shorten
from lodflow_core.errors import (
    ArgumentError,
    CheckpointError,
    LodflowError,
    api,
    hide_frames,
    plural,
    runs_user_code,
    user_site,
)
from lodflow_datasets import config, digests
from lodflow_datasets.pipeline.batching import Batching
from lodflow_datasets.pipeline.holdout import Cuts, Holdout
from lodflow_datasets.pipeline.layout import Layout
from lodflow_datasets.pipeline.node import Node, Run
from lodflow_datasets.pipeline.randomness import derive_key
from lodflow_datasets.pipeline.workers import WorkerGroup
from lodflow_datasets.values import Row

STATE_FORMAT = "lodflow.iterator"
STATE_VERSION = 1
_COUNTERS = ("seed", "epoch", "position", "passes")
_NEW_EPOCH = "or leave the state out and begin an epoch with create_tuple_iterator(epoch=...)."


class EpochCounter:
    """The epoch of a dataset's next pass. Seeding anew starts it at 0 again."""

    def __init__(self) -> None:
        self._seeding, self._next = (0, 0), 0

    def claim(self, epoch: int | None) -> int:
        """Return `epoch`, or by default the next one, and count on from it."""
        seeding = config.seeding()
        if epoch is None:
            epoch = self._next if seeding == self._seeding else 0
        self._seeding, self._next = seeding, epoch + 1
        return epoch


class DatasetIterator:
    """Yields a dataset's rows; each `for` over it is one epoch.

    Leaving a loop early stops the workers, and a later loop goes on from the same row.
    """

    def __init__(
        self,
        node: Node,
        present: Callable[[Row], Any],
        num_epochs: int | None,
        counter: EpochCounter,
        epoch: int | None,
    ) -> None:
        self._workers = WorkerGroup()
        self._rows: Iterator[Row] | None = None
        self._node, self._present, self._num_epochs = node, present, num_epochs
        self._seed, self._counter, self._epoch = (
            config.current_seed(),
            counter,
            counter.claim(epoch),
        )
        self._position = self._passes = 0
        self._holds_slices = True
        # Generated data has no checksum, so a state stores that of the last row instead.
        self._notes_rows = not digests.covers(node)
        self._last_row: int | None = None
        self._source_digests: list[int] | None = None  # computed once an epoch
        self._has_failed = False

    @property
    def epoch(self) -> int:
        """The epoch that the next row belongs to."""
        return self._epoch

    def __iter__(self) -> Iterator[Any]:
        self._has_failed = False
        return _Loop(self)

    def __next__(self) -> Any:
        try:
            # As with a generator, an error comes once and ends the pass. A new loop retries.
            row = None if self._has_failed else next(self._rows or self._open(self._position), None)
            if row is not None:
                item = self._present(row)
                self._last_row = digests.row_digest(row) if self._notes_rows else None
                self._position += 1
                return item
        except BaseException as error:
            self.close()
            self._has_failed = isinstance(error, Exception) and not isinstance(error, EpochError)
            if isinstance(error, LodflowError) and error.site is None:
                error.site = user_site()
            hide_frames(error)
            raise
        self.close()
        self._has_failed = False
        self._epoch, self._passes, self._position = self._epoch + 1, self._passes + 1, 0
        self._holds_slices, self._last_row, self._source_digests = True, None, None
        raise StopIteration

    def _open(self, position: int) -> Iterator[Row]:
        if self._num_epochs is not None and self._passes >= self._num_epochs:
            raise EpochError(
                f"This iterator was made for {plural(self._num_epochs, 'epoch')}, and has no more.",
                fix="raise num_epochs, or leave it out for no limit.",
            )
        run = Run.begin(self._seed, self._counter.claim(self._epoch))
        run = dataclasses.replace(run, holds_slices=self._holds_slices)
        self._workers = run.workers
        self._rows = self._node.rows(run, position)
        return self._rows

    def close(self) -> None:
        """Stop the workers and close the files. A further row reopens them at the same place."""
        self._workers.close()
        self._rows = None

    def __enter__(self) -> DatasetIterator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    __del__ = close

    def _layouts(self) -> list[Layout]:
        return [node.layout for node in self._node.walk() if isinstance(node, Batching)]

    def _cuts(self) -> list[Cuts]:
        return [node.cuts for node in self._node.walk() if isinstance(node, Holdout)]

    def _digests(self) -> list[int]:
        """A script may shuffle its list between epochs, so the order counts only within one."""
        if not self._position:
            return [unordered for unordered, _ in digests.source_digests(self._node)]
        if self._source_digests is None:
            self._source_digests = [ordered for _, ordered in digests.source_digests(self._node)]
        return self._source_digests

    def _fingerprint(self) -> str:
        identities = [node.identity() for node in self._node.walk()]
        return f"{derive_key(self._node.salt, *(i for i in identities if i is not None)):016x}"

    @api
    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last row delivered, as a small dict that JSON can hold."""
        return {
            "format": STATE_FORMAT,
            "version": STATE_VERSION,
            "pipeline": self._fingerprint(),
            **self._place(),
            "sources": list(self._digests()),
        }

    def _place(self) -> dict[str, Any]:
        """The part of the state that `_restore` sets."""
        counters = (self._seed, self._epoch, self._position, self._passes)
        return {
            **dict(zip(_COUNTERS, counters, strict=True)),
            "layouts": [layout.state() for layout in self._layouts()],
            **({"cuts": [cuts.seed for cuts in self._cuts()]} if self._holds_slices else {}),
            "last_row": self._last_row,
        }

    @runs_user_code
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a place that `state_dict` saved. The number of workers may differ."""
        if not isinstance(state, Mapping) or state.get("format") != STATE_FORMAT:
            raise CheckpointError(
                f"{shorten(state)} is not an iterator's state.", fix="pass what state_dict() gave."
            )
        if state.get("version") != STATE_VERSION:
            raise CheckpointError(
                f"The iterator's state has version {shorten(state.get('version'))}, and this "
                f"lodflow reads version {STATE_VERSION}.",
                fix="upgrade lodflow.",
            )
        if state.get("pipeline") != self._fingerprint():
            raise CheckpointError(
                "The iterator's state was saved from another pipeline, or from other data.",
                fix="build the same steps, with the same sizes and shard, over the same files; "
                "before a split(), set the same seed.",
            )
        self.close()
        self._source_digests = None
        before = self._place()
        try:
            self._restore(state)
            self._check_sources(state.get("sources"))
            self._check_last_row()
        except BaseException:
            self.close()
            self._restore(before)
            raise
        self._has_failed = False

    def _restore(self, state: Mapping[str, Any]) -> None:
        counters: list[Any] = [state.get(name) for name in _COUNTERS]
        try:
            if not all(type(n) is int for n in counters) or min(counters[1:]) < 0:
                raise ValueError("a counter is not a whole number")
            for layout, saved in zip(self._layouts(), state["layouts"], strict=True):
                layout.restore(saved)
            for cuts, seed in zip(self._cuts(), state.get("cuts", ()), strict="cuts" in state):
                cuts.seed = int(seed)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"The iterator's state is damaged: {error}.") from None
        self._seed, self._epoch, self._position, self._passes = counters
        self._holds_slices = "cuts" in state or not self._position
        self._last_row = state.get("last_row")

    def _check_sources(self, saved: Any) -> None:
        if saved is not None and saved != self._digests():
            raise CheckpointError(
                "The iterator's state was saved from other data: a list or file has the same size "
                "as then, but other rows or another order.",
                fix=f"restore the data, {_NEW_EPOCH}",
            )

    def _read_last_row(self) -> int | None:
        self.close()
        row = next(self._open(self._position - 1), None)
        return None if row is None else digests.row_digest(row)

    def _check_last_row(self) -> None:
        if self._last_row is None or not self._position or not self._node.is_repeatable():
            return
        found = self._read_last_row()
        if found == self._last_row:
            self._workers.pause()  # the pass goes on from here, so a generator is run only once
        elif found is not None and found != self._read_last_row():
            self.close()  # the code has unseeded randomness, so rows cannot be compared
        else:
            raise CheckpointError(
                f"The iterator's state was saved from other data: item {self._position - 1} of "
                f"epoch {self._epoch} {'does not exist' if found is None else 'has changed'}.",
                fix=f"restore the data and the functions that make it, {_NEW_EPOCH}",
            )


class EpochError(ArgumentError, RuntimeError):
    """An iterator was asked for more epochs than it was made for. MindSpore's is a RuntimeError."""


class _Loop:
    """One `for` over an iterator. Its `__del__` pauses the workers when the loop is left."""

    def __init__(self, iterator: DatasetIterator) -> None:
        self._iterator, self._has_ended = iterator, False

    def __iter__(self) -> _Loop:
        return self

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        try:
            return next(self._iterator)
        except BaseException as error:
            self._has_ended = isinstance(error, StopIteration)
            hide_frames(error)
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __del__(self) -> None:
        self._iterator._workers.pause()
