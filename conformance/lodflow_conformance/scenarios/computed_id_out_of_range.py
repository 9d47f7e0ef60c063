"""The mistake: ids are computed from an input, and one falls outside the table.

Before: Fluid 1.8.5 gave the id and the limit, and did not say which input it came from.

Now: the error names the input behind the ids.
"""

from pathlib import Path

from lodflow.errors import IndexRangeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, column, rounded, started


def mistake(folder: Path) -> None:
    shifted = layers.data("positions", [1], dtype="int64") + 3
    vectors = layers.embedding(shifted, [5, 1], param_attr=all_ones())
    with refused(IndexRangeError, "embedding: id 7 ... 5 rows ... the input 'positions'"):
        started().run(feed={"positions": column(0, 4)}, fetch_list=[vectors])


def corrected(folder: Path) -> None:
    shifted = layers.data("positions", [1], dtype="int64") + 3
    vectors = layers.embedding(shifted, [8, 1], param_attr=all_ones())
    (result,) = started().run(feed={"positions": column(0, 4)}, fetch_list=[vectors])
    expect_equal(rounded(result), [[1], [1]])
