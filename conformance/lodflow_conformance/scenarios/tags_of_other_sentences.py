"""The mistake: words and tags have the same number of rows, but not the same sequences.

Before: Fluid 1.8.5 paired the rows as they came, and gave a loss without a word.

Now: the loss refuses to pair them, and names the first sequence that differs.
"""

from pathlib import Path

import lodflow as lf
from lodflow import ops
from lodflow.errors import LoDError
from lodflow_conformance.expectations import expect_equal, refused


def mistake(folder: Path) -> None:
    scores = ops.one_hot(lf.tensor([[0, 1, 1], [0, 1]]), 2)
    with refused(LoDError, "sequence 0 has length 3 in one and 2 in the other"):
        ops.cross_entropy(scores, lf.tensor([[0, 1], [1, 0, 1]]))


def corrected(folder: Path) -> None:
    scores = ops.one_hot(lf.tensor([[0, 1, 1], [0, 1]]), 2)
    loss = ops.cross_entropy(scores, lf.tensor([[0, 1, 1], [0, 1]]))
    expect_equal(round(loss.item(), 4), 0.3133)
