"""The mistake: a network is built again for testing, without `unique_name.guard`, so its weights
have new names.

Before: Fluid 1.8.5 advised running the startup program, which would have tested random weights.

Now: the error names the trained weight that the scope holds, and says how to share it.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import TraceError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, rounded, started


def mistake(folder: Path) -> None:
    layers.fc(layers.data("pixels", [2]), 1, param_attr=all_ones())
    executor, testing = started(), fluid.Program()
    with fluid.program_guard(testing, fluid.Program()):
        scores = layers.fc(layers.data("pixels", [2]), 1)
    message = "'fc_1.w_0' has no value ... holds 'fc_0.w_0' ... unique_name.guard()"
    with refused(TraceError, message):
        executor.run(testing, feed={"pixels": ones(1, 2)}, fetch_list=[scores])


def corrected(folder: Path) -> None:
    layers.fc(layers.data("pixels", [2]), 1, param_attr=all_ones())
    executor, testing = started(), fluid.Program()
    with fluid.program_guard(testing, fluid.Program()), fluid.unique_name.guard():
        scores = layers.fc(layers.data("pixels", [2]), 1)
    (result,) = executor.run(testing, feed={"pixels": ones(1, 2)}, fetch_list=[scores])
    expect_equal(rounded(result), [[2]])
