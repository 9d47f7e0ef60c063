"""The mistake: a compiled step computes ids beyond a table, and does not use the rows it looks up.

Before: `lodflow.compile` has no counterpart in Fluid.

Now: the compiled step fails as the eager one does, and changes no state.
"""

from pathlib import Path

import lodflow as lf
from lodflow import ops
from lodflow.errors import IndexRangeError
from lodflow_conformance.expectations import expect_equal, refused


def mistake(folder: Path) -> None:
    steps = lf.Variable(0.0)

    @lf.compile
    def step(ids: lf.Tensor) -> None:
        ops.embedding(ids + 3, ops.ones((5, 2)))
        steps.assign(steps + 1)

    with refused(IndexRangeError, "embedding: id 7 is outside the table, which has 5 rows"):
        step(lf.tensor([0, 4]))
    expect_equal(steps.item(), 0)


def corrected(folder: Path) -> None:
    steps = lf.Variable(0.0)

    @lf.compile
    def step(ids: lf.Tensor) -> None:
        ops.embedding(ids + 3, ops.ones((8, 2)))
        steps.assign(steps + 1)

    step(lf.tensor([0, 4]))
    expect_equal(steps.item(), 1)
