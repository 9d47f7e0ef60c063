"""The mistake: `cross_entropy` is given raw scores, because the softmax was left out.

Before: Fluid 1.8.5 gave a loss of NaN for negative scores and a negative loss for large ones, and
no error.

Now: both are refused, and the error suggests the softmax.

Source: https://github.com/PaddlePaddle/Paddle/issues/24307
"""

from pathlib import Path

from lodflow.errors import ArgumentError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import column, ones, rounded, started


def mistake(folder: Path) -> None:
    scores = layers.data("scores", [2])
    species = layers.data("species", [1], dtype="int64")
    loss = layers.cross_entropy(scores, species)
    for score in (-1.75, 4.0):
        feed = {"scores": score * ones(1, 2), "species": column(1)}
        with refused(ArgumentError, "cross_entropy: row 0 ... not a probability ... softmax"):
            started().run(feed=feed, fetch_list=[loss])


def corrected(folder: Path) -> None:
    scores = layers.data("scores", [2])
    species = layers.data("species", [1], dtype="int64")
    loss = layers.cross_entropy(layers.softmax(scores), species)
    for score in (-1.75, 4.0):
        feed = {"scores": score * ones(1, 2), "species": column(1)}
        (result,) = started().run(feed=feed, fetch_list=[loss])
        expect_equal(rounded(result), [[0.693]])
