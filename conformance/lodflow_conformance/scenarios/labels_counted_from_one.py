"""The mistake: the classes of a data set are numbered from 1, so the last is beyond the scores.

Before: Fluid 1.8.5 gave the label and the limit at the end of some 40 lines, and did not name the
input.

Now: the error names the input and the row. The step changes no weight.
"""

from pathlib import Path

import numpy as np

from lodflow import fluid
from lodflow.errors import IndexRangeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, column, ones, rounded, started


def mistake(folder: Path) -> None:
    scores = layers.fc(layers.data("features", [1]), 2, param_attr=all_ones("weight"))
    losses = layers.softmax_with_cross_entropy(scores, layers.data("label", [1], dtype="int64"))
    fluid.optimizer.SGD(0.1).minimize(layers.mean(losses))
    message = "label 2 is outside the 2 classes ... row 1 of the input 'label' ... from 0"
    with refused(IndexRangeError, message):
        started().run(feed={"features": ones(2, 1), "label": column(1, 2)}, fetch_list=[losses])
    expect_equal(np.array(fluid.global_scope().var("weight").get_tensor()), ones(1, 2))


def corrected(folder: Path) -> None:
    scores = layers.fc(layers.data("features", [1]), 2, param_attr=all_ones("weight"))
    losses = layers.softmax_with_cross_entropy(scores, layers.data("label", [1], dtype="int64"))
    fluid.optimizer.SGD(0.1).minimize(layers.mean(losses))
    (result,) = started().run(
        feed={"features": ones(2, 1), "label": column(0, 1)}, fetch_list=[losses]
    )
    expect_equal(rounded(result), [[0.693], [0.693]])
