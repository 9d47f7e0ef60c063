"""The mistake: a network is built a second time, and loaded by whichever names match.

Before: Fluid 1.8.5 loaded no weight, and went on with the initial ones.

Now: the error sets the program's names beside the saved ones.

Source: https://github.com/PaddlePaddle/Paddle/issues/16291
"""

from pathlib import Path
from typing import Any

from lodflow import fluid
from lodflow.errors import (
    CheckpointError,
)
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, started


def _built(weight: float) -> Any:
    layers.autoincreased_step_counter()
    return layers.fc(fluid.data("x", [None, 2]), 1, param_attr=fluid.initializer.Constant(weight))


def mistake(folder: Path) -> None:
    _built(7)
    fluid.io.save_persistables(started(), str(folder))
    with fluid.program_guard(program := fluid.Program(), fluid.Program()):
        _built(0)
        executor, message = started(), "load nothing ... 'fc_1.w_0' ... unique_name.guard()"
        with refused(CheckpointError, message):
            fluid.io.load_vars(
                executor, str(folder), predicate=lambda x: (folder / x.name).exists()
            )
        with refused(CheckpointError, message):
            fluid.set_program_state(program, fluid.load_program_state(str(folder)))


def corrected(folder: Path) -> None:
    _built(7)
    fluid.io.save_persistables(started(), str(folder))
    with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():
        score, executor = _built(0), started()
        fluid.io.load_vars(executor, str(folder), predicate=lambda x: (folder / x.name).exists())
        expect_equal(rounded(executor.run(feed={"x": ones(1, 2)}, fetch_list=[score])), [[[14]]])
