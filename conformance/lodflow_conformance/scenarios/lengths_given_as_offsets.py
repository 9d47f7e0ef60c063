"""The mistake: sequence lengths are passed where offsets are due, which makes a malformed LoD.

Before: Fluid 1.8.5 said "the provided lod info is invalid", with no numbers and no reason.

Now: the tensor is refused when it is built, and the message suggests `lengths=`.

Source: https://github.com/PaddlePaddle/Paddle/issues/16487
"""

from pathlib import Path

import lodflow as lf
from lodflow.errors import LoDError
from lodflow_conformance.expectations import expect_equal, refused


def mistake(folder: Path) -> None:
    with refused(LoDError, "the offsets of level 0, [3, 2], do not start at 0 ... lengths="):
        lf.tensor([4, 8, 15, 16, 23], offsets=[3, 2])


def corrected(folder: Path) -> None:
    words = lf.tensor([4, 8, 15, 16, 23], lengths=[3, 2])
    expect_equal(words.tolist(), [[4, 8, 15], [16, 23]])
