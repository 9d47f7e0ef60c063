"""The dataset and the sampler that `DataLoader(dataset)` takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lodflow_core.base import flag, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api

__all__ = ["BatchSampler", "Dataset"]


class Dataset:
    """A base class: define `__getitem__`, which returns a sample, and `__len__`."""

    def _undefined(self, name: str) -> ArgumentTypeError:
        return ArgumentTypeError(f"{type(self).__name__} has no {name}.", fix="define it.")

    @api
    def __getitem__(self, idx: int) -> Any:
        raise self._undefined("__getitem__")

    @api
    def __len__(self) -> int:
        raise self._undefined("__len__")


class BatchSampler:
    """Lists of `batch_size` indices, of `dataset` or from `indices`. NumPy's seed shuffles them."""

    @api
    def __init__(
        self,
        dataset: Any = None,
        indices: Sequence[int] | None = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        if (dataset is None) == (indices is None):
            raise ArgumentError("BatchSampler needs either dataset or indices.", fix="give one.")
        self.indices = list(range(len(dataset)) if indices is None else indices)
        self.batch_size = whole_number("BatchSampler", "batch_size", batch_size, 1)
        self.shuffle, self.drop_last = (
            flag("BatchSampler", "shuffle", shuffle),
            flag("BatchSampler", "drop_last", drop_last),
        )

    def __iter__(self) -> Iterator[list[int]]:
        if self.shuffle:
            np.random.shuffle(self.indices)
        size = self.batch_size
        return iter([self.indices[at * size : (at + 1) * size] for at in range(len(self))])

    def __len__(self) -> int:
        whole, rest = divmod(len(self.indices), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)
