"""MindSpore's samplers. Their randomness follows the seed and the epoch, so they resume exactly."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lodflow_core.base import flag, shorten, whole_number
from lodflow_core.errors import ArgumentError, api, plural
from lodflow_datasets.pipeline import selection
from lodflow_datasets.pipeline.node import Node


class Sampler:
    """Base of the samplers. A subclass may define `__iter__`, and read `dataset_size` in it."""

    num_samples: int | None = None
    dataset_size = 0

    @api
    def __init__(self, num_samples: int | None = None) -> None:
        self.num_samples = (
            None
            if num_samples is None
            else whole_number(type(self).__name__, "num_samples", num_samples)
        )

    def _choose(self, rows: Node) -> Node:
        if not isinstance(self, Iterable):
            raise ArgumentError(f"The sampler {type(self).__name__} defines no __iter__.")
        self.dataset_size = rows.size() or 0
        return selection.SamplerOrder(rows, self)

    def _apply(self, rows: Node) -> Node:
        chosen = self._choose(rows)
        return selection.Slice(chosen, take=self.num_samples) if self.num_samples else chosen


class SequentialSampler(Sampler):
    """Rows in order, from `start_index` on."""

    @api
    def __init__(self, start_index: int | None = None, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.start_index = (
            0
            if start_index is None
            else whole_number("SequentialSampler", "start_index", start_index)
        )

    def _choose(self, rows: Node) -> Node:
        return selection.Slice(rows, skip=self.start_index)


class RandomSampler(Sampler):
    """Rows in random order; with `replacement`, each is drawn on its own."""

    @api
    def __init__(self, replacement: bool = False, num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        self.replacement = flag("RandomSampler", "replacement", replacement)

    def _choose(self, rows: Node) -> Node:
        if self.replacement:
            return selection.RandomDraw(rows, None, replacement=True)
        return selection.shuffle_all(rows)


class DistributedSampler(Sampler):
    """One shard, as a source's `num_shards`, `shard_id` and `equal_shards` would give it."""

    @api
    def __init__(
        self,
        num_shards: int,
        shard_id: int,
        shuffle: bool = True,
        num_samples: int | None = None,
        *,
        equal_shards: bool = False,
    ) -> None:
        super().__init__(num_samples)
        self.num_shards, self.shard_id = num_shards, shard_id
        self.shuffle, self._equal = (
            flag("DistributedSampler", "shuffle", shuffle),
            flag("DistributedSampler", "equal_shards", equal_shards),
        )

    def _choose(self, rows: Node) -> Node:
        shard = selection.shard(rows, self.num_shards, self.shard_id, self._equal)
        return selection.shuffle_all(shard) if self.shuffle else shard


class SubsetSampler(Sampler):
    """The rows at `indices`, in that order."""

    @api
    def __init__(self, indices: Iterable[int], num_samples: int | None = None) -> None:
        super().__init__(num_samples)
        if not isinstance(indices, Iterable):
            raise ArgumentError(f"indices is {shorten(indices)}, not a list of row numbers.")
        self.indices = list(indices)

    def _choose(self, rows: Node) -> Node:
        return selection.Subset(rows, self.indices)


class SubsetRandomSampler(SubsetSampler):
    """The rows at `indices`, in random order."""

    def _choose(self, rows: Node) -> Node:
        return selection.shuffle_all(super()._choose(rows))


class WeightedRandomSampler(Sampler):
    """Rows drawn in proportion to `weights`. Rows beyond the last weight are never drawn."""

    @api
    def __init__(
        self, weights: Sequence[float], num_samples: int | None = None, replacement: bool = True
    ) -> None:
        super().__init__(num_samples)
        self.replacement = flag("WeightedRandomSampler", "replacement", replacement)
        try:
            given: Any = np.array(weights, np.float64)
        except (TypeError, ValueError):
            given = np.empty(0)
        if given.ndim != 1 or not 0 < given.sum() < np.inf or given.min() < 0:
            raise ArgumentError(
                f"weights is {shorten(weights)}.", fix="give numbers from 0 up, not all of them 0."
            )
        self.weights = given

    def _choose(self, rows: Node) -> Node:
        if len(self.weights) > (size := rows.size() or 0):
            raise ArgumentError(f"There are {len(self.weights)} weights for {plural(size, 'row')}.")
        return selection.RandomDraw(rows, self.weights, self.replacement)
