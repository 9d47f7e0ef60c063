"""The mistake: `log_loss` is given raw scores, because the sigmoid was left out.

Before: Fluid 1.8.5 gave NaN and no error.

Now: the error says that they are not probabilities, and suggests the sigmoid.
"""

from pathlib import Path

from lodflow.errors import ArgumentError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, started


def mistake(folder: Path) -> None:
    scores = layers.data("scores", [1])
    loss = layers.log_loss(scores, layers.data("clicked", [1]))
    with refused(ArgumentError, "log_loss: row 0 ... not a probability ... sigmoid"):
        started().run(feed={"scores": 2 * ones(1, 1), "clicked": ones(1, 1)}, fetch_list=[loss])


def corrected(folder: Path) -> None:
    scores = layers.data("scores", [1])
    loss = layers.log_loss(layers.sigmoid(scores), layers.data("clicked", [1]))
    (result,) = started().run(
        feed={"scores": 2 * ones(1, 1), "clicked": ones(1, 1)}, fetch_list=[loss]
    )
    expect_equal(rounded(result), [[0.127]])
