"""The mistake: a layer expects rows of another width than the layer before it gives.

Before: Fluid 1.8.5 gave both widths at the end of 28 lines, in terms of the matrices X1 and Y1.

Now: the error gives both widths and the line, before anything has run.
"""

from pathlib import Path

import lodflow as lf
from lodflow import ops
from lodflow.errors import ShapeError
from lodflow_conformance.expectations import expect_equal, refused


def mistake(folder: Path) -> None:
    @lf.compile
    def model(words: lf.Tensor) -> lf.Tensor:
        return ops.linear(ops.embedding(words, ops.ones((10, 4))), ops.ones((3, 2)))

    with refused(ShapeError, "linear: ... 4), but the layer takes rows of 3 features"):
        model(lf.tensor([[1, 2], [3]]))


def corrected(folder: Path) -> None:
    @lf.compile
    def model(words: lf.Tensor) -> lf.Tensor:
        return ops.linear(ops.embedding(words, ops.ones((10, 4))), ops.ones((4, 2)))

    expect_equal(model(lf.tensor([[1, 2], [3]])).tolist(), [[[4, 4], [4, 4]], [[4, 4]]])
