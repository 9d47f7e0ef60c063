"""The mistake: a network is built in a program of its own, and `Executor.run` is not told so.

Before: Fluid 1.8.5 said that the fetched variable was not in scope, and advised passing a Variable
instead of a string.

Now: the error says that the variable belongs to another program than the one that is run.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import ArgumentError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, started


def mistake(folder: Path) -> None:
    program = fluid.Program()
    with fluid.program_guard(program):
        doubled = layers.data("pixels", [1]) * 2
    with refused(ArgumentError, "belongs to another Program than the one that is run"):
        started().run(feed={"pixels": ones(1, 1)}, fetch_list=[doubled])


def corrected(folder: Path) -> None:
    program = fluid.Program()
    with fluid.program_guard(program):
        doubled = layers.data("pixels", [1]) * 2
    (result,) = started().run(program, feed={"pixels": ones(1, 1)}, fetch_list=[doubled])
    expect_equal(rounded(result), [[2]])
