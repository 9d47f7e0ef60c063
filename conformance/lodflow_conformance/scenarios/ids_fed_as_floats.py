"""The mistake: a float64 column with fractions is fed to an input of ids.

Before: Fluid 1.8.5 said that a tensor held double instead of int64_t, but not which tensor.

Now: the error names the input and both types. Floats that are whole numbers would be accepted.

Source: https://github.com/PaddlePaddle/Paddle/issues/20732
"""

from pathlib import Path

import numpy as np

from lodflow.errors import FeedError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, rounded, started


def mistake(folder: Path) -> None:
    shops = layers.data("shop_ids", [1], dtype="int64")
    vectors = layers.embedding(shops, [300, 1], param_attr=all_ones())
    prices_and_shops = np.array([[0.75, 120.0], [41.5, 7.0]])
    with refused(FeedError, "'shop_ids' is int64, but its feed is float64 ... right column"):
        started().run(feed={"shop_ids": prices_and_shops[:, :1]}, fetch_list=[vectors])


def corrected(folder: Path) -> None:
    shops = layers.data("shop_ids", [1], dtype="int64")
    vectors = layers.embedding(shops, [300, 1], param_attr=all_ones())
    prices_and_shops = np.array([[0.75, 120.0], [41.5, 7.0]])
    (result,) = started().run(feed={"shop_ids": prices_and_shops[:, 1:]}, fetch_list=[vectors])
    expect_equal(rounded(result), [[1], [1]])
