"""Each rank's share of the data, and loops that take equally many steps on all ranks."""

from __future__ import annotations

import base64
import pickle
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from lodflow.distributed.ranks import first_to_differ, job, rendezvous, run_on_all_ranks
from lodflow_core.base import trees
from lodflow_core.errors import (
    ArgumentTypeError,
    CheckpointError,
    DistributedError,
    api,
    runs_user_code,
)
from lodflow_core.lod import LoD
from lodflow_core.tensor import Tensor
from lodflow_datasets import config, digests
from lodflow_datasets.iterators import DatasetIterator
from lodflow_datasets.pipeline.holdout import Holdout
from lodflow_datasets.pipeline.selection import SplitPart
from lodflow_datasets.readable import Readable
from lodflow_datasets.values import LoDArray, TextTensor

_CALL = "the loop over Batches"
_END = object()


@api
def shard(dataset: Any) -> Any:
    """This rank's rows of a dataset: every `size()`-th. No row is repeated or left out."""
    if not isinstance(dataset, Readable) or not hasattr(dataset, "shard"):
        raise ArgumentTypeError(
            f"shard: a {type(dataset).__name__} is not a dataset.",
            fix="wrap it in datasets.GeneratorDataset, or take rows[rank() :: size()].",
        )
    if job().size == 1:
        return dataset
    steps = list(dataset._node.walk())
    shuffles = any(node.reorders for node in steps)
    own: list[object] = [config.get_seed()] * shuffles
    own += [node.identity() for node in steps if isinstance(node, SplitPart)]
    own += [node.cuts.seed for node in steps if isinstance(node, Holdout)]
    seeds = rendezvous("shard", list(dict.fromkeys(own)))
    if (other := first_to_differ(seeds)) is not None:
        theirs, first = (", ".join(map(str, seeds[rank])) or "none" for rank in (other, 0))
        raise DistributedError(
            f"shard: rank {other} shuffles or splits with the seed {theirs} and rank 0 with "
            f"{first}, so their shards would overlap.",
            fix="use one seed on all ranks; DataParallel gives each its own dropout anyway.",
        )
    return dataset.shard(job().size, job().rank)


def _emptied_column(column: Any) -> Any:
    if not isinstance(column, Tensor | TextTensor | np.ndarray) or not column.shape:
        raise ArgumentTypeError(
            "Batches: a rank has run out of data and needs an empty batch, but a batch holds a "
            f"{type(column).__name__} that has no rows to leave out.",
            fix="give batches of tensors or arrays, or equally many batches on every rank.",
        )
    rows, lod = np.empty((0, *column.shape[1:]), column.dtype), getattr(column, "lod", None)
    lod = None if lod is None else LoD([[0]] * lod.depth)
    if isinstance(column, TextTensor):
        return TextTensor(rows, lod)
    if isinstance(column, Tensor):
        return Tensor.wrap(rows, lod)
    return rows if lod is None else LoDArray(rows, lod)


def _packed_empty_batch(batch: Any) -> str:
    columns, tree = trees.flatten(batch)
    empty = trees.unflatten(tree, [_emptied_column(column) for column in columns])
    return base64.b64encode(pickle.dumps(empty)).decode()


class _ResumableIterable:
    """Gives any iterable the epochs and state of a `DatasetIterator`. It resumes by skipping."""

    def __init__(self, source: Iterable[Any]) -> None:
        self._source, self.epoch, self._position = source, 0, 0
        self._items: Iterator[Any] | None = None

    def __iter__(self) -> _ResumableIterable:
        return self

    def __next__(self) -> Any:
        if self._items is None:
            self._items = islice(self._source, self._position, None)
        item = next(self._items, _END)
        if item is _END:
            self._items, self.epoch, self._position = None, self.epoch + 1, 0
            raise StopIteration
        self._position += 1
        return item

    def _data(self, position: int) -> list[int] | None:
        """The length of a list of batches, and a checksum of the one before `position`."""
        if not isinstance(self._source, list | tuple):
            return None
        leaves, _ = trees.flatten(self._source[max(position - 1, 0) : position])
        arrays = (x for x in leaves if isinstance(x, Tensor | np.ndarray | int | float))
        return [len(self._source), digests.row_digest(arrays)]

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "position": self._position, "data": self._data(self._position)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        counters = [state.get("epoch"), state.get("position")]
        if "format" in state or not all(type(n) is int and n >= 0 for n in counters):
            raise CheckpointError(
                "The position was saved from another kind of data.",
                fix="build the batches as they were when this was saved.",
            )
        saved = state.get("data")
        if saved and state["position"] and self._data(state["position"]) not in (saved, None):
            raise CheckpointError(
                "The position was saved from other batches, or from another order of them.",
                fix="build the batches as they were when this was saved, or leave batches out.",
            )
        self._items, self.epoch, self._position = None, state["epoch"], state["position"]


class Batches:
    """This rank's batches, followed by empty ones for as long as another rank has any.

    `source` is a batched dataset, one of its iterators, or any iterable of tensors or arrays,
    which may be nested in tuples, lists and dicts. Each `for` is one epoch, or the rest of one.
    """

    @api
    def __init__(self, source: Iterable[Any]) -> None:
        if not isinstance(source, Iterable) or isinstance(source, Tensor | str | Mapping):
            raise ArgumentTypeError(
                f"Batches: a {type(source).__name__} is not a series of batches.",
                fix="pass distributed.shard(dataset).batch(size).",
            )
        if isinstance(source, Readable):
            source = source.create_tuple_iterator()
        self._source = source if isinstance(source, DatasetIterator) else _ResumableIterable(source)
        self._has_run_out = False

    @property
    def epoch(self) -> int:
        """The epoch that a loop would now be in, from 0; the same on every rank."""
        return self._source.epoch - self._has_run_out

    def __iter__(self) -> Iterator[Any]:
        return _Loop(self)

    def _next(self, own: Iterator[Any]) -> Any:
        batch = _END if self._has_run_out else next(own, _END)
        self._has_run_out = batch is _END
        have_data = rendezvous(_CALL, batch is not _END, waits=True)
        if not any(have_data):
            self._has_run_out = False
        elif not all(have_data):
            donor = have_data.index(True)
            is_donor = job().rank == donor
            packed = run_on_all_ranks(
                _CALL, lambda: _packed_empty_batch(batch) if is_donor else None
            )
            if batch is _END:  # the bytes come from a rank of this job, which runs this same code
                return pickle.loads(base64.b64decode(packed[donor]))
        return batch

    @api
    def state_dict(self) -> dict[str, Any]:
        """This rank's place after the last batch delivered, as a small dict that JSON can hold."""
        return {"source": self._source.state_dict(), "has_run_out": self._has_run_out}

    @api
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a place that `state_dict` saved on the same rank."""
        if not isinstance(state, Mapping) or not isinstance(state.get("source"), Mapping):
            raise CheckpointError(
                "This is not the state of Batches.", fix="pass what state_dict() gave."
            )
        self._source.load_state_dict(state["source"])
        self._has_run_out = bool(state.get("has_run_out"))


class _Loop:
    """One `for` over batches. Unlike a generator, it leaves no frame of ours in a traceback."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self._own, self._has_ended = batches, iter(batches._source), False

    def __iter__(self) -> _Loop:
        return self

    @runs_user_code
    def __next__(self) -> Any:
        batch = _END if self._has_ended else self._batches._next(self._own)
        if batch is _END:
            self._has_ended = True
            raise StopIteration
        return batch
