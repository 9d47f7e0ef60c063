"""The mistake: the reader of a `py_reader` raises in its thread, after one good batch.

Before: Fluid 1.8.5 raised "Blocking queue is killed because the data reader raises an exception" in
its place.

Now: the good batch is used, and then the reader's own exception comes out of `Executor.run`.
"""

from pathlib import Path

from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, reaches_caller
from lodflow_conformance.scenarios._fluid import ones, rounded, started


def mistake(folder: Path) -> None:
    shades = {"red": 1.0}
    reader = layers.py_reader(capacity=2, shapes=[[-1, 1]], dtypes=["float32"])
    total = layers.reduce_sum(layers.read_file(reader))
    reader.decorate_tensor_provider(
        lambda: ([shades[name] * ones(1, 1)] for name in ["red", "vermilion"])
    )
    executor = started()
    reader.start()
    expect_equal(rounded(executor.run(fetch_list=[total])), [[1]])
    with reaches_caller(KeyError, "vermilion"):
        executor.run(fetch_list=[total])
    reader.reset()


def corrected(folder: Path) -> None:
    shades = {"red": 1.0, "vermilion": 2.0}
    reader = layers.py_reader(capacity=2, shapes=[[-1, 1]], dtypes=["float32"])
    total = layers.reduce_sum(layers.read_file(reader))
    reader.decorate_tensor_provider(
        lambda: ([shades[name] * ones(1, 1)] for name in ["red", "vermilion"])
    )
    executor = started()
    reader.start()
    expect_equal(rounded(executor.run(fetch_list=[total])), [[1]])
    (result,) = executor.run(fetch_list=[total])
    expect_equal(rounded(result), [2])
    reader.reset()
