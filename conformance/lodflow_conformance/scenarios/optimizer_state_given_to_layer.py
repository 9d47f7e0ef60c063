"""The mistake: the two halves of a dygraph checkpoint are swapped.

Before: Fluid 1.8.5 raised a KeyError for the layer's first parameter.

Now: the error says whose state it is, and gives the order.

Source: https://github.com/PaddlePaddle/Paddle/issues/32328
"""

from pathlib import Path
from typing import Any

from lodflow import fluid
from lodflow.errors import (
    CheckpointError,
)
from lodflow.fluid import dygraph
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, rounded


def _saved(folder: Path) -> tuple[Any, Any]:
    net = dygraph.Linear(2, 1, all_ones())
    adam = fluid.optimizer.Adam(0.1, parameter_list=net.parameters())
    loss = net(dygraph.to_variable(ones(1, 2)))
    loss.backward()
    adam.minimize(loss)
    for each in (net, adam):
        fluid.save_dygraph(each.state_dict(), str(folder / "best"))
    return dygraph.Linear(2, 1), adam


def mistake(folder: Path) -> None:
    with dygraph.guard():
        net, adam = _saved(folder)
        moments, weights = fluid.load_dygraph(str(folder / "best"))
        with refused(CheckpointError, "it is an optimizer's ... in this order"):
            net.set_dict(weights)
        with refused(CheckpointError, "is a layer's ... in this order"):
            adam.set_dict(moments)


def corrected(folder: Path) -> None:
    with dygraph.guard():
        net, adam = _saved(folder)
        weights, moments = fluid.load_dygraph(str(folder / "best"))
        net.set_dict(weights)
        adam.set_dict(moments)
        expect_equal(rounded(net.weight), [[0.9], [0.9]])
