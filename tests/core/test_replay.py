"""A replayed call does what the ordinary path does, bit for bit, and keeps every error."""

import gc
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lodflow as lf
from lodflow import extend, fluid, nn, ops
from lodflow_conformance import case_checks, suite
from lodflow_conformance.comparison import as_tensor, in_precision
from lodflow_conformance.packed import rows_of
from lodflow_conformance.records import Case
from lodflow_core.debug import nan_check
from lodflow_core.dispatch import replay
from lodflow_core.ir import OPS


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """Set after how many calls a signature is replayed; at first, after one."""

    def set_to(calls):
        replay.cache.recipes.clear()
        replay.cache.counts.clear()
        monkeypatch.setattr(replay.cache, "patience", calls)

    set_to(1)
    return set_to


def bits(tensors):
    return [
        (type(x), x.dtype, x.shape, x.lod, x.requires_grad, x.numpy().tobytes()) for x in tensors
    ]


def with_and_without(patience, run):
    """What `run` gives without recipes, while they are made, and once they are there."""
    patience(10**9)
    expected = run()
    patience(1)
    assert run() == expected
    assert run() == expected


def sampled(case):
    marks = [pytest.mark.full] if zlib.crc32(case.name.encode()) % 16 else []
    return pytest.param(case, id=case.name, marks=marks)


@pytest.mark.parametrize("case", [sampled(x) for x in suite.records() if isinstance(x, Case)])
def test_every_op_on_batches_of_other_lengths(case, patience):
    def run():
        found = []
        for batch in case.batches[:4]:
            given = [in_precision(x, "float32") for x in case_checks._inputs(case, batch)[0]]
            inputs = [as_tensor(x, case.gradient and rows_of(x).dtype.kind == "f") for x in given]
            lf.seed(0)
            outputs = case_checks.flattened(case.call(*inputs))
            outputs = [y for y in outputs if isinstance(y, lf.Tensor)]
            found += bits(outputs)
            if terms := [ops.sin(y).sum().astype("float32") for y in outputs if y.requires_grad]:
                found += bits(lf.grad(sum(terms), [x for x in inputs if x.requires_grad]))
        return found

    with_and_without(patience, run)


def packed(lengths, width=3):
    rows = np.random.default_rng(sum(lengths)).normal(size=(sum(lengths), width))
    return lf.tensor(rows, "float32", lengths=lengths, requires_grad=True)


def test_one_recipe_serves_all_lengths():
    layer = nn.Linear(3, 3)

    def step(lengths):
        x = packed(lengths)
        pooled = ops.sequence_pool(ops.tanh(x @ layer.weight) * x, "mean")
        return pooled, lf.grad(pooled.sum(), layer.weight)

    step([2, 3]), step([2, 3])
    known = len(replay.cache.recipes)
    for lengths in [4, 3], [0, 1], [300, 9]:
        pooled, _ = step(lengths)
        assert pooled.node.origin is not None
    assert len(replay.cache.recipes) == known


def test_training_gives_the_same_bits(patience):
    def run():
        lf.seed(0)
        table, gru, norm, out = nn.Embedding(9, 4), nn.GRU(4, 4), nn.LayerNorm(4), nn.Linear(4, 1)
        parameters = [x for layer in (table, gru, norm, out) for x in layer.parameters()]
        optimizer = lf.optim.Adam(parameters, clip_norm=1)
        for step in range(4):
            x = table(lf.tensor([[1, 2] * step, [3], [step, 8, 0]]))
            x = norm(x + ops.dropout(gru(x), 0.2))
            first, second = ops.split(x, 2)
            x = ops.concat([first * ops.sigmoid(second), second], 1) + x
            optimizer.minimize((ops.sequence_softmax(out(x)) * x).mean())
        return bits(parameters)

    with_and_without(patience, run)


def test_errors_keep_their_words_and_line(patience):
    table = nn.Embedding(4, 2)

    def run():
        found = []
        for good, bad, call in (
            ([1, 2], [2, 1], lambda lengths: packed([1, 2]) + packed(lengths)),
            (3, 4, lambda id_: table(lf.tensor([[0], [id_]]))),
            ([3], [1, 2], lambda lengths: ops.cumsum(packed(lengths), 0)),
        ):
            call(good)
            with pytest.raises(lf.LodflowError) as caught:
                call(bad)
            assert all(entry.path.name == "test_replay.py" for entry in caught.traceback)
            found.append(str(caught.value))
        return found

    with_and_without(patience, run)


def test_variables_are_copied_checked_and_not_kept_alive():
    weight = nn.Parameter(np.ones((2, 2), "float32"))
    for _ in range(3):
        weight.assign(np.ones((2, 2)))
        row, loss = weight[0], (weight * weight).sum()
        lf.optim.SGD([weight], 1).apply_gradients([np.ones((2, 2))])
        assert row.tolist() == [1, 1]
        with pytest.raises(lf.errors.GradientError, match=r"(?s)has changed.*weight \* weight"):
            lf.grad(loss, weight)
    array = weakref.ref(weight.storage)
    del weight, row, loss
    gc.collect()
    assert array() is None


def test_equal_numbers_of_other_kinds_are_told_apart():
    x, ids = lf.tensor([1.0]), lf.tensor([1])
    for _ in range(3):
        assert [(1 / (x * zero)).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]
        assert [str((ids * one).dtype) for one in (1, 1.0)] == ["int64", "float32"]
        assert not np.shares_memory(ops.zeros(1).storage, ops.zeros(1).storage)


def test_a_gradient_stays_cut():
    x = lf.tensor([1.0], requires_grad=True)
    for _ in range(3):
        with pytest.raises(lf.errors.GradientError, match="second derivatives"):
            lf.grad((lf.grad((x * x).sum(), x) * 2.0 * x).sum(), x)


def test_the_profiler_and_the_nan_check_see_every_op():
    x = lf.tensor([0.0], requires_grad=True)
    for _ in range(3):
        root = ops.sqrt(x)
        lf.grad(root * 0.0, x), x / x
    loss = root * 0.0
    with lf.profile(quiet=True) as profile:
        lf.grad(ops.sqrt(x), x)
    assert {"sqrt", "divide"} <= {row[0] for row in profile.rows()}
    nan_check.switch(True)
    for call in (lambda: x / x, lambda: lf.grad(loss, x)):
        with pytest.raises(lf.errors.NonFiniteError):
            call()


def test_a_kernel_that_is_added_later_is_used(monkeypatch, patience):
    x = lf.tensor([1.0])
    ops.sin(x), ops.sin(x)
    monkeypatch.setattr(OPS["sin"], "kernels", {})
    extend.kernel(OPS["sin"], "numpy")(lambda x: x + 1)
    assert ops.sin(x).item() == 2
    patience(1)


def test_the_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(replay, "MAX_SIGNATURES", 8)
    for size in range(100):
        assert (lf.tensor(np.ones(size)) + 1).sum().item() == 2 * size
        assert max(len(replay.cache.recipes), len(replay.cache.counts)) <= 8


def test_many_threads():
    def slope(at):
        x = lf.tensor(np.full(at % 3 + 1, float(at)), requires_grad=True)
        return lf.grad((x * x).sum(), x).tolist()[0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(slope, range(200))) == list(range(0, 400, 2))


def test_dygraph_gives_the_same_values_gradients_and_names(patience):
    layers, to_variable = fluid.layers, fluid.dygraph.to_variable

    def run():
        lf.seed(0)
        found = []
        with fluid.dygraph.guard(), fluid.unique_name.guard():
            linear, norm = fluid.dygraph.Linear(4, 4, act="relu"), fluid.dygraph.LayerNorm(4)
            tables = [fluid.dygraph.Embedding([5, 4], is_sparse=True) for _ in range(2)]
            parameters = [x for each in (linear, norm, *tables) for x in each.parameters()]
            optimizer = fluid.optimizer.Adam(parameter_list=parameters)
            for step in range(6):
                (linear.eval if step == 4 else linear.train)()
                linear.bias.stop_gradient = step == 3
                ids = to_variable(np.array([step % 5, 1]))
                x = norm(linear(tables[0](ids) + layers.dropout(tables[step % 2](ids), 0.3)))
                first, second = layers.split(x, 2)
                second.stop_gradient = step == 2
                flag = layers.zeros([1], "bool")
                layers.less_than(first[0, 0], second[0, 0], cond=flag)
                loss = layers.reduce_mean(layers.concat([1 - first, layers.tanh(second)]) ** 2)
                found += loss.numpy().tobytes(), loss.stop_gradient, bool(flag)
                if step != 4:
                    loss.backward()
                    found += first.gradient().tobytes(), type(tables[step % 2].weight.gradient())
                    optimizer.minimize(loss)
                    optimizer.clear_gradients()
            names = [fluid.unique_name.generate(key) for key in ("tanh", "split", "concat")]
            return found, names, [x.numpy().tobytes() for x in parameters]

    with_and_without(patience, run)


def test_a_result_that_its_layer_stops_passes_no_gradient():
    with fluid.dygraph.guard():
        for _ in range(3):
            x = fluid.dygraph.to_variable(np.array([[1, 2]], "float32"))
            x.stop_gradient = False
            largest, _ = fluid.layers.topk(x, 1)
            (fluid.layers.reduce_sum(x) + largest).backward()
            assert x.gradient().tolist() == [[1, 1]]
