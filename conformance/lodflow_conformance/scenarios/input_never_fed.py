"""The mistake: an input that the result depends on is left out of the feed.

Before: Fluid 1.8.5 said "Tensor holds no memory" in `elementwise_mul`, and named neither the input
nor the feed.

Now: the error names the input and the line that declared it.

Source: https://github.com/PaddlePaddle/Paddle/issues/16133
"""

from pathlib import Path

from lodflow.errors import FeedError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, started


def mistake(folder: Path) -> None:
    overlap = layers.data("query", [2]) * layers.data("title", [2])
    feed = {"query": ones(1, 2)}
    with refused(FeedError, "'title' was not fed ... add 'title' to feed="):
        started().run(feed=feed, fetch_list=[overlap])


def corrected(folder: Path) -> None:
    overlap = layers.data("query", [2]) * layers.data("title", [2])
    feed = {"query": ones(1, 2), "title": ones(1, 2)}
    (result,) = started().run(feed=feed, fetch_list=[overlap])
    expect_equal(rounded(result), [[1, 1]])
