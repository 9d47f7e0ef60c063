"""The mistake: `minimize` is given the accuracy, through which no gradient flows.

Before: Fluid 1.8.5 ran every step, and changed no weight.

Now: `minimize` is an error.
"""

from pathlib import Path
from typing import Any

from lodflow import fluid
from lodflow.errors import (
    GradientError,
)
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, column, ones, rounded, started


def _built() -> tuple[Any, Any]:
    chances = layers.fc(fluid.data("x", [None, 1]), 2, param_attr=all_ones("w"), act="softmax")
    return chances, fluid.data("label", [None, 1], "int64")


def mistake(folder: Path) -> None:
    accuracy = layers.accuracy(*_built())
    with refused(GradientError, "Nothing would be trained ... not a metric"):
        fluid.optimizer.SGD(1).minimize(-accuracy)


def corrected(folder: Path) -> None:
    fluid.optimizer.SGD(1).minimize(layers.mean(layers.cross_entropy(*_built())))
    weights = started().run(feed={"x": ones(1, 1), "label": column(1)}, fetch_list=["w"])
    expect_equal(rounded(weights), [[[0.5, 1.5]]])
