"""Iterators over a dataset, whose place can be saved and resumed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lodflow_core.errors import (
    ArgumentError,
    CheckpointError,
    LodflowError,
    api,
    hide_frames,
    plural,
    user_site,
)
from lodflow_datasets import config
from lodflow_datasets.arguments import shorten
from lodflow_datasets.pipeline.batching import Batching
from lodflow_datasets.pipeline.node import Node, Run
from lodflow_datasets.pipeline.randomness import derive_key
from lodflow_datasets.pipeline.workers import Crew
from lodflow_datasets.values import Row

STATE_FORMAT = "lodflow.iterator"
STATE_VERSION = 1
_COUNTERS = ("seed", "epoch", "position", "passes")


class EpochCounter:
    """The epoch of a dataset's next pass. Seeding anew starts it at 0 again."""

    def __init__(self) -> None:
        self._seeding, self._next = (0, 0), 0

    def claim(self, epoch: int | None) -> int:
        """Note that `epoch`, or else the next one, is in use."""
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
        self._crew = Crew()
        self._rows: Iterator[Row] | None = None
        self._node, self._present, self._num_epochs = node, present, num_epochs
        self._seed, self._counter, self._epoch = config.get_seed(), counter, counter.claim(epoch)
        self._position = self._passes = 0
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
            row = None if self._has_failed else next(self._rows or self._open(), None)
            if row is not None:
                item = self._present(row)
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
        raise StopIteration

    def _open(self) -> Iterator[Row]:
        if self._num_epochs is not None and self._passes >= self._num_epochs:
            raise EpochError(
                f"This iterator was made for {plural(self._num_epochs, 'epoch')}, and has no more.",
                fix="raise num_epochs, or leave it out for no limit.",
            )
        run = Run.begin(self._seed, self._counter.claim(self._epoch))
        self._crew = run.crew
        self._rows = self._node.rows(run, self._position)
        return self._rows

    def close(self) -> None:
        """Stop the workers and close the files. A further row reopens them at the same place."""
        self._crew.close()
        self._rows = None

    def __enter__(self) -> DatasetIterator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    __del__ = close

    def _layouts(self) -> list[Any]:
        return [node.layout for node in self._node.walk() if isinstance(node, Batching)]

    def _fingerprint(self) -> str:
        identities = [node.identity() for node in self._node.walk()]
        return f"{derive_key(self._node.salt, *(i for i in identities if i is not None)):016x}"

    @api
    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last row delivered, as a small dict that JSON can hold."""
        counters = (self._seed, self._epoch, self._position, self._passes)
        return {
            "format": STATE_FORMAT,
            "version": STATE_VERSION,
            "pipeline": self._fingerprint(),
            **dict(zip(_COUNTERS, counters, strict=True)),
            "layouts": [layout.state() for layout in self._layouts()],
        }

    @api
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
                fix="build the same steps, with the same sizes and shard, over the same files.",
            )
        counters: list[Any] = [state.get(name) for name in _COUNTERS]
        self.close()
        try:
            if not all(type(n) is int for n in counters) or min(counters[1:]) < 0:
                raise ValueError("a counter is not a whole number")
            for layout, saved in zip(self._layouts(), state["layouts"], strict=True):
                layout.restore(saved)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"The iterator's state is damaged: {error}.") from None
        self._seed, self._epoch, self._position, self._passes = counters
        self._has_failed = False


class EpochError(ArgumentError, RuntimeError):
    """An iterator was asked for more epochs than it was made for. MindSpore's is a RuntimeError."""


class _Loop:
    """One `for` over an iterator. Python drops it when the loop is left, in whatever way."""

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
        self._iterator._crew.rest()
