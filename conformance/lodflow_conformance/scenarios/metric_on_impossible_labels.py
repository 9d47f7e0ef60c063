"""The mistake: a metric gets labels that are not the scores' classes, or logits for probabilities.

Before: Fluid 1.8.5 gave a number that meant nothing.

Now: each is an error.
"""

from pathlib import Path
from typing import Any

import numpy as np

from lodflow import fluid
from lodflow.errors import (
    ArgumentError,
)
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import column, rounded, started

_CHANCES = np.array([[0.9, 0.1], [0.2, 0.8]], "float32")


def _measured(metric: Any, *labels: int) -> Any:
    with fluid.program_guard(fluid.Program(), fluid.Program()):
        value = metric(fluid.data("p", [None, 2]), fluid.data("label", [None, 1], "int64"))
        feed = {"p": _CHANCES, "label": column(*labels)}
        return rounded(started().run(feed=feed, fetch_list=[value]))


def _area(chances: Any, labels: Any) -> Any:
    return layers.auc(chances, labels)[0]


def mistake(folder: Path) -> None:
    chances, labels = fluid.data("p", [None, 2]), fluid.data("label", [None, 1], "int64")
    accuracy = layers.accuracy(chances, labels)
    with refused(ArgumentError, "accuracy ... label above 1 ... 2 columns"):
        started().run(feed={"p": _CHANCES, "label": column(1, 2)}, fetch_list=[accuracy])
    area = layers.auc(chances, labels)[0]
    with refused(ArgumentError, "auc ... neither 0 nor 1"):
        started().run(feed={"p": _CHANCES, "label": column(-1, 1)}, fetch_list=[area])
    with refused(ArgumentError, "a label is -1 ... 0 or 1"):
        fluid.metrics.Auc().update(_CHANCES, column(-1, 1))
    with refused(ArgumentError, "-2.5 is not a probability"):
        fluid.metrics.Precision().update(np.array([-2.5, 3.1]), column(0, 1))


def corrected(folder: Path) -> None:
    expect_equal(_measured(layers.accuracy, 0, 1), [[1]])
    expect_equal(_measured(layers.accuracy, 0, -1), [[0.5]])
    expect_equal(_measured(_area, 0, 1), [[1]])
