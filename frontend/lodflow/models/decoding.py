"""Running a decoder token by token over a key/value cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow import nn, ops
from lodflow.models.architectures.t5 import T5
from lodflow.models.model import Model
from lodflow.models.task import Served
from lodflow.models.texts import packed
from lodflow_core.tensor import Tensor


def _next_logits(model: Model, ids: Tensor, past: Any, memory_past: Any = None) -> Tensor:
    body = model.body
    states = (
        body(ids, past=past) if memory_past is None else body.decode(ids, None, past, memory_past)
    )
    return model.apply_head(ops.sequence_pool(states, "last"))


def _remember(model: Model, ids: Tensor, memory_past: Any) -> None:
    model.body.remember(ids, memory_past)


class Programs:
    """A model's compiled steps, which all of its batches share."""

    def __init__(self, model: Model) -> None:
        self.model, self.has_encoder = model, isinstance(model.body, T5)
        self.next_logits, self.remember = Served(_next_logits, model), Served(_remember, model)


class Decoding:
    """One batch of prompts. `new_rows` is the most rows that its steps will add to the cache."""

    def __init__(
        self, programs: Programs, prompts: Sequence[list[int]], start_id: int, new_rows: int
    ) -> None:
        body, self._programs, self._prompts = programs.model.body, programs, prompts
        self.starts = [[start_id] for _ in prompts] if programs.has_encoder else prompts
        self._caches = [
            nn.KeyValueCache(body.decoder_layers, body.cache_width)
            for _ in range(1 + programs.has_encoder)
        ]
        self._caches[0].reserve(sum(map(len, self.starts)) + new_rows)
        self._count = len(prompts)

    def first(self) -> np.ndarray:
        """The logits of each sequence's first new token, [sequences, vocabulary]."""
        for memory in self._caches[1:]:
            past = memory.extend([len(ids) for ids in self._prompts])
            self._programs.remember(packed(self._prompts), past)
        return self._step(self.starts)

    def next(self, parents: Sequence[int], ids: Sequence[int]) -> np.ndarray:
        """Continue the sequences `parents` with `ids`, and drop the others."""
        if parents != list(range(self._count)):
            for cache in self._caches:
                cache.select(parents)
            self._count = len(parents)
        return self._step([[token] for token in ids])

    def _step(self, sequences: Sequence[list[int]]) -> np.ndarray:
        own, *memories = self._caches
        past = own.extend([len(ids) for ids in sequences])
        memory_pasts = [memory.extend([0] * len(sequences)) for memory in memories]
        return self._programs.next_logits(packed(sequences), past, *memory_pasts).numpy()
