"""The mistake: the training program is run to predict, without the labels that its updates need.

Before: Fluid 1.8.5 said that the shapes of `cross_entropy`'s inputs differed.

Now: the error says that the updates need the label, and suggests `clone(for_test=True)`.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import FeedError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, rounded, started


def mistake(folder: Path) -> None:
    estimate = layers.fc(layers.data("size", [2]), 1, param_attr=all_ones())
    fluid.optimizer.SGD(0.1).minimize(layers.mse_loss(estimate, layers.data("price", [1])))
    program = fluid.default_main_program()
    message = "'price' was not fed, but the program's updates need it ... clone(for_test=True)"
    with refused(FeedError, message):
        started().run(program, feed={"size": ones(1, 2)}, fetch_list=[estimate])


def corrected(folder: Path) -> None:
    estimate = layers.fc(layers.data("size", [2]), 1, param_attr=all_ones())
    fluid.optimizer.SGD(0.1).minimize(layers.mse_loss(estimate, layers.data("price", [1])))
    program = fluid.default_main_program().clone(for_test=True)
    (result,) = started().run(program, feed={"size": ones(1, 2)}, fetch_list=[estimate])
    expect_equal(rounded(result), [[2]])
