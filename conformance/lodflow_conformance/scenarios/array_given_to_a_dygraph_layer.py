"""The mistake: a NumPy array is passed to a dygraph layer without `to_variable`.

Before: Fluid 1.8.5 said that `matmul()` had incompatible function arguments.

Now: the error names the layer and `to_variable`.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import ArgumentTypeError
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones


def mistake(folder: Path) -> None:
    with fluid.dygraph.guard():
        linear = fluid.dygraph.Linear(3, 1, param_attr=all_ones())
        with refused(ArgumentTypeError, "Linear: the input is a ndarray ... to_variable"):
            linear(ones(1, 3))


def corrected(folder: Path) -> None:
    with fluid.dygraph.guard():
        linear = fluid.dygraph.Linear(3, 1, param_attr=all_ones())
        expect_equal(linear(fluid.dygraph.to_variable(ones(1, 3))).numpy().tolist(), [[3]])
