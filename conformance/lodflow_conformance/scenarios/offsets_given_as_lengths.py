"""The mistake: offsets are passed to `create_lod_tensor`, which takes lengths.

Before: Fluid 1.8.5 said that the lengths were invalid, and gave no numbers.

Now: the error sees that they are offsets, and gives the lengths that they stand for.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import LoDError
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones


def mistake(folder: Path) -> None:
    with refused(LoDError, "covers 7 rows ... look like offsets: give the lengths [2, 3]"):
        fluid.create_lod_tensor(ones(5, 1), [[0, 2, 5]], fluid.CPUPlace())


def corrected(folder: Path) -> None:
    words = fluid.create_lod_tensor(ones(5, 1), [[2, 3]], fluid.CPUPlace())
    expect_equal(words.lod(), [[0, 2, 5]])
