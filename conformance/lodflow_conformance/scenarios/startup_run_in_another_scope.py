"""The mistake: the startup program is run in the global scope, and the main one in a new scope.

Before: Fluid 1.8.5 advised running the startup program after `minimize`.

Now: the error gives the line of the startup run, and says to use one scope.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import TraceError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, rounded


def mistake(folder: Path) -> None:
    doubled = 2 * layers.create_parameter([1], "float32", attr=all_ones("weight"))
    executor, scope = fluid.Executor(fluid.CPUPlace()), fluid.Scope()
    executor.run(fluid.default_startup_program())
    with refused(TraceError, "'weight' has no value in this scope ... same scope"):
        executor.run(fetch_list=[doubled], scope=scope)


def corrected(folder: Path) -> None:
    doubled = 2 * layers.create_parameter([1], "float32", attr=all_ones("weight"))
    executor, scope = fluid.Executor(fluid.CPUPlace()), fluid.Scope()
    executor.run(fluid.default_startup_program(), scope=scope)
    (result,) = executor.run(fetch_list=[doubled], scope=scope)
    expect_equal(rounded(result), [2])
