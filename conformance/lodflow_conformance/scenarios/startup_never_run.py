"""The mistake: the startup program is never run, so a weight has no value.

Before: Fluid 1.8.5 failed in the `mul` op with 48 lines, and advised running the startup program
after `minimize`, though there was no optimizer.

Now: the error names the weight, its layer's line and the missing run.

Source: https://github.com/PaddlePaddle/models/issues/3076
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import TraceError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, rounded


def mistake(folder: Path) -> None:
    forecast = layers.fc(layers.data("sensors", [3]), 1, param_attr=all_ones("forecast_weight"))
    executor = fluid.Executor(fluid.CPUPlace())
    message = "'forecast_weight' has no value: the startup program has not been run"
    with refused(TraceError, message):
        executor.run(feed={"sensors": ones(1, 3)}, fetch_list=[forecast])


def corrected(folder: Path) -> None:
    forecast = layers.fc(layers.data("sensors", [3]), 1, param_attr=all_ones("forecast_weight"))
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(fluid.default_startup_program())
    (result,) = executor.run(feed={"sensors": ones(1, 3)}, fetch_list=[forecast])
    expect_equal(rounded(result), [[3]])
