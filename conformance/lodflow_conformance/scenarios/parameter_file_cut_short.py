"""The mistake: a parameter's file is cut short, as by an interrupted copy.

Before: Fluid 1.8.5 loaded it and gave no error.

Now: the error names the file, and how many bytes it should have.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import CheckpointError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, started


def mistake(folder: Path) -> None:
    weight = layers.create_parameter([3, 2], "float32", attr=all_ones("weight"))
    executor = started()
    fluid.io.save_persistables(executor, str(folder))
    (folder / "weight").write_bytes((folder / "weight").read_bytes()[:-20])
    with refused(CheckpointError, "weight is truncated ... takes 24 bytes"):
        fluid.io.load_persistables(executor, str(folder))
    expect_equal(executor.run(fetch_list=[weight])[0], ones(3, 2))


def corrected(folder: Path) -> None:
    weight = layers.create_parameter([3, 2], "float32", attr=all_ones("weight"))
    executor = started()
    fluid.io.save_persistables(executor, str(folder))
    fluid.io.load_persistables(executor, str(folder))
    expect_equal(executor.run(fetch_list=[weight])[0], ones(3, 2))
