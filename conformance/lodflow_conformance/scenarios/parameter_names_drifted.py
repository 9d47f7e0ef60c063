"""The mistake: a network is built a second time in one process, so its generated names differ from
the saved ones.

Before: Fluid 1.8.5 said that it could not open a file, and that the model might be damaged.

Now: the error sets the wanted names beside the saved ones, and suggests `unique_name.guard`.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import MissingFileError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, rounded, started


def mistake(folder: Path) -> None:
    layers.fc(layers.data("pixels", [2]), 1, param_attr=all_ones())
    fluid.io.save_persistables(started(), str(folder))
    with fluid.program_guard(fluid.Program(), fluid.Program()):
        layers.fc(layers.data("pixels", [2]), 1)
        executor = started()
        message = "'fc_1.w_0' ... holds 'fc_0.b_0', 'fc_0.w_0' ... unique_name.guard()"
        with refused(MissingFileError, message):
            fluid.io.load_persistables(executor, str(folder))


def corrected(folder: Path) -> None:
    layers.fc(layers.data("pixels", [2]), 1, param_attr=all_ones())
    fluid.io.save_persistables(started(), str(folder))
    with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():
        scores = layers.fc(layers.data("pixels", [2]), 1)
        executor = started()
        fluid.io.load_persistables(executor, str(folder))
        expect_equal(
            rounded(executor.run(feed={"pixels": ones(1, 2)}, fetch_list=[scores])), [[[2]]]
        )
