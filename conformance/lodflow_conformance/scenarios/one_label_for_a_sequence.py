"""The mistake: a classifier scores every word, because the pooling was left out, and there is one
label a sentence.

Before: Fluid 1.8.5 gave both shapes at the end of some 40 lines, and no fix.

Now: the error names the label, and suggests pooling.
"""

from pathlib import Path

from lodflow.errors import ShapeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import column, ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    scores = layers.data("scores", [2], lod_level=1)
    loss = layers.softmax_with_cross_entropy(scores, layers.data("label", [1], dtype="int64"))
    feed = {"scores": sequences(ones(3, 2), [1, 2]), "label": column(0, 1)}
    with refused(ShapeError, "'label' has the shape (2, 1) ... (3, 2) ... pool sequences first"):
        started().run(feed=feed, fetch_list=[loss], return_numpy=False)


def corrected(folder: Path) -> None:
    scores = layers.data("scores", [2], lod_level=1)
    scores = layers.sequence_pool(scores, "sum")
    loss = layers.softmax_with_cross_entropy(scores, layers.data("label", [1], dtype="int64"))
    feed = {"scores": sequences(ones(3, 2), [1, 2]), "label": column(0, 1)}
    (result,) = started().run(feed=feed, fetch_list=[loss], return_numpy=False)
    expect_equal(rounded(result), [[0.693], [0.693]])
