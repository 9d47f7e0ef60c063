"""The mistake: a reader is called too early, so a loader gets a generator instead of a function.

Before: Fluid 1.8.5 failed at the first batch with "Blocking queue is killed because the data reader
raises an exception".

Now: the line that gives the reader is refused.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lodflow import fluid
from lodflow.errors import ArgumentTypeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones


def mistake(folder: Path) -> None:
    def batches() -> Iterator[list[np.ndarray]]:
        yield [ones(2, 1)]

    loader = fluid.io.DataLoader.from_generator([layers.data("pixels", [1])], capacity=2)
    with refused(ArgumentTypeError, "the reader is a generator object ... without calling it"):
        loader.set_batch_generator(batches(), fluid.CPUPlace())


def corrected(folder: Path) -> None:
    def batches() -> Iterator[list[np.ndarray]]:
        yield [ones(2, 1)]

    loader = fluid.io.DataLoader.from_generator([layers.data("pixels", [1])], capacity=2)
    loader.set_batch_generator(batches, fluid.CPUPlace())
    expect_equal([len(list(loader())) for _ in range(2)], [1, 1])
