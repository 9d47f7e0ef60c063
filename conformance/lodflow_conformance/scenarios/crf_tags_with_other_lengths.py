"""The mistake: a CRF's tags have as many rows as its emissions, but in sentences of other lengths.

Before: Fluid 1.8.5 gave a loss and no error.

Now: the error gives the first sentence that differs, and both inputs.
"""

from pathlib import Path

from lodflow.errors import LoDError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, column, ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    emissions = layers.data("emissions", [2], lod_level=1)
    tags = layers.data("tags", [1], dtype="int64", lod_level=1)
    loss = layers.linear_chain_crf(emissions, tags, all_ones())
    feed = {"emissions": sequences(ones(3, 2), [1, 2]), "tags": sequences(column(0, 1, 0), [2, 1])}
    message = "linear_chain_crf ... sequence 0 has length 1 in one and 2 ... 'emissions', 'tags'"
    with refused(LoDError, message):
        started().run(feed=feed, fetch_list=[loss])


def corrected(folder: Path) -> None:
    emissions = layers.data("emissions", [2], lod_level=1)
    tags = layers.data("tags", [1], dtype="int64", lod_level=1)
    loss = layers.linear_chain_crf(emissions, tags, all_ones())
    feed = {"emissions": sequences(ones(3, 2), [1, 2]), "tags": sequences(column(0, 1, 0), [1, 2])}
    (result,) = started().run(feed=feed, fetch_list=[loss])
    expect_equal(rounded(result), [[0.693], [1.386]])
