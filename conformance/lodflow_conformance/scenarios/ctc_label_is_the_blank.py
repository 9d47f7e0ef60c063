"""The mistake: a CTC label uses the class that stands for the blank.

Before: Fluid 1.8.5 gave a loss and no error. For a label beyond the classes, it gave NaN.

Now: the error names the input and the place of the label.
"""

from pathlib import Path

from lodflow.errors import IndexRangeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import column, ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    frames = layers.data("frames", [2], lod_level=1)
    loss = layers.warpctc(frames, layers.data("text", [1], dtype="int32", lod_level=1))
    feed = {"frames": sequences(ones(1, 2), [1]), "text": sequences(column(0, dtype="int32"), [1])}
    with refused(IndexRangeError, "warpctc: a label is 0, which stands for the blank ... 'text'"):
        started().run(feed=feed, fetch_list=[loss])


def corrected(folder: Path) -> None:
    frames = layers.data("frames", [2], lod_level=1)
    loss = layers.warpctc(frames, layers.data("text", [1], dtype="int32", lod_level=1), blank=1)
    feed = {"frames": sequences(ones(1, 2), [1]), "text": sequences(column(0, dtype="int32"), [1])}
    (result,) = started().run(feed=feed, fetch_list=[loss])
    expect_equal(rounded(result), [[0.693]])
