"""Seeded batches, model sizes and the timing method that the benchmarks share.

NumPy is imported inside functions, so that `limit_threads` can run before BLAS is loaded.
"""

from __future__ import annotations

import math
import os
import statistics
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MEDIAN_LENGTH, LENGTH_SIGMA, MAX_LENGTH = 20, 0.7, 200
ADAM_RATE = 0.001
WARMUP_STEPS = 2


class Batch(NamedTuple):
    ids: Any  # int64 [tokens]
    lengths: Any  # int64 [sequences]
    labels: Any  # int64 [sequences]


Step = Callable[[Batch], float]  # trains on a batch, and returns the loss on the host


@dataclass(frozen=True)
class BiGRUWorkload:
    """Embedding, a bidirectional GRU, max-pooling, a linear layer, cross-entropy and Adam."""

    name: str = "bigru_train"
    steps: int = 21
    batch: int = 64
    vocab: int = 10000
    embed: int = 128
    hidden: int = 128
    classes: int = 2

    def useful_flops(self, batch: Batch) -> int:
        """The matrix products of one step over real tokens; backward counts as two forwards."""
        recurrent = len(batch.ids) * 2 * 3 * self.hidden * (self.embed + self.hidden)
        return 3 * 2 * (recurrent + self.batch * 2 * self.hidden * self.classes)


BIGRU_TRAIN = BiGRUWorkload()


def make_batches(workload: BiGRUWorkload = BIGRU_TRAIN, seed: int = 0) -> list[Batch]:
    """The warm-up batches and then the timed ones, each with its own log-normal lengths."""
    import numpy as np

    rng = np.random.RandomState((zlib.crc32(workload.name.encode()) + seed) % 2**32)

    def draw() -> Batch:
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
    times = []
    for batch in batches:
        start = time.perf_counter()
        loss = step(batch)
        times.append(1e3 * (time.perf_counter() - start))
        if not math.isfinite(loss):
            raise FloatingPointError(f"The loss of step {len(times)} is {loss}.")
    return Timing(statistics.median(times[WARMUP_STEPS:]), times[0])


def compare(
    builders: Mapping[str, Callable[[], Step]], batches: Sequence[Batch], rounds: int
) -> dict[str, Timing]:
    """Train a new model of each kind in turn, `rounds` times; keep each one's best median.

    The first step is that of the first round, so it includes compiling or loading kernels.
    """
    timings: dict[str, list[Timing]] = {name: [] for name in builders}
    for _ in range(rounds):
        for name, build in builders.items():
            timings[name].append(measure(build(), batches))
    return {
        name: Timing(min(each.ms_per_step for each in found), found[0].first_step_ms)
        for name, found in timings.items()
    }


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


def floor_ms(workload: BiGRUWorkload, batches: Sequence[Batch], gflops: float) -> float:
    """The time of a median step's matrix products at `gflops`, with all other work left out."""
    return 1e-6 * statistics.median(map(workload.useful_flops, batches[WARMUP_STEPS:])) / gflops
