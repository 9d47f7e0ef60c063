"""Fluid programs on the CUDA backend."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import lodflow as lf
from lodflow import fluid
from lodflow.errors import BackendError, IndexRangeError
from lodflow_core.plugins import discovery as plugins

recorded = runpy.run_path(str(Path(__file__).parents[1] / "fluid" / "test_cases.py"))


@pytest.mark.parametrize("name", recorded["sampled"](20))
def test_recorded_case(cuda, name):
    if name == "dygraph_variables/shared_memory":
        pytest.skip("a variable on a GPU cannot share its NumPy array's memory, in Fluid either")
    with lf.use_backend(cuda):
        recorded["check"](name)


@pytest.fixture
def no_backend_chosen(monkeypatch):
    monkeypatch.setattr(plugins, "is_backend_chosen", lambda: False)


def classifier(place):
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        words = fluid.layers.data("words", [1], dtype="int64", lod_level=1)
        gates = fluid.layers.fc(fluid.layers.embedding(words, [9, 4], is_sparse=True), 6)
        loss = fluid.layers.mean(fluid.layers.dynamic_gru(gates, 2))
        fluid.optimizer.Adam(0.1).minimize(loss)
    executor = fluid.Executor(place)
    executor.run(startup, scope=scope)

    def step(words):
        return executor.run(main, {"words": words}, [loss], scope=scope)[0].item()

    return step, lambda: np.array(scope.find_var("embedding_0.w_0").get_tensor())


def test_a_step_at_a_cuda_place_waits_once_on_that_gpu(emulation, no_backend_chosen):
    first, second = (emulation.open(spec).device for spec in ("cupy:0", "cupy:1"))
    step, table = classifier(fluid.CUDAPlace(1))
    loss = step([[1, 2], [3]])
    waits = first.waits, second.waits
    assert step([[1, 2], [3]]) < loss
    assert (first.waits, second.waits) == (waits[0], waits[1] + 1)
    before = table()
    with pytest.raises(IndexRangeError, match=r"(?s)id 9 is outside.*layers\.embedding"):
        step([[1, 9]])
    np.testing.assert_array_equal(table(), before)


def test_places_follow_the_gpus(emulation, no_backend_chosen):
    assert fluid.is_compiled_with_cuda()
    assert [place.get_device_id() for place in fluid.cuda_places()] == [0, 1]
    with pytest.raises(BackendError, match="there is no GPU '2'"):
        classifier(fluid.CUDAPlace(2))
