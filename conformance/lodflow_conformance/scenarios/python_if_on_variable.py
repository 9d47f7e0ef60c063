"""The mistake: a Python `if` tests a comparison of static variables.

Before: Fluid 1.8.5 always took the first branch.

Now: the error suggests `layers.cond`. `if variable:` and `variable in items` still work.

Source: https://github.com/PaddlePaddle/Paddle/pull/68078
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import (
    TraceError,
)
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, started


def mistake(folder: Path) -> None:
    total = layers.reduce_sum(fluid.data("x", [None, 1]))
    with refused(TraceError, "greater_than ... layers.cond"):
        total = total if total > 0 else -total


def corrected(folder: Path) -> None:
    x = fluid.data("x", [None, 1])
    total = layers.reduce_sum(x)
    mask = x > 0
    expect_equal([bool(mask), total in [x], total in [x, total]], [True, False, True])
    size = layers.cond(total > 0, lambda: total, lambda: -total)
    expect_equal(rounded(started().run(feed={"x": -ones(2, 1)}, fetch_list=[size])), [[2]])
