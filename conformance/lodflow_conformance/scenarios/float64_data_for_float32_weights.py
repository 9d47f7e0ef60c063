"""The mistake: NumPy's default float64 is fed to a float32 model.

Before: Fluid 1.8.5 said, at the end of 36 lines, that a tensor "holds float, but desires to be
double". It meant the weight, and named no tensor.

Now: the error names both types and the conversion. Nothing is silently widened or narrowed.
"""

from pathlib import Path

import numpy as np

import lodflow as lf
from lodflow import ops
from lodflow.errors import DTypeError
from lodflow_conformance.expectations import expect_equal, refused


def mistake(folder: Path) -> None:
    features = lf.tensor(np.ones((2, 3)))
    with refused(DTypeError, "one input is float64 and another is float32 ... astype('float32')"):
        ops.linear(features, ops.ones((3, 1)))


def corrected(folder: Path) -> None:
    features = lf.tensor(np.ones((2, 3)), "float32")
    expect_equal(ops.linear(features, ops.ones((3, 1))).tolist(), [[3], [3]])
