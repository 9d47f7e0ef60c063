"""The mistake: ratings from 1 to 5 are the labels of a binary cross-entropy.

Before: Fluid 1.8.5 gave a negative loss and no error.

Now: the error names the input and the row.
"""

from pathlib import Path

from lodflow.errors import ArgumentError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import column, ones, rounded, started


def mistake(folder: Path) -> None:
    loss = layers.sigmoid_cross_entropy_with_logits(
        layers.data("scores", [1]), layers.data("liked", [1])
    )
    ratings = column(5, 2, dtype="float32")
    message = "row 0 of the input 'liked' holds a number above 1 ... from 0 to 1"
    with refused(ArgumentError, message):
        started().run(feed={"scores": 0 * ones(2, 1), "liked": ratings}, fetch_list=[loss])


def corrected(folder: Path) -> None:
    loss = layers.sigmoid_cross_entropy_with_logits(
        layers.data("scores", [1]), layers.data("liked", [1])
    )
    ratings = column(5, 2, dtype="float32")
    (result,) = started().run(
        feed={"scores": 0 * ones(2, 1), "liked": (ratings > 3).astype("float32")}, fetch_list=[loss]
    )
    expect_equal(rounded(result), [[0.693], [0.693]])
