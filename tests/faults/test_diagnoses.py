"""Faults that no scenario covers: huge sizes, slow readers, and warnings about silent mistakes."""

import threading

import numpy as np
import pytest

import lodflow as lf
from lodflow import fluid, nn, ops
from lodflow.errors import ArgumentError, ArgumentTypeError, ShapeError, SizeError
from lodflow.fluid import dygraph, layers
from lodflow_datasets.notices import DataWarning
from lodflow_datasets.pipeline import workers

IDS = [0, 1]
HUGE_CALLS = {
    "zeros": lambda n: ops.zeros((n,)),
    "arange": ops.arange,
    "one_hot": lambda n: ops.one_hot(IDS, n),
    "compiled": lambda n: lf.compile(lambda ids: ops.one_hot(ids, n))(lf.tensor(IDS)),
    "sequence_pad": lambda n: ops.sequence_pad(lf.tensor([[1], [2, 3]]), length=n),
    "Embedding": lambda n: nn.Embedding(n, 2),
    "fluid": lambda n: fluid.Executor(fluid.CPUPlace()).run(fetch_list=layers.ones([n], "int64")),
}


@pytest.fixture(autouse=True)
def _fresh_programs():
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.scope_guard(fluid.Scope()), fluid.unique_name.guard():
        yield


@pytest.mark.parametrize("size", [2**62, 2**63 - 1])
@pytest.mark.parametrize("name", HUGE_CALLS)
def test_a_huge_size_is_refused_at_the_users_line(name, size):
    with pytest.raises(SizeError) as caught:
        HUGE_CALLS[name](size)
    assert caught.value.site.filename == __file__


def test_the_sizes_of_many_parts_are_not_a_shape():
    assert len(ops.split(ops.ones((400,)), [20] * 20)) == 20


def test_the_users_own_allocation_keeps_its_error():
    with pytest.raises(ValueError, match="too big") as caught:
        lf.compile(lambda x: np.zeros(2**62))(lf.tensor(IDS))
    assert type(caught.value) is ValueError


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


def test_minimizing_a_metric_warns():
    chances = layers.fc(layers.data("x", [2]), 2, act="softmax")
    accuracy = layers.accuracy(chances, layers.data("label", [1], dtype="int64"))
    with pytest.warns(UserWarning, match="Nothing will be trained"):
        fluid.optimizer.SGD(0.1).minimize(accuracy)


def test_binary_targets_may_mark_gaps_that_are_masked_later():
    losses = ops.binary_cross_entropy_with_logits([0.0, 0.0], [255.0, -1.0], reduction="none")
    np.testing.assert_allclose(losses.numpy(), np.log([2, 2]), rtol=1e-6)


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
