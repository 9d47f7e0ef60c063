"""The mistake: a checkpoint saved with 137 classes is loaded into a network with 251.

Before: Fluid 1.8.5 gave the parameter and both shapes, and no fix.

Now: the error also says how to load the rest, and nothing is loaded.

Source: https://github.com/PaddlePaddle/Paddle/issues/23353
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import CheckpointError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, started


def mistake(folder: Path) -> None:
    with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.scope_guard(fluid.Scope()):
        layers.create_parameter([1, 137], "float32", attr=all_ones("breed_head"))
        fluid.io.save_persistables(started(), str(folder))
    head = layers.create_parameter([1, 251], "float32", attr="breed_head", is_bias=True)
    executor = started()
    with refused(CheckpointError, "'breed_head' ... 137 ... 251 ... load_vars"):
        fluid.io.load_persistables(executor, str(folder))
    expect_equal(executor.run(fetch_list=[head])[0], 0 * ones(1, 251))


def corrected(folder: Path) -> None:
    with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.scope_guard(fluid.Scope()):
        layers.create_parameter([1, 137], "float32", attr=all_ones("breed_head"))
        fluid.io.save_persistables(started(), str(folder))
    head = layers.create_parameter([1, 137], "float32", attr="breed_head", is_bias=True)
    executor = started()
    fluid.io.load_persistables(executor, str(folder))
    expect_equal(executor.run(fetch_list=[head])[0], ones(1, 137))
