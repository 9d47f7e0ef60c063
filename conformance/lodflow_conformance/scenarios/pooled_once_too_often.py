"""The mistake: documents are pooled twice, for words and for sentences, but their LoD has one
level.

Before: Fluid 1.8.5 said that the LoD level of Input(X) was 0, and not which layer had used it up.

Now: the error gives the line of the first pooling.
"""

from pathlib import Path

from lodflow.errors import LoDError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    words = layers.data("words", [1], lod_level=1)
    sentences = layers.sequence_pool(words, "sum")
    documents = layers.sequence_pool(sentences, "max")
    feed = {"words": sequences(ones(3, 1), [1, 2])}
    with refused(LoDError, "has no LoD ... lost in sequence_pool"):
        started().run(feed=feed, fetch_list=[documents])


def corrected(folder: Path) -> None:
    words = layers.data("words", [1], lod_level=2)
    sentences = layers.sequence_pool(words, "sum")
    documents = layers.sequence_pool(sentences, "max")
    feed = {"words": sequences(ones(3, 1), [2], [1, 2])}
    (result,) = started().run(feed=feed, fetch_list=[documents])
    expect_equal(rounded(result), [[2]])
