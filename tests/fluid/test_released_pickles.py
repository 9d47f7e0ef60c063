"""Fluid objects that the release fddaadf pickled, with record_pickles.py, must load and work."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from lodflow import fluid
from lodflow.fluid import layers


@pytest.fixture
def stored():
    return pickle.loads((Path(__file__).parent / "fixtures" / "released.pickle").read_bytes())


def test_a_program_its_tensors_and_layer_functions(stored):
    feed = {"x": np.array(stored["tensors"][0])}
    (out,) = fluid.Executor(stored["place"]).run(stored["program"], feed, [stored["out"]])
    np.testing.assert_allclose(out, np.tanh(stored["x"] * 2), rtol=1e-5)
    assert stored["tensors"][0].lod() == [[0, 2, 2]]
    assert stored["functions"] == [layers.relu, layers.sqrt, layers.concat, fluid.data]


def test_a_dygraph_model_and_its_optimizer_train_on(stored):
    with fluid.dygraph.guard():
        model, optimizer = pickle.loads(stored["training"])
        for expected in stored["losses"]:
            loss = layers.mean(layers.exp(model(fluid.dygraph.to_variable(stored["x"]))))
            loss.backward()
            optimizer.minimize(loss)
            model.clear_gradients()
            assert loss.numpy().item() == pytest.approx(expected, rel=1e-5)
