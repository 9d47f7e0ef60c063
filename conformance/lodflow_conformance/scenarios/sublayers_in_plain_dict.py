"""The mistake: a dygraph layer keeps its sublayers in a plain dict.

Before: Fluid 1.8.5 neither trained nor saved them.

Now: they are saved and loaded, and a step that would leave them untrained is an error.

Source: https://github.com/PaddlePaddle/Paddle/issues/31397
"""

from pathlib import Path
from typing import Any

from lodflow import fluid
from lodflow.errors import (
    GradientError,
)
from lodflow.fluid import dygraph, layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded


class _Net(dygraph.Layer):
    def __init__(self, registers: bool) -> None:
        super().__init__()
        self.body, self.heads = dygraph.Linear(3, 4), {"topic": dygraph.Linear(4, 2)}
        if registers:
            self.add_sublayer("topic", self.heads["topic"])

    def forward(self) -> Any:
        return layers.mean(self.heads["topic"](self.body(dygraph.to_variable(ones(2, 3)))))


def mistake(folder: Path) -> None:
    with dygraph.guard():
        net, again = _Net(False), _Net(False)
        again.set_dict(net.state_dict())
        expect_equal(rounded(again()), rounded(net()))
        sgd, loss = fluid.optimizer.SGD(0.1, parameter_list=net.parameters()), net()
        loss.backward()
        with refused(GradientError, "_Net.heads.topic ... never be trained ... add_sublayer"):
            sgd.minimize(loss)


def corrected(folder: Path) -> None:
    with dygraph.guard():
        net = _Net(True)
        sgd, loss = fluid.optimizer.SGD(0.1, parameter_list=net.parameters()), net()
        loss.backward()
        sgd.minimize(loss)
        expect_equal(rounded(net.heads["topic"].bias), [-0.05, -0.05])
