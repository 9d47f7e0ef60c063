"""Seeded batches, model sizes and the timing method that the benchmarks share.

NumPy is imported inside functions, so that `limit_threads` can run before BLAS is loaded. This file
and those that time Paddle run on Python 3.7, the last for which Paddle 1.8.5 was built.
"""

from __future__ import annotations

import os
import statistics
import time
import typing
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

MEDIAN_LENGTH, LENGTH_SIGMA, MAX_LENGTH = 20, 0.7, 200
SGD_RATE, ADAM_RATE = 0.01, 0.001
HEAD_WIDTH = 64
WARMUP_STEPS = 2


class Batch(NamedTuple):
    ids: Any  # int64 [tokens]; for a regression, float32 [rows, features]
    lengths: Any  # int64 [sequences]
    labels: Any  # int64 [sequences]; for a regression, float32 [rows, 1]


# Runs a batch, and returns its loss or its tags on the host.
Step = typing.Callable[[Batch], Any]


@dataclass(frozen=True)
class Workload:
    """A model of the three `*_models.py`, and its sizes."""

    name: str
    model: str
    steps: int
    batch: int
    vocab: int = 10000
    embed: int = 128
    hidden: int = 128
    layers: int = 1
    classes: int = 2

    @property
    def heads(self) -> int:
        return self.embed // HEAD_WIDTH

    def scaled(self, batch: int, width: int) -> Workload:
        """A copy with the batch size and each layer's width multiplied."""
        sizes = {"embed": width * self.embed, "hidden": width * self.hidden}
        return replace(self, batch=batch * self.batch, **sizes)


WORKLOADS = {
    each.name: each
    for each in (
        Workload("tiny_step", "regression", 2000, 10, embed=13),
        Workload("bow_train", "bag_of_words", 200, 128, vocab=30000),
        Workload("bigru_train", "bigru", 21, 64),
        Workload("lstm_train", "lstm", 15, 32, hidden=256, layers=2),
        Workload("tagger_infer_b1", "tagger", 301, 1, layers=2, classes=57),
        Workload("tagger_infer_b64", "tagger", 21, 64, layers=2, classes=57),
        Workload("transformer_train", "transformer", 9, 32, embed=256, hidden=1024, layers=2),
    )
}
BIGRU_TRAIN = WORKLOADS["bigru_train"]


def make_batches(workload: Workload = BIGRU_TRAIN, seed: int = 0) -> list[Batch]:
    """The warm-up batches and then the timed ones, each with its own log-normal lengths."""
    import numpy as np

    rng = np.random.RandomState((zlib.crc32(workload.name.encode()) + seed) % 2**32)

    def draw() -> Batch:
        if workload.model == "regression":
            x = rng.standard_normal((workload.batch, workload.embed)).astype("float32")
            return Batch(x, None, x.mean(1, keepdims=True))
        lengths = rng.lognormal(np.log(MEDIAN_LENGTH), LENGTH_SIGMA, workload.batch)
        lengths = lengths.round().clip(1, MAX_LENGTH).astype("int64")
        ids = rng.randint(workload.vocab, size=lengths.sum(), dtype="int64")
        return Batch(
            ids, lengths, rng.randint(workload.classes, size=workload.batch, dtype="int64")
        )

    return [draw() for _ in range(WARMUP_STEPS + workload.steps)]


def pad(batch: Batch) -> tuple[Any, Any]:
    """The ids as [sequences, longest], and a mask that is true at real tokens."""
    import numpy as np

    mask = np.arange(batch.lengths.max()) < batch.lengths[:, None]
    ids = np.zeros(mask.shape, "int64")
    ids[mask] = batch.ids
    return ids, mask


def limit_threads(count: int) -> None:
    """Size the usual thread pools. Call it before importing NumPy or a framework."""
    for library in ("LODFLOW", "OMP", "MKL", "OPENBLAS", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = str(count)


class Timing(NamedTuple):
    ms_per_step: float  # the median after the warm-up
    first_step_ms: float


def measure(step: Step, batches: Sequence[Batch]) -> Timing:
    """Time one step on each batch, with packing, feeding and reading the loss."""
    import numpy as np

    times = []
    for batch in batches:
        start = time.perf_counter()
        loss = step(batch)
        times.append(1e3 * (time.perf_counter() - start))
        if not np.isfinite(loss).all():
            raise FloatingPointError(f"The loss of step {len(times)} is {loss}.")
    return Timing(statistics.median(times[WARMUP_STEPS:]), times[0])


def best_sgemm_gflops() -> float:
    """The best float32 rate that NumPy reaches on square matrices."""
    import numpy as np

    best = 0.0
    for size in (512, 1024, 2048):
        a, b, out = np.ones((3, size, size), "float32")
        for _ in range(10):
            start = time.perf_counter()
            np.matmul(a, b, out=out)
            best = max(best, 2e-9 * size**3 / (time.perf_counter() - start))
    return best


def _multiply_adds(sizes: Workload, batch: Batch) -> int:
    """The multiply-adds of the forward pass's matrix products, over real tokens only."""
    rows, hidden = len(batch.ids), sizes.hidden
    if sizes.model == "regression":
        return rows * sizes.embed
    if sizes.model == "transformer":
        attention = 2 * sizes.embed * int((batch.lengths**2).sum())
        layer = rows * sizes.embed * (4 * sizes.embed + 2 * hidden) + attention
        return sizes.layers * layer + sizes.batch * sizes.embed * sizes.classes
    if sizes.model == "bag_of_words":
        return sizes.batch * sizes.embed * sizes.classes
    gates, width = (4, hidden) if sizes.model == "lstm" else (6, 2 * hidden)
    inputs = sizes.embed + (sizes.layers - 1) * width + sizes.layers * hidden
    scored = rows if sizes.model == "tagger" else sizes.batch
    return rows * gates * hidden * inputs + scored * width * sizes.classes


def floor_ms(workload: Workload, batches: Sequence[Batch], gflops: float) -> float:
    """The time of a median step's matrix products, and of nothing else."""
    forward = statistics.median(_multiply_adds(workload, x) for x in batches[WARMUP_STEPS:])
    passes = 1 if workload.model == "tagger" else 3  # backward counts as two forwards
    return 2e-6 * passes * forward / gflops
