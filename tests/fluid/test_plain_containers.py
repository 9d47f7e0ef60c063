"""Dygraph layers that another keeps only in a plain list."""

import numpy as np
import pytest

from lodflow import fluid
from lodflow_core.errors import GradientError


class Net(fluid.dygraph.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.rest = fluid.dygraph.Linear(2, 2), [fluid.dygraph.Linear(2, 2)]

    def forward(self, x):
        return self.rest[0](self.first(x))


def test_only_a_model_that_learns_must_list_its_layers():
    def step(parameters):
        loss = fluid.layers.mean(teacher(student(fluid.dygraph.to_variable(np.ones((1, 2), "f")))))
        loss.backward()
        fluid.optimizer.SGD(0.1, parameter_list=parameters).minimize(loss)

    with fluid.dygraph.guard():
        teacher, student = Net(), fluid.dygraph.Linear(2, 2)
        for parameter in teacher.parameters():
            parameter.stop_gradient = True
        step(student.parameters())
        assert student.bias.numpy().any()
        with pytest.raises(GradientError, match=r"Net\.rest\.0 would never be trained"):
            step(teacher.parameters())
