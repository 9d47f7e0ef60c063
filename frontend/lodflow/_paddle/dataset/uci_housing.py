"""Boston house prices. A sample is 13 scaled features and the price: float64 [13] and [1]."""

from __future__ import annotations

import contextlib
import os

import numpy as np

from lodflow._paddle.dataset import common
from lodflow_core.errors import api

__all__ = ["test", "train"]

URL = "http://paddlemodels.bj.bcebos.com/uci_housing/housing.data"
MD5 = "d4accdce7a25600298819f8e28e8d593"
feature_names = [
    *("CRIM", "ZN", "INDUS", "CHAS", "NOX", "RM", "AGE"),
    *("DIS", "RAD", "TAX", "PTRATIO", "B", "LSTAT"),
]


@api
def fetch() -> str:
    """Download the data set unless it is cached, and return its path."""
    return common.download(URL, "uci_housing", MD5)


def _reader(is_test: bool) -> common.Reader:
    table = np.fromfile(fetch(), sep=" ").reshape(-1, len(feature_names) + 1)
    # Fluid leaves a chart in this folder, and the book's program saves its own there.
    with contextlib.suppress(OSError):
        os.mkdir("image")
    features, prices = table[:, :-1], table[:, -1:]
    features = (features - features.mean(axis=0)) / np.ptp(features, axis=0)
    cut = int(0.8 * len(table))
    rows = slice(cut, None) if is_test else slice(cut)
    return lambda: zip(features[rows], prices[rows], strict=True)


@api
def train() -> common.Reader:
    """The first four fifths of the houses."""
    return _reader(is_test=False)


@api
def test() -> common.Reader:
    """The last fifth of the houses."""
    return _reader(is_test=True)


@api
def predict_reader() -> tuple[np.ndarray]:
    """The features of the first test house."""
    return next(test()())[:1]
