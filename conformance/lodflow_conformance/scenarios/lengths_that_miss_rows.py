"""The mistake: the lengths add up to fewer rows than the data has.

Before: Fluid 1.8.5 said "the provided recursive_sequence_lengths info is invalid", with neither
count.

Now: the tensor is refused when it is built, with both counts. No row is silently dropped.
"""

from pathlib import Path

import lodflow as lf
from lodflow import ops
from lodflow.errors import LoDError
from lodflow_conformance.expectations import expect_equal, refused


def mistake(folder: Path) -> None:
    with refused(LoDError, "the LoD covers 4 rows, but the data has 5"):
        ops.sequence_pool(lf.tensor([1, 2, 3, 4, 5], lengths=[2, 2]), "sum")


def corrected(folder: Path) -> None:
    totals = ops.sequence_pool(lf.tensor([1, 2, 3, 4, 5], lengths=[2, 3]), "sum")
    expect_equal(totals.tolist(), [3, 12])
