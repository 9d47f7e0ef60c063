"""The mistake: a word id is larger than a Fluid embedding's table.

Before: Fluid 1.8.5 gave both numbers at the end of 49 lines, and did not name the input.

Now: the error gives the id, the table's size, the input, and the sequence that holds the id.

Source: https://github.com/PaddlePaddle/Paddle/issues/13777
"""

from pathlib import Path

from lodflow.errors import IndexRangeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, column, rounded, sequences, started


def mistake(folder: Path) -> None:
    words = layers.data("review_words", [1], dtype="int64", lod_level=1)
    vectors = layers.embedding(words, [5147, 1], param_attr=all_ones())
    summary = layers.sequence_pool(vectors, "sum")
    feed = {"review_words": sequences(column(40, 977, 6203), [2, 1])}
    message = "id 6203 ... 5147 rows ... 'review_words' (sequence 1, position 0)"
    with refused(IndexRangeError, message):
        started().run(feed=feed, fetch_list=[summary])


def corrected(folder: Path) -> None:
    words = layers.data("review_words", [1], dtype="int64", lod_level=1)
    vectors = layers.embedding(words, [6204, 1], param_attr=all_ones())
    summary = layers.sequence_pool(vectors, "sum")
    feed = {"review_words": sequences(column(40, 977, 6203), [2, 1])}
    (result,) = started().run(feed=feed, fetch_list=[summary])
    expect_equal(rounded(result), [[2], [1]])
