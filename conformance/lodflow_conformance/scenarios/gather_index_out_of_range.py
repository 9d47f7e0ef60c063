"""The mistake: an index given to `gather` is beyond the last row.

Before: Fluid 1.8.5 read past the end of the array, and gave no error.

Now: the error gives the index, the size and the input.
"""

from pathlib import Path

from lodflow.errors import IndexRangeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import column, ones, rounded, started


def mistake(folder: Path) -> None:
    picked = layers.gather(layers.data("rows", [1]), layers.data("picks", [1], dtype="int64"))
    with refused(IndexRangeError, "gather: index 3 is outside an axis of size 2 ... 'picks'"):
        started().run(feed={"rows": ones(2, 1), "picks": column(0, 3)}, fetch_list=[picked])


def corrected(folder: Path) -> None:
    picked = layers.gather(layers.data("rows", [1]), layers.data("picks", [1], dtype="int64"))
    (result,) = started().run(feed={"rows": ones(2, 1), "picks": column(0, 1)}, fetch_list=[picked])
    expect_equal(rounded(result), [[1], [1]])
