"""The functions of `fluid.layers` give in dygraph what Fluid's gave in a static program."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from lodflow import fluid
from lodflow.fluid import dygraph

harness = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "harness.py")))
FAMILIES = ("tensor", "nn", "sequence")
NEEDS_A_PROGRAM = {
    "nn/auc_accumulates",
    "nn/automatic_parameter_names",
    "nn/batch_norm_test_uses_moving_statistics",
    "nn/batch_norm_training",
    "nn/deterministic_initializers",
    "nn/fc_shared_weights",
    "nn/fluid_embedding_keeps_last_axis",
    "nn/img_conv_group",
    "sequence/pool_max_index",
    "tensor/shapes_at_build_and_run_time",
}
CASES = {
    f"{family}/{name}": case
    for family in FAMILIES
    for name, case in harness.cases(family).items()
    if f"{family}/{name}" not in NEEDS_A_PROGRAM
}


class EagerTrial(harness.Trial):
    def __init__(self, name, tmp, monkeypatch):
        super().__init__(fluid, name, tmp)
        self.parameters, create = [], fluid.framework.Block.create_parameter

        def create_seeded(*args, **kwargs):
            parameter = create(*args, **kwargs)
            if parameter.trainable:
                seeded = harness.seeded(name, parameter.name)
                parameter.set_value(seeded.uniform(-0.5, 0.5, parameter.shape))
                self.parameters.append(parameter)
            return parameter

        monkeypatch.setattr(fluid.framework.Block, "create_parameter", create_seeded)

    def input(self, name, value, lengths=None, grad=False, shape=None):
        x = dygraph.to_variable(fluid.create_lod_tensor(value, lengths) if lengths else value, name)
        x.stop_gradient = not grad
        self._wants_grad += [x] if grad else []
        return x

    def forward(self, **outputs):
        return {name: x.value().get_tensor() for name, x in outputs.items()}

    def backward(self, out, **others):
        fluid.layers.reduce_sum(fluid.layers.sin(out)).backward()
        found = {
            f"d_{x.name}": np.array(x._grad_ivar()) for x in self._wants_grad + self.parameters
        }
        return self.forward(out=out, **others) | found


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path, monkeypatch):
    family, case = name.split("/")
    with dygraph.guard():
        results = CASES[name](EagerTrial(name, str(tmp_path), monkeypatch))
    harness.compare(harness.flatten(results), harness.recorded(family)[case])
