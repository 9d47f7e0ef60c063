"""The mistake: a program reads from a `py_reader` whose `start` was never called.

Before: Fluid 1.8.5 hung.

Now: the error says so at once.
"""

from pathlib import Path

from lodflow.errors import FeedError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, started


def mistake(folder: Path) -> None:
    reader = layers.py_reader(capacity=2, shapes=[[-1, 1]], dtypes=["float32"])
    total = layers.reduce_sum(layers.read_file(reader))
    reader.decorate_tensor_provider(lambda: [[ones(2, 1)]])
    with refused(FeedError, "py_reader that is not started ... start()"):
        started().run(fetch_list=[total])


def corrected(folder: Path) -> None:
    reader = layers.py_reader(capacity=2, shapes=[[-1, 1]], dtypes=["float32"])
    total = layers.reduce_sum(layers.read_file(reader))
    reader.decorate_tensor_provider(lambda: [[ones(2, 1)]])
    reader.start()
    (result,) = started().run(fetch_list=[total])
    expect_equal(rounded(result), [2])
