"""Fluid faults that no scenario covers: huge sizes, slow readers and silent mistakes."""

import threading

import numpy as np
import pytest

from lodflow import fluid
from lodflow.errors import ArgumentError, ArgumentTypeError, ShapeError, SizeError
from lodflow.fluid import dygraph, layers
from lodflow_core.files import DataWarning
from lodflow_datasets.pipeline import workers


def test_a_stalled_reader_is_reported_with_its_line(monkeypatch):
    is_served = threading.Event()

    def reader():
        is_served.wait()
        yield 1

    def warn(message, original=workers.warn):
        original(message)
        is_served.set()

    monkeypatch.setattr(workers, "_STALL_SECONDS", 0.5)
    monkeypatch.setattr(workers, "warn", warn)
    with pytest.warns(DataWarning, match=r"nothing for 0.5 seconds.*is_served.wait\(\)"):
        assert list(fluid.io.buffered(reader, 2)()) == [1]


def test_minimizing_without_parameters_warns():
    with pytest.warns(UserWarning, match="Nothing will be trained"):
        fluid.optimizer.SGD(0.1).minimize(layers.mean(layers.data("x", [2])))


@pytest.mark.parametrize(
    "loss", [dygraph.MSELoss, dygraph.L1Loss, lambda: layers.mse_loss], ids=["MSE", "L1", "layer"]
)
def test_a_column_against_flat_labels_in_dygraph(loss):
    with dygraph.guard():
        column, flat = (dygraph.to_variable(np.ones(shape, "float32")) for shape in ((3, 1), 3))
        with pytest.raises(ShapeError, match="every row would be compared with every label"):
            loss()(column, flat)
        assert loss()(column, column).numpy() == 0


def test_a_gradient_that_was_never_appended():
    layers.fc(layers.data("x", [2]), 2)
    with pytest.raises(ArgumentError, match=r"(?s)no gradient 'fc_0.w_0@GRAD'.*minimize"):
        fluid.Executor(fluid.CPUPlace()).run(fetch_list=["fc_0.w_0@GRAD"])


def test_a_result_that_took_its_variables_name():
    executor, loss = fluid.Executor(fluid.CPUPlace()), layers.ones([1], "float32")
    (loss,) = executor.run(fetch_list=[loss])
    with pytest.raises(ArgumentTypeError, match="took its name"):
        executor.run(fetch_list=[loss])


@pytest.mark.parametrize("size", [2**62, 2**63 - 1])
def test_a_huge_size_is_refused_at_the_users_line(size):
    with pytest.raises(SizeError) as caught:
        fluid.Executor(fluid.CPUPlace()).run(fetch_list=layers.ones([size], "int64"))
    assert caught.value.site.filename == __file__
