"""The mistake: one sample of a batch is wider than the others.

Before: Fluid 1.8.5 passed on NumPy's "setting an array element with a sequence".

Now: the error names the input, the sample and both shapes.
"""

from pathlib import Path

import numpy as np

from lodflow import fluid
from lodflow.errors import FeedError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones


def mistake(folder: Path) -> None:
    feeder = fluid.DataFeeder([layers.data("pixels", [3])], fluid.CPUPlace())
    with refused(FeedError, "'pixels' ... sample 0 has the shape (3,), but sample 1 has (4,)"):
        feeder.feed([(ones(3),), (ones(4),)])


def corrected(folder: Path) -> None:
    feeder = fluid.DataFeeder([layers.data("pixels", [3])], fluid.CPUPlace())
    feed = feeder.feed([(ones(3),), (ones(3),)])
    expect_equal(np.array(feed["pixels"]), ones(2, 3))
