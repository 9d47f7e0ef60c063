"""The mistake: training is resumed on the program parsed from a `.pdmodel`.

Before: Fluid 1.8.5 trained it, as its files hold gradient ops. lodflow runs none from a file.

Now: the run is an error that says how to resume, and how to evaluate.

Source: https://github.com/PaddlePaddle/Paddle/issues/26929
"""

from pathlib import Path
from typing import Any

from lodflow import fluid
from lodflow.errors import (
    GradientError,
)
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, rounded, started


def _built() -> Any:
    loss = layers.mean(layers.fc(fluid.data("x", [None, 2]), 1, param_attr=all_ones()))
    fluid.optimizer.SGD(0.1).minimize(loss)
    return loss


def mistake(folder: Path) -> None:
    loss, executor, feed = _built(), started(), {"x": ones(1, 2)}
    fluid.save(fluid.default_main_program(), str(folder / "last"))
    program = fluid.Program.parse_from_string((folder / "last.pdmodel").read_bytes())
    with refused(GradientError, "train nothing ... build the network ... for_test=True"):
        executor.run(program, feed, [loss.name])
    expect_equal(rounded(executor.run(program.clone(for_test=True), feed, [loss.name])), [[2]])


def corrected(folder: Path) -> None:
    _built()
    started().run(feed={"x": ones(1, 2)})
    fluid.save(fluid.default_main_program(), str(folder / "last"))
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        loss, executor = _built(), started()
        fluid.load(fluid.default_main_program(), str(folder / "last"))
        losses = [executor.run(feed={"x": ones(1, 2)}, fetch_list=[loss])[0] for _ in range(2)]
    expect_equal(rounded(losses), [[1.7], [1.4]])
