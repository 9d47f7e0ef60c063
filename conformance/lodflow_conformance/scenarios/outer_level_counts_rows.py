"""The mistake: the outer level of a nested LoD counts rows instead of inner sequences.

Before: Fluid 1.8.5 said that the lengths were invalid, and gave no numbers.

Now: the error gives both counts, and says what an outer level counts.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import LoDError
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones


def mistake(folder: Path) -> None:
    with refused(LoDError, "level 0 holds 5 sequences ... level 1 describes 3 ... not rows"):
        fluid.create_lod_tensor(ones(5, 1), [[3, 2], [1, 2, 2]], fluid.CPUPlace())


def corrected(folder: Path) -> None:
    words = fluid.create_lod_tensor(ones(5, 1), [[2, 1], [1, 2, 2]], fluid.CPUPlace())
    expect_equal(words.lod(), [[0, 2, 3], [0, 1, 3, 5]])
