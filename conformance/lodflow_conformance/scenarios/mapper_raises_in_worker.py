"""The mistake: the mapper of `xmap_readers` raises on one sample, in a worker thread.

Before: Fluid 1.8.5 printed the worker's traceback, and the main thread waited for ever.

Now: the mapper's own exception reaches the loop that reads.

Source: https://github.com/PaddlePaddle/Paddle/issues/15384
"""

from pathlib import Path

from lodflow import fluid
from lodflow_conformance.expectations import expect_equal, reaches_caller


def mistake(folder: Path) -> None:
    colour_ids = {"red": 0, "blue": 1}
    reader = fluid.io.xmap_readers(
        lambda name: colour_ids[name], lambda: ["red", "vermilion", "blue"], 2, 4
    )
    with reaches_caller(KeyError, "vermilion"):
        list(reader())


def corrected(folder: Path) -> None:
    colour_ids = {"red": 0, "blue": 1, "vermilion": 2}
    reader = fluid.io.xmap_readers(
        lambda name: colour_ids[name], lambda: ["red", "vermilion", "blue"], 2, 4
    )
    expect_equal(sorted(reader()), [0, 1, 2])
