"""The mistake: a single sample is fed without the axis of the batch.

Before: Fluid 1.8.5 said that the dimensions of `mul`'s input must exceed `x_num_col_dims`.

Now: the error names the feed, and says that it is one sample.
"""

from pathlib import Path

from lodflow.errors import ShapeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, rounded, started


def mistake(folder: Path) -> None:
    scores = layers.fc(layers.data("pixels", [3]), 1, param_attr=all_ones())
    message = "'pixels' is declared with the shape (-1, 3) ... one sample, not a batch"
    with refused(ShapeError, message):
        started().run(feed={"pixels": ones(3)}, fetch_list=[scores])


def corrected(folder: Path) -> None:
    scores = layers.fc(layers.data("pixels", [3]), 1, param_attr=all_ones())
    (result,) = started().run(feed={"pixels": ones(3)[None]}, fetch_list=[scores])
    expect_equal(rounded(result), [[3]])
