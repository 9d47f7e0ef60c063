"""Costs must grow in proportion to a program's length. They are counted, never timed."""

import cProfile
import math
import pickle
import pstats
import random
import tracemalloc

import numpy as np
import pytest

import lodflow as lf
from lodflow import fluid, nn, ops, optim
from lodflow.fluid import layers
from lodflow_core.control.persistent_map import PersistentMap
from lodflow_core.plugins.kernels import Backend, Kernel

MODES = pytest.mark.parametrize("mode", [lambda f: f, lf.compile], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def _plain_kernels():
    with lf.use_backend("numpy", kernels=["plain"]):
        yield


def tracked(*shape, **options):
    values = np.sin(np.arange(math.prod(shape), dtype="float64")).reshape(shape)
    return lf.tensor(values, dtype="float64", requires_grad=True, **options)


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def calls(run):
    profile = cProfile.Profile()
    profile.runcall(run)
    return pstats.Stats(profile).total_calls


def elements_written(run):
    """The sum of the sizes of all kernels' outputs, but for views."""
    plain, sizes = lf.get_backend(), []

    def counted(kernel):
        def call(*inputs, **attrs):
            output = kernel.run(*inputs, **attrs)
            is_view = any(np.may_share_memory(output, x) for x in inputs if hasattr(x, "base"))
            sizes.append(0 if is_view else np.size(output))
            return output

        return Kernel(call, kernel.accepts)

    table = {name: [*map(counted, kernels)] for name, kernels in plain.table.items()}
    with lf.use_backend(Backend("numpy", plain.device, ("counted",), table, [])):
        run()
    return sum(sizes)


def assert_linear(count, make, steps):
    make(4)()
    small, large = count(make(steps)), count(make(4 * steps))
    assert large < 6 * small, (small, large)


def test_every_version_of_an_index_map_is_a_dict_that_was_copied():
    rng, versions = random.Random(0), [(PersistentMap(), {})]
    for step in range(600):
        (ours, theirs), (other, others) = rng.choices(versions[-30:], k=2)
        index = rng.randrange(rng.choice([4, 40, 2000, 10**12]))
        if step % 7 == 0:
            total = {at: theirs.get(at, 0) + others.get(at, 0) for at in {*theirs, *others}}
            versions.append((ours.merged(other, int.__add__), total))
        elif step % 7 == 1:
            index = rng.choice([index, *theirs])
            versions.append(
                (ours.put(index, None), {k: theirs[k] for k in theirs.keys() - {index}})
            )
        else:
            versions.append((ours.put(index, step % 3), {**theirs, index: step % 3}))
    for ours, theirs in versions:
        assert list(ours.items()) == sorted(theirs.items())
        assert all(ours.get(at) == theirs.get(at) for at in [-1, *range(40), *theirs, 2**70])


def collected(steps, x):
    def body(state):
        step, array = state
        return step + 1, array.append(ops.tanh(array[-1] + array[0]))

    return ops.while_loop(lambda state: state[0] < steps, body, (0, ops.TensorArray([x])))[1]


@MODES
@pytest.mark.parametrize("count", [peak_bytes, calls])
def test_the_gradient_of_a_loop_that_fills_an_array(mode, count):
    def make(steps):
        run, x = mode(lambda x: lf.grad(collected(steps, x).stack().sum(), x)), tracked(2)
        run(x)
        return lambda: run(x)

    assert_linear(count, make, 60)


def test_a_write_copies_no_more_in_a_long_array():
    x = lf.tensor([1.0])
    short, long = (ops.TensorArray([x] * length) for length in (100, 10_000))
    assert peak_bytes(lambda: long.append(x)) < 2 * peak_bytes(lambda: short.append(x))


@pytest.mark.parametrize("interpret", ["always", "never"])
def test_the_gradient_of_a_fluid_loop_that_fills_an_array(interpret, monkeypatch):
    monkeypatch.setenv("LODFLOW_FLUID_INTERPRET", interpret)

    def make(steps):
        main, executor = fluid.Program(), fluid.Executor(fluid.CPUPlace())
        with fluid.program_guard(main, fluid.Program()):
            x = fluid.data("x", [1, 2])
            x.stop_gradient = False
            step, limit = (layers.fill_constant([1], "int64", n) for n in (0, steps))
            array, again = layers.array_write(x, step), layers.less_than(step, limit)
            with layers.While(again).block():
                y = layers.array_read(array, step) + x
                layers.array_write(y, layers.increment(step), array)
                layers.less_than(step, limit, cond=again)
            loss = layers.reduce_sum(layers.tensor_array_to_tensor(array, axis=0)[0])
            wanted = fluid.gradients(loss, x)

        def run():
            (found,) = executor.run(main, {"x": np.ones((1, 2), "float32")}, wanted)
            assert found.tolist() == [[(steps + 1) * (steps + 2) / 2] * 2]

        run()
        return run

    assert_linear(peak_bytes, make, 80)


def test_an_array_that_was_pickled_can_be_written():
    array = pickle.loads(pickle.dumps(ops.TensorArray([[1.0]]).write(2, [3.0])))
    assert array.write(1, [2.0]).concat().tolist() == [1, 2, 3]


def while_over(steps, item):
    def body(state):
        return state[0] + 1, state[1] + item(state[0]).sum()

    start = 0, ops.zeros((), "float64")
    return ops.while_loop(lambda state: state[0] < steps, body, start)[1]


def for_over(steps, item):
    return sum(item(step).sum() for step in range(steps))


PICKS = {
    "row": lambda x, step: x[step] ** 2,
    "two_rows": lambda x, step: x[step] * x[step - 1],
    "lookup": lambda x, step: ops.gather(x, ops.arange(1) + step) ** 2,
}


@MODES
@pytest.mark.parametrize("loop", [while_over, for_over])
@pytest.mark.parametrize("pick", [*PICKS, "column"])
def test_the_gradient_of_a_loop_that_picks_rows(mode, loop, pick):
    def loss(x, steps):
        if pick == "column":
            turned = x.transpose()
            return loop(steps, lambda step: turned[:, step] ** 2)
        return loop(steps, lambda step: PICKS[pick](x, step))

    def make(steps):
        x = tracked(steps, 8)
        values = x.numpy()
        neighbours = np.roll(values, 1, 0) + np.roll(values, -1, 0)

        def run():
            found = mode(lambda x: lf.grad(loss(x, steps), x))(x).numpy()
            np.testing.assert_allclose(found, neighbours if pick == "two_rows" else 2 * values)

        return run

    assert_linear(elements_written, make, 40)


@MODES
def test_the_gradient_of_a_long_scan(mode):
    def make(steps):
        def gradient(x):
            start = ops.zeros((x.lod.count(), 8), "float64")
            return lf.grad(ops.scan(lambda s, row: (s + row, s + row), x, start)[0].sum(), x)

        def run():
            found = mode(gradient)(tracked(steps, 8, lengths=[steps])).numpy()
            assert found[:, 0].tolist() == list(range(steps, 0, -1))

        return run

    assert_linear(elements_written, make, 40)


def test_a_scan_may_use_one_weight_a_thousand_times_a_step():
    weight = nn.Parameter(np.eye(2, dtype="float32"))

    def step(state, row):
        for _ in range(1000):
            state = state @ weight
        return state, None

    def gradient(x):
        return lf.grad(ops.scan(step, x, ops.ones((x.lod.count(), 2)))[1].sum(), weight)

    program = lf.Program()
    with program:
        assert gradient(program.input("x", [None, 2], lod_depth=1)).shape == (2, 2)


def chain_of_views(steps):
    def function(x):
        y = x
        for _ in range(steps):
            y = y.transpose()
        return y @ x

    return lambda: lf.compile(function)(tracked(2, 2))


def many_parameters(steps):
    def run():
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(1 + steps // 10)))
        optimizer = optim.Adam(model.parameters(), clip_norm=1.0)
        lf.compile(lambda x: optimizer.minimize(model(x).sum()))(np.ones((1, 2), "float32"))

    return run


def reads_of_a_known_array(steps):
    def function(x, at):
        array = ops.TensorArray([x] * (steps // 4))
        return [array[at] for _ in range(steps // 4)]

    return lambda: lf.compile(function)(tracked(2), lf.tensor(0))


@pytest.mark.parametrize("count", [peak_bytes, calls])
@pytest.mark.parametrize("make", [chain_of_views, many_parameters, reads_of_a_known_array])
def test_tracing_and_planning(make, count):
    assert_linear(count, make, 150)


def test_folding_keeps_no_constants_between_the_ends_of_a_chain():
    def function(x):
        y = ops.zeros(50_000)
        for _ in range(200):
            y = y + 1
        return x + y

    assert peak_bytes(lambda: lf.compile(function)(lf.tensor(0.0))) < 20 * 4 * 50_000


def test_xla_compiles_no_concat_of_all_the_steps():
    pytest.importorskip("jax")
    with lf.use_backend("jax"):
        items = [lf.tensor([step]) for step in range(64 * 3)]
        assert ops.TensorArray(items).concat().tolist() == list(range(64 * 3))
        before = len(lf.compilations())
        assert ops.TensorArray(items[:64]).concat().tolist() == list(range(64))
        assert len(lf.compilations()) == before
