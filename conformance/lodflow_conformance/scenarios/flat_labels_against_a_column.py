"""The mistake: a regression's labels are flat, [rows], and its estimates a column, [rows, 1].

Before: Fluid 1.8.5 compared every estimate with every label, and gave no error.

Now: the error gives both shapes and the feed.
"""

from pathlib import Path

import numpy as np

from lodflow.errors import ShapeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, started


def mistake(folder: Path) -> None:
    cost = layers.square_error_cost(layers.data("estimate", [1]), layers.data("price", [1]))
    prices = np.array([1, 3], "float32")
    with refused(ShapeError, "square_error_cost ... (2, 1) ... 'price' has (2,) ... every label"):
        started().run(feed={"estimate": ones(2, 1), "price": prices}, fetch_list=[cost])


def corrected(folder: Path) -> None:
    cost = layers.square_error_cost(layers.data("estimate", [1]), layers.data("price", [1]))
    prices = np.array([1, 3], "float32").reshape(-1, 1)
    (result,) = started().run(feed={"estimate": ones(2, 1), "price": prices}, fetch_list=[cost])
    expect_equal(rounded(result), [[0], [4]])
