"""What only a plan does: formulas, weights that are packed once, and fusion across a reshape."""

import numpy as np
import pytest

import lodflow as lf
from lodflow import fluid, nn, ops
from lodflow.fluid import layers
from lodflow_numpy.tuned import formulas, gemm


@pytest.fixture(autouse=True)
def on_tuned_kernels(monkeypatch):
    monkeypatch.setattr(formulas, "MIN_ELEMENTS", 1)
    with lf.use_backend("numpy"):
        yield


@pytest.fixture
def packings(monkeypatch):
    """A list that grows whenever a whole weight is packed."""
    calls, packed = [], gemm.packed
    monkeypatch.setattr(gemm, "packed", lambda *given: calls.append(1) or packed(*given))
    return calls


def ops_run_by(function, *inputs):
    with lf.profile(quiet=True) as found:
        lf.compile(function)(*inputs)
    return {op for op, *_ in found.rows()}


def cell(a, b, c):
    return ops.tanh(a * b - c) * ops.sigmoid(-a) + ops.relu(b) / ops.sqrt(abs(c) + 1) * 0.5


@pytest.mark.parametrize("width", [1, 17, 300])
@pytest.mark.parametrize("shape", [(5, 3, -1), (-1,), (5, 3, 1), (3, 1), (5, 1, -1), ()])
def test_a_formula_broadcasts(agree, data, width, shape):
    other = [width if size < 0 else size for size in shape]
    inputs = data.dense(5, 3, width), data.dense(*other), data.dense(5, 3, width)
    agree(cell, *inputs, compiled=True)


def test_a_formula_reads_views(agree, data):
    def gates(x, y):
        return ops.sigmoid(x[:, :33]) * x[:, 33:66] + ops.transpose(y, (1, 0)) * x[:, 66:67]

    agree(gates, data.dense(40, 67), data.dense(33, 40), compiled=True)


@pytest.mark.parametrize("seed", range(6))
def test_random_arithmetic_has_numpys_bits(agree, data, seed):
    rng = np.random.default_rng(seed)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1e38]
    inputs = [data.array(37, 19) for _ in range(12)]
    for x in inputs:
        x.flat[rng.choice(x.size, 7)] = special
    choices = rng.integers(1 << 16, size=(50, 3))

    def tangle(*values):
        values = list(values)
        for op, first, second in choices:
            a, b = values[-1 - first % 3], values[second % len(values)]
            values.append([a + b, a - b, a * b, a / b, -a, abs(a), a * a, ops.relu(a)][op % 8])
        return values[20], values[40], values[-1]

    agree(tangle, *map(lf.tensor, inputs), compiled=True, exact=True)


def test_ops_are_joined_unless_a_value_is_needed():
    x = np.ones((4, 40), np.float32)
    assert ops_run_by(lambda x: ops.tanh(x * x) + x, x) == {"multiply+tanh+add"}
    assert ops_run_by(lambda x: (y := x * x, y + x), x) == {"multiply", "add"}


def test_relu_joins_a_linear_layer_of_any_rank(agree, data):
    def layer(x, weight):
        return ops.relu(ops.linear(x, weight))

    inputs = data.dense(3, 7, 20), data.dense(20, 33)
    assert "linear+relu" in ops_run_by(lf.no_grad(layer), *inputs)
    agree(layer, *inputs, compiled=True)


@pytest.mark.parametrize("lead", [((3, 2), (3, 2)), ((3, 1), (1, 2)), ((0, 2), (1, 2))])
@pytest.mark.parametrize("sizes", [(1, 5, 16), (23, 300, 70), (7, 0, 9)])
def test_stacks_of_products(agree, data, lead, sizes):
    def product(a, b):
        return ops.matmul(ops.transpose(a, (0, 2, 1, 3)), b)

    (first, second), (rows, depth, columns) = lead, sizes
    agree(product, data.dense(first[0], rows, first[1], depth), data.dense(*second, depth, columns))


@pytest.mark.parametrize("compiled_update", [False, True])
@pytest.mark.parametrize("recurrent", [nn.GRU, nn.LSTM])
def test_weights_are_packed_once_and_again_when_they_change(packings, recurrent, compiled_update):
    first, last = recurrent(40, 270), nn.Linear(270, 401)
    parameters = [*first.parameters(), *last.parameters()]
    optimizer = lf.optim.SGD(parameters, 0.1)
    x = lf.tensor(np.random.default_rng(0).normal(size=(19, 40)).astype("f"), lengths=[12, 7])

    def train(x):
        optimizer.minimize(last(first(x)).sum())

    def check():
        with lf.no_grad():
            expected = last(first(x)).numpy()
        for _ in range(3):
            packings.clear()
            np.testing.assert_array_equal(infer(x).numpy(), expected)
        assert not packings

    infer = lf.no_grad(lf.compile(lambda x: last(first(x))))
    check()
    (lf.compile(train) if compiled_update else train)(x)
    check()
    for each in parameters:
        each.assign(each * 0.5)
    check()


def test_a_gate_and_its_product_are_one_kernel(agree):
    def gated(x):
        gate, value = ops.split(x, 2)
        return ops.silu(gate) * value, ops.silu(gate) * value.values[0]

    x = lf.tensor(np.random.default_rng(0).normal(0, 9, (7, 42)).astype("f"), lengths=[3, 4])
    agree(gated, x, compiled=True)
    assert {"silu+multiply", "silu"} <= ops_run_by(gated, x)


def test_a_large_weight_is_held_once(packings):
    layer = nn.Linear(400, 400)
    infer = lf.no_grad(lf.compile(layer))
    for rows in (40, 40, 40, 3, 3, 9):
        found = infer(ops.ones((rows, 400))).numpy()
        expected = layer.weight.numpy().sum(0) + layer.bias.numpy()
        np.testing.assert_allclose(found, [expected] * rows, 0, 1e-5)
    assert not packings


def test_fluid_inference_follows_training_and_set_and_the_scope():
    main, startup, scope, other = fluid.Program(), fluid.Program(), fluid.Scope(), fluid.Scope()
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        y = layers.fc(fluid.data("x", [None, 64]), 70, param_attr="w", bias_attr=False)
        test = main.clone(for_test=True)
        fluid.optimizer.SGD(0.1).minimize(layers.mean(y))
    exe, feed = fluid.Executor(fluid.CPUPlace()), {"x": np.ones((20, 64), np.float32)}

    def check(scope):
        expected = feed["x"] @ np.array(scope.find_var("w").get_tensor())
        for _ in range(3):
            np.testing.assert_allclose(exe.run(test, feed, [y], scope=scope)[0], expected, 0, 1e-4)

    for each in (scope, other):
        exe.run(startup, scope=each)
        check(each)
    for _ in range(2):
        exe.run(main, feed, scope=scope)
        check(scope)
    scope.find_var("w").get_tensor().set(np.ones((64, 70), np.float32), fluid.CPUPlace())
    check(scope)
    check(other)


def test_a_loop_packs_once_a_run_and_sees_a_refilled_feed(packings):
    program = lf.Program()
    with program:
        x, weight = program.input("x", [None, 40], lod_depth=1), program.input("w", [40, 40])
        start = ops.sequence_pool(x, "sum")
        _, result = ops.scan(lambda state, row: (new := ops.tanh(state @ weight), new), x, start)
    rng, executor = np.random.default_rng(0), lf.Executor()
    rows, w = rng.normal(size=(18, 40)).astype("f"), np.empty((40, 40), np.float32)
    feed = {"x": lf.tensor(rows, lengths=[6, 6, 6]), "w": lf.from_dlpack(w)}
    for _ in range(2):
        w[...] = rng.normal(size=w.shape) / 8
        expected = rows.reshape(3, 6, 40).sum(1)
        for _ in range(6):
            expected = np.tanh(expected @ w)
        packings.clear()
        np.testing.assert_allclose(executor.run(program, feed, result).numpy(), expected, 0, 1e-4)
        assert len(packings) == 1


def test_the_widened_copy_of_a_narrow_weight_follows_its_changes():
    layer, x = nn.GRU(4, 4, dtype="float16"), lf.tensor(np.ones((3, 4), "float16"), lengths=[3])
    run = lf.compile(lambda x: layer(x))
    with lf.no_grad():
        for _ in range(2):
            for _ in range(3):
                np.testing.assert_array_equal(run(x).numpy(), layer(x).numpy())
            for weight in layer.parameters():
                weight.assign(weight * 2)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("vocabulary", [2, 50])  # with 2, the ids are frequent
def test_pooled_embeddings_are_stepped_without_a_row_for_each_id(mode, vocabulary):
    rng, lengths = np.random.default_rng(0), [700, 0, 1, 1800]
    start, ids = rng.normal(size=(vocabulary, 21)), rng.integers(vocabulary, size=sum(lengths))
    layer, factors = nn.Embedding.from_weights(start), rng.normal(size=(4, 21))
    optimizer, expected = lf.optim.SGD(layer.parameters(), 0.5), start.copy()
    for row, at in zip(ids, np.repeat(range(4), lengths), strict=True):
        expected[row] -= 0.5 * factors[at] / (lengths[at] if mode == "mean" else 1)

    def step(ids):
        optimizer.minimize((ops.sequence_pool(layer(ids), mode) * factors).sum())

    assert "take+sgd_rows" in ops_run_by(step, lf.tensor(ids, lengths=lengths))
    np.testing.assert_allclose(layer.weight.numpy(), expected, 0, 1e-10)


def test_sparse_rows_that_are_taken_element_by_element():
    table, levels = nn.Parameter(np.zeros((5, 2))), lf.tensor(np.array([0.5, 1.0, 2.0]))
    optimizer = lf.optim.SGD([table], 1.0)
    step = lf.compile(
        lambda ids, codes: optimizer.apply_gradients([lf.SparseRows(ids, levels[codes], 5)])
    )
    step(np.array([4, 1]), np.array([[0, 1], [2, 2]]))
    assert table.tolist() == [[0, 0], [-2, -2], [0, 0], [0, 0], [-0.5, -1]]
