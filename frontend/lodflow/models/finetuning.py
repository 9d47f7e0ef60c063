"""Training a classifier or a tagger, on any number of ranks, so that it survives a kill."""

from __future__ import annotations

import json
import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lodflow as lf
from lodflow import distributed, ops, optim
from lodflow.models import texts, words
from lodflow.models.classifier import Classifier
from lodflow.models.model import Model
from lodflow.models.tagger import Tagger
from lodflow_core.errors import CheckpointError, NonFiniteError
from lodflow_core.tensor import Tensor

EXAMPLES_A_STEP = 32  # on average, unless that would be more than MAX_STEP_TOKENS
MAX_STEP_TOKENS = 2048
EPOCHS, MAX_EPOCHS, MIN_STEPS = 3, 20, 200  # a small data set gets more epochs
HEAD_RATE_FACTOR = 5
WARM_UP = 0.1  # of the steps
CHECKPOINT_SECONDS = 60

_IGNORED = -1
_KEY, _VERSION = "lodflow.finetune", 1


class Example(NamedTuple):
    """`labels` has one entry for a classifier, and one for each token for a tagger."""

    ids: np.ndarray
    types: np.ndarray
    labels: np.ndarray


def _example(
    ids: list[int], types: list[int] | None, labels: Sequence[int] | np.ndarray
) -> Example:
    return Example(np.int32(ids), np.int8(types or [0] * len(ids)), np.int32(labels))  # type: ignore[arg-type]


def classified(
    classifier: Classifier, items: Sequence[texts.Text], labels: Sequence[str]
) -> list[Example]:
    """An example for each text or pair."""
    numbers, found = {label: at for at, label in enumerate(classifier.labels)}, []
    for encoded, label in zip(classifier.encoded(items), labels, strict=True):
        found.append(_example(encoded.ids, encoded.types, [numbers[label]]))
        classifier.cut_count += encoded.was_cut
    return found


def tagged(
    tagger: Tagger, sentences: Sequence[list[str]], tags: Sequence[list[str]]
) -> list[Example]:
    """An example for each window of each sentence. Only a word's first token has its tag."""
    numbers, found = {label: at for at, label in enumerate(tagger.labels)}, []
    analysed = (
        x for chunk in texts.chunks(sentences) for x in words.given_as(tagger.tokenizer, chunk)
    )
    for sentence, own in zip(analysed, tags, strict=True):
        for window in sentence.windows(tagger.max_length):
            labels = np.full(len(window.ids), _IGNORED)
            labels[window.rows] = [numbers[own[at]] for at in window.words]
            found.append(_example(window.ids, None, labels))
    return found


def default_rate(model: Model) -> float:
    """2e-4 for MiniLM and 5e-5 for BERT base: wide and deep models need smaller steps."""
    return min(2e-4 * (384 / model.body.width) * (6 / len(model.body.layers)), 1e-3)


@dataclass
class Training:
    """One run. Its batches follow from the seed alone, whatever the number of ranks."""

    model: Model
    examples: list[Example]
    seed: int
    epochs: int | None = None
    rate: float | None = None

    def __post_init__(self) -> None:
        self._lengths = np.array([len(x.ids) for x in self.examples])
        self._budget = min(math.ceil(EXAMPLES_A_STEP * self._lengths.mean()), MAX_STEP_TOKENS)
        needed = math.ceil(MIN_STEPS / len(self.batches(0)))
        self.epochs = self.epochs or min(max(EPOCHS, needed), MAX_EPOCHS)
        self.rate = self.rate or default_rate(self.model)
        self._ends = np.cumsum([len(self.batches(at)) for at in range(self.epochs)]).tolist()
        self.steps, self.done = self._ends[-1], 0
        head, parameters = set(self.model.head.parameters()), self.model.parameters()
        groups = [
            {"params": own, "lr": self._schedule(self.rate * factor), "weight_decay": decay}
            for is_head, factor in ((False, 1), (True, HEAD_RATE_FACTOR))
            for is_matrix, decay in ((True, 0.01), (False, 0.0))
            if (own := [x for x in parameters if (x in head, x.ndim > 1) == (is_head, is_matrix)])
        ]
        self._parallel = distributed.DataParallel(self.model, optim.AdamW(groups, clip_norm=1.0))
        self._step = lf.compile(self._minimize)
        self._identity = self._digest()

    def _schedule(self, rate: float) -> Callable[[Tensor], Tensor]:
        return optim.warmup(optim.linear_decay(rate, self.steps), math.ceil(WARM_UP * self.steps))

    def batches(self, epoch: int) -> list[list[int]]:
        """The examples of each step of an epoch, by their numbers."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self._lengths))
        return list(texts.batches(order.tolist(), self._lengths.__getitem__, self._budget))

    def _digest(self) -> int:
        """A checksum of all that decides the run, the first weights included."""
        about = [self.seed, self.epochs, self.rate, self.model.labels, self._lengths.tolist()]
        total = zlib.crc32(json.dumps(about).encode())
        arrays = (
            *(x for example in self.examples for x in example),
            self.model.body.tokens.weight.numpy(),
        )
        for array in arrays:
            total = zlib.crc32(array.data, total)
        return total

    def _minimize(self, ids: Tensor, types: Tensor, labels: Tensor) -> Tensor:
        logits = self.model(ids, types).values
        loss = ops.cross_entropy(logits, labels, ignore_index=_IGNORED)
        return self._parallel.minimize(loss, (labels != _IGNORED).sum())

    def take_step(self, batch: list[int]) -> float:
        """Train on these examples, which the ranks share out, and return their loss."""
        by_length = sorted(batch, key=self._lengths.__getitem__)
        own = [self.examples[at] for at in by_length[distributed.rank() :: distributed.size()]]
        ids, types, labels = (
            np.concatenate([np.empty(0, np.int64), *(x[part] for x in own)]) for part in range(3)
        )
        packed = lf.tensor(ids, lengths=np.array([len(x.ids) for x in own], np.int64))
        loss = self._step(packed, lf.tensor(types, lod=packed.lod), labels).item()
        if not math.isfinite(loss):
            raise NonFiniteError(
                f"The loss is {loss} at step {self.done + 1}.",
                fix=f"start again with a lower rate than {self.rate:.2g}: --lr RATE --overwrite.",
            )
        return loss

    def resume(self, checkpoint: Path) -> None:
        """Go on from a checkpoint of this very run."""
        error = CheckpointError(
            f"{checkpoint} is from a run with another model, other data or other settings.",
            fix="repeat that run's command to resume it, or start again with --overwrite.",
        )
        try:
            saved = distributed.load_checkpoint(checkpoint, self.model, self._parallel).get(_KEY)
        except CheckpointError as cause:
            raise (cause if "damaged" in cause.cause else error) from None
        if not isinstance(saved, dict) or (saved.get("version"), saved.get("run")) != (
            _VERSION,
            self._identity,
        ):
            raise error
        self.done = saved["steps"]

    def run(self, checkpoint: Path) -> Iterator[tuple[int, float, bool]]:
        """Take the remaining steps. Yield each one's epoch, its loss, and whether it ends one."""
        self.model.train()
        saved_at, pause = time.monotonic(), float(CHECKPOINT_SECONDS)
        for epoch, end in enumerate(self._ends):
            for batch in self.batches(epoch)[self.done - end :] if self.done < end else ():
                loss = self.take_step(batch)
                self.done += 1
                is_due = self.done == end or time.monotonic() - saved_at > pause
                if distributed.broadcast(is_due):
                    began = time.monotonic()
                    extra = {_KEY: {"version": _VERSION, "run": self._identity, "steps": self.done}}
                    distributed.save_checkpoint(checkpoint, self.model, self._parallel, extra=extra)
                    saved_at = time.monotonic()
                    pause = max(CHECKPOINT_SECONDS, 30 * (saved_at - began))  # for a slow disk
                yield epoch, loss, self.done == end
        self.model.eval()
