"""The mistake: a tag is beyond the number of scores that a CRF has for each word.

Before: Fluid 1.8.5 said that a tag was invalid, at the end of some 40 lines, and did not name the
input.

Now: the error gives the tag, the number of tags, and the word that has it.
"""

from pathlib import Path

from lodflow.errors import IndexRangeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, column, ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    emissions = layers.data("emissions", [2], lod_level=1)
    tags = layers.data("tags", [1], dtype="int64", lod_level=1)
    loss = layers.linear_chain_crf(emissions, tags, all_ones())
    feed = {"emissions": sequences(ones(3, 2), [1, 2]), "tags": sequences(column(1, 1, 2), [1, 2])}
    message = "linear_chain_crf: tag 2 ... 2 tags ... 'tags' (sequence 1, position 1)"
    with refused(IndexRangeError, message):
        started().run(feed=feed, fetch_list=[loss])


def corrected(folder: Path) -> None:
    emissions = layers.data("emissions", [2], lod_level=1)
    tags = layers.data("tags", [1], dtype="int64", lod_level=1)
    loss = layers.linear_chain_crf(emissions, tags, all_ones())
    feed = {"emissions": sequences(ones(3, 2), [1, 2]), "tags": sequences(column(0, 0, 1), [1, 2])}
    (result,) = started().run(feed=feed, fetch_list=[loss])
    expect_equal(rounded(result), [[0.693], [1.386]])
