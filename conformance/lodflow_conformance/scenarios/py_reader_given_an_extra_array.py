"""The mistake: a reader yields two arrays for a `py_reader` that declares one.

Before: Fluid 1.8.5 hung.

Now: the error gives both counts, the batch and the line that gave the reader.
"""

from pathlib import Path

from lodflow.errors import FeedError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import column, ones, rounded, started


def mistake(folder: Path) -> None:
    reader = layers.py_reader(capacity=2, shapes=[[-1, 1]], dtypes=["float32"])
    total = layers.reduce_sum(layers.read_file(reader))
    reader.decorate_tensor_provider(lambda: [[ones(2, 1), column(0, 1)]])
    reader.start()
    message = "a list of 2, but it must be a list of 1 array ... batch 0 of the reader"
    with refused(FeedError, message):
        started().run(fetch_list=[total])


def corrected(folder: Path) -> None:
    reader = layers.py_reader(capacity=2, shapes=[[-1, 1]], dtypes=["float32"])
    total = layers.reduce_sum(layers.read_file(reader))
    reader.decorate_tensor_provider(lambda: [[ones(2, 1)]])
    reader.start()
    (result,) = started().run(fetch_list=[total])
    expect_equal(rounded(result), [2])
