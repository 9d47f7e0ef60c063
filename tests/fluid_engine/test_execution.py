"""Executor.run: feeds, state, cached plans, and what a failure tells and leaves behind."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, fluid
from lodflow.fluid import layers
from lodflow_fluid.execution import requests


@pytest.fixture
def exe():
    return fluid.Executor(fluid.CPUPlace())


@pytest.fixture
def plans(monkeypatch):
    """The feeds' layouts of each plan that is made."""
    made, original = [], requests.Planned.__init__

    def counting(self, request, backend, feeds, states):
        made.append(feeds)
        original(self, request, backend, feeds, states)

    monkeypatch.setattr(requests.Planned, "__init__", counting)
    return made


def start(exe):
    exe.run(fluid.default_startup_program())


def holder(name):
    return fluid.global_scope().find_var(name).get_tensor()


def state():
    scope = fluid.global_scope()
    return {name: np.array(holder(name)).tolist() for name in scope.local_var_names()}


def regression(exe):
    x = fluid.data("x", [None, 3])
    loss = layers.mean(layers.square(layers.fc(x, 2) - 1))
    fluid.optimizer.SGD(0.01).minimize(loss)
    start(exe)
    return loss


def rows(count, seed=0):
    return np.random.default_rng(seed).random((count, 3), "float32")


@pytest.mark.parametrize(
    ("shape", "dtype", "levels", "given", "values", "lod"),
    [
        ([-1, 2], "int32", 0, [[1, 2], [3, 4]], [[1, 2], [3, 4]], []),
        ([-1, 1], "int64", 0, [5, 6], [[5], [6]], []),
        ([1], "float32", 0, 2, [2.0], []),
        ([1], "float32", 0, np.float64(2), [2.0], []),
        ([-1, 1], "int64", 1, [[1, 2], [], [3]], [[1], [2], [3]], [[0, 2, 2, 3]]),
        ([-1, 1], "int64", 1, [[1, 2], [3, 4]], [[1], [2], [3], [4]], [[0, 2, 4]]),
        ([-1], "int64", 2, [[[1], [2, 3]], [[4]]], [1, 2, 3, 4], [[0, 2, 3], [0, 1, 3, 4]]),
        ([-1, 2], "float32", 1, [[[1, 2]], [[3, 4]]], [[1, 2], [3, 4]], [[0, 1, 2]]),
        ([-1, 1], "float32", 1, [np.ones((1, 1)), np.zeros((2, 1))], [[1], [0], [0]], [[0, 1, 3]]),
        ([-1, 2], "float32", 1, [], [], [[0]]),
        ([-1, 2], "float32", 1, [[], []], [], [[0, 0, 0]]),
        ([-1], "int64", 1, lf.tensor([[1], [2, 3]]), [1, 2, 3], [[0, 1, 3]]),
        ([-1], "float32", 0, np.arange(2.0), [0, 1], []),
        ([-1], "int64", 0, np.arange(2, dtype=">u4"), [0, 1], []),
    ],
)
def test_feeds_take_the_declared_form(exe, shape, dtype, levels, given, values, lod):
    x = fluid.data("x", shape, dtype, levels)
    (result,) = exe.run(feed={"x": given}, fetch_list=[x], return_numpy=False)
    assert (np.array(result).tolist(), result.lod()) == (values, lod)
    assert np.array(result).dtype == dtype
    assert len(result.shape()) == len(shape)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "it is None"),
        ("words", "it is a str"),
        ([["a", "b"]], "holds 'a'"),
        ([[1.5, 2]], "1.5 cannot be held as int64"),
        (np.zeros((2, 3), "int64"), r"shape \(-1, 2\), but its feed has \(2, 3\)"),
        (fluid.LoDTensor(), "holds no values"),
    ],
)
def test_a_bad_feed_is_named(exe, given, message):
    ids = fluid.data("ids", [None, 2], "int64")
    with pytest.raises(errors.FeedError, match=f"'ids'.*{message}"):
        exe.run(feed={"ids": given}, fetch_list=[ids + 1])


def test_layers_data_is_converted_only_if_an_op_needs_it(exe):
    x = layers.data("x", [3])
    doubled, mapped = x * 2, layers.fc(x, 2)
    start(exe)
    feed = {"x": np.ones((1, 3))}
    assert exe.run(feed=feed, fetch_list=[doubled])[0].dtype == np.float64
    assert exe.run(feed=feed, fetch_list=[mapped])[0].dtype == np.float32


def test_an_op_that_cannot_go_on_names_the_feed_that_differs(exe):
    other = layers.data("other", [2])
    out = layers.fc(layers.tanh(layers.data("wide", [3])), 2)
    start(exe)
    feed = {"wide": np.ones((4, 5), "float32"), "other": np.ones((4, 7), "float32")}
    with pytest.raises(errors.ShapeError, match=r"'wide' is declared .*\(4, 5\)") as caught:
        exe.run(feed=feed, fetch_list=[out, other])
    assert "'other'" not in str(caught.value)
    assert "out = layers.fc(" in str(caught.value)


def test_a_misspelt_feed_is_pointed_out(exe):
    x = fluid.data("pixels", [None, 3])
    with pytest.raises(errors.FeedError, match=r"(?s)'pixels' was not fed.*has 'pixel'"):
        exe.run(feed={"pixel": rows(1)}, fetch_list=[x * 2])


def test_state_of_another_model_is_named(exe):
    loss = regression(exe)
    holder("fc_0.w_0").set(np.ones((5, 2), "float32"))
    with pytest.raises(errors.ShapeError, match=r"'fc_0.w_0' is declared as float32 \(3, 2\)"):
        exe.run(feed={"x": rows(2)}, fetch_list=[loss])


def test_a_startup_run_in_another_scope_is_told_apart(exe):
    loss = regression(exe)
    with pytest.raises(errors.TraceError, match="in this scope"):
        exe.run(feed={"x": rows(2)}, fetch_list=[loss], scope=fluid.Scope())


def test_a_failed_run_changes_no_state(exe, either_way):
    ids, late = fluid.data("ids", [None, 1], "int64"), fluid.data("late", [None], "int64")
    hidden = layers.dropout(layers.batch_norm(layers.embedding(ids, [4, 3])), 0.5)
    fluid.optimizer.Adam(layers.noam_decay(3, 2)).minimize(layers.mean(layers.square(hidden)))
    picked = layers.gather(hidden, late)  # after the updates
    start(exe)
    before, key = state(), lf.ops.random_uniform([2]).tolist()
    lf.seed(7)
    expected = lf.ops.random_uniform([2]).tolist()
    lf.seed(7)
    with pytest.raises(errors.IndexRangeError):
        exe.run(feed={"ids": [[0], [3]], "late": [9]}, fetch_list=[picked])
    assert state() == before
    assert lf.ops.random_uniform([2]).tolist() == expected != key
    exe.run(feed={"ids": [[0], [3]], "late": [1]}, fetch_list=[picked])
    assert state() != before


def test_refusing_a_numpy_fetch_comes_before_any_update(exe, either_way):
    x = fluid.data("x", [None, 3], lod_level=1)
    out = layers.fc(x, 2)
    fluid.optimizer.SGD(0.1).minimize(layers.mean(out))
    start(exe)
    before = state()
    with pytest.raises(errors.LoDError, match="return_numpy=False"):
        exe.run(feed={"x": [rows(2)]}, fetch_list=[out])
    assert state() == before


def test_results_and_state_never_share_memory_with_the_caller(exe, either_way):
    loss = regression(exe)
    kept = layers.create_global_var([2, 3], 0, "float32", persistable=True, name="kept")
    layers.assign(fluid.default_main_program().global_block().var("x"), kept)
    constant = layers.ones([2], "float32")
    start(exe)
    x, weight = rows(2), holder("fc_0.w_0").tensor()
    first_weight = weight.numpy()
    fetched = exe.run(feed={"x": x}, fetch_list=["x", "fc_0.w_0", loss], return_numpy=False)
    values = [np.array(each) for each in fetched]
    x[:] = -1
    np.testing.assert_array_equal(holder("kept"), rows(2))
    exe.run(feed={"x": x}, fetch_list=[constant])[0][:] = 5
    assert exe.run(feed={"x": x}, fetch_list=[constant])[0].tolist() == [1, 1]
    for each, value in zip(fetched, values, strict=True):
        np.testing.assert_array_equal(each, value)
    np.testing.assert_array_equal(weight, first_weight)


def test_an_optimizer_updates_in_place(exe):
    if lf.get_backend().kernel_sets[0] != "numba":
        pytest.skip("only the tuned CPU kernels promise this")
    vectors = layers.embedding(fluid.data("ids", [None, 1], "int64"), [500, 8], is_sparse=True)
    fluid.optimizer.Adam(0.1).minimize(layers.mean(vectors))
    start(exe)
    exe.run(feed={"ids": [[1]]})
    memory = holder("embedding_0.w_0")._data
    before = memory.copy()
    exe.run(feed={"ids": [[2]]})
    assert np.shares_memory(holder("embedding_0.w_0")._data, memory)
    assert not np.array_equal(memory, before)


def test_one_plan_serves_every_batch_size_and_scope(exe, plans):
    loss = regression(exe)
    fluid.default_main_program().global_block().var("fc_0.tmp_1").persistable = True
    for count in (1, 4, 2):
        with fluid.scope_guard(fluid.Scope()):
            start(exe)
            for extra in (0, 1):
                exe.run(feed={"x": rows(count + extra)}, fetch_list=[loss])
            assert holder("fc_0.tmp_1").shape() == [count + 1, 2]
    assert len(plans) == 2  # the startup program's too


def test_a_plan_for_one_shape_gives_the_same_numbers(exe, plans, monkeypatch):
    loss, losses = regression(exe), []
    for runs_before_fixing in (100, 2):
        monkeypatch.setattr(requests, "_RUNS_BEFORE_FIXING", runs_before_fixing)
        program = fluid.default_main_program().clone()
        lf.seed(0)
        start(exe)
        feeds = [{"x": rows(count, at)} for at, count in enumerate([4, 4, 4, 4, 2, 4])]
        losses.append([exe.run(program, feed, [loss])[0].item() for feed in feeds])
    assert losses[0] == losses[1]
    assert lf.get_backend().device.compiles or plans[-1][0].shape == (4, 3)


def test_threads_share_a_program_and_a_scope(exe):
    out = layers.fc(fluid.data("x", [None, 3]), 2, bias_attr=False)
    start(exe)
    weight, scope, found = np.array(holder("fc_0.w_0")), fluid.global_scope(), {}

    def serve(count):
        for _ in range(20):
            (found[count],) = exe.run(feed={"x": rows(count)}, fetch_list=[out], scope=scope)

    threads = [threading.Thread(target=serve, args=(count,)) for count in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for count in (1, 2, 3):
        np.testing.assert_allclose(found[count], rows(count) @ weight, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"program": "main"}, TypeError, "not a Program"),
        ({"feed": [1, 2]}, TypeError, "not a dict or a list of dicts"),
        ({"feed": [{}, {}]}, ValueError, "2 dicts, for a program that runs on 1 place"),
        ({"feed": {3: 1}}, ValueError, "not a name"),
        ({"fetch_list": [None]}, TypeError, "fetch_list is None"),
        ({"fetch_list": ["nothing"]}, ValueError, "no variable named 'nothing'"),
        ({"scope": fluid.Scope}, TypeError, "not a scope"),
    ],
)
def test_wrong_arguments(exe, arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        exe.run(**arguments)
    assert isinstance(caught.value, fluid.core.EnforceNotMet)


def test_a_closed_executor_refuses_to_run(exe):
    exe.close()
    with pytest.raises(errors.TraceError, match="closed"):
        exe.run()


def test_replicas_train_as_one_batch_does(exe, monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    loss = regression(exe)
    first = np.array(holder("fc_0.w_0"))
    (whole,) = exe.run(feed={"x": rows(4)}, fetch_list=[loss])
    expected = np.array(holder("fc_0.w_0"))
    holder("fc_0.w_0").set(first)
    holder("fc_0.b_0").set(np.zeros(2, "float32"))
    parallel = fluid.ParallelExecutor(use_cuda=False, loss_name=loss.name)
    (halves,) = parallel.run([loss.name], {"x": rows(4)})
    assert parallel.device_count == len(halves) == 2
    np.testing.assert_allclose(halves.mean(), whole, rtol=1e-5)
    np.testing.assert_allclose(holder("fc_0.w_0"), expected, rtol=1e-5)


def test_a_strategy_refuses_what_it_cannot_honour(exe):
    strategy = fluid.BuildStrategy()
    with pytest.raises(AttributeError, match="fuse_everything"):
        strategy.fuse_everything = True
    strategy.num_trainers = 2
    with pytest.raises(errors.UnsupportedError, match="2 trainers"):
        exe.run(fluid.CompiledProgram(fluid.Program(), strategy))


def test_a_chosen_backend_stands_in_for_a_gpu():
    with lf.use_backend("numpy"):
        (result,) = fluid.Executor(fluid.CUDAPlace(1)).run(fetch_list=[layers.ones([2], "int32")])
        assert not fluid.is_compiled_with_cuda()
        assert fluid.core.get_cuda_device_count() == len(fluid.cuda_places()) == 1
    assert result.tolist() == [1, 1]


def test_a_tensor_takes_uint16_as_the_bits_of_float16():
    half, tensor = np.array([[0.42, -3.0]], "float16"), fluid.LoDTensor()
    tensor.set(half.view(np.uint16), fluid.CPUPlace())
    np.testing.assert_array_equal(np.array(tensor), half, strict=True)


def in_threads(*jobs):
    """Run the jobs at once, switching between them as often as Python can."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            return [each.result() for each in [pool.submit(job) for job in jobs]]
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("grows", [False, True], ids=["in place", "replaced"])
def test_threads_lose_no_updates_across_two_programs(exe, either_way, grows):
    def counting():
        with fluid.program_guard(program := fluid.Program()):
            total = program.global_block().create_var(
                name="total", shape=[-1 if grows else 1], dtype="float32", persistable=True
            )
            one = layers.ones([1], "float32")
            layers.assign(layers.concat([total, one]) if grows else total + one, total)
        return lambda: [exe.run(program) for _ in range(100)]

    fluid.global_scope().var("total").get_tensor().set(np.zeros(1, "float32"))
    first, second = counting(), counting()
    in_threads(first, first, second, second)
    assert np.array(holder("total")).sum() == 400


def test_threads_repeat_no_random_numbers_across_two_programs(exe, either_way):
    def drawing():
        with fluid.program_guard(program := fluid.Program()):
            drawn = layers.uniform_random([4])
        return lambda: [exe.run(program, fetch_list=[drawn])[0].tobytes() for _ in range(100)]

    first, second = drawing(), drawing()
    assert len({x for each in in_threads(first, first, second, second) for x in each}) == 400


def test_a_run_that_waits_for_its_reader_holds_up_no_other(exe):
    reader = layers.py_reader(1, [[-1, 3]], ["float32"])
    fluid.optimizer.SGD(0.1).minimize(layers.mean(layers.fc(layers.read_file(reader), 1)))
    start(exe)
    with fluid.program_guard(source := fluid.Program()):
        drawn = layers.uniform_random([2, 3])

    def batches():
        for _ in range(5):
            yield exe.run(source, fetch_list=[drawn])

    reader.decorate_tensor_provider(batches)
    reader.start()
    before = state()
    for _ in range(5):
        exe.run()
    reader.reset()
    assert state() != before
