"""The mistake: single samples are given to `DataFeeder.feed`, because `paddle.batch` was left out.

Before: Fluid 1.8.5 said that the number of fields did not match `len(feed_list)`.

Now: the error says what a sample must hold, and names `paddle.batch`.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import FeedError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded


def mistake(folder: Path) -> None:
    inputs = [layers.data("pixels", [3]), layers.data("label", [1], dtype="int64")]
    feeder = fluid.DataFeeder(inputs, fluid.CPUPlace())
    samples = [(ones(3), 0), (ones(3), 1)]
    for batch in samples:
        message = "Sample 0 of a batch ... 2 values, for 'pixels', 'label' ... paddle.batch"
        with refused(FeedError, message):
            feeder.feed(batch)


def corrected(folder: Path) -> None:
    inputs = [layers.data("pixels", [3]), layers.data("label", [1], dtype="int64")]
    feeder = fluid.DataFeeder(inputs, fluid.CPUPlace())
    samples = [(ones(3), 0), (ones(3), 1)]
    for batch in fluid.io.batch(lambda: samples, 2)():
        expect_equal(rounded(feeder.feed(batch)["label"]), [[0], [1]])
