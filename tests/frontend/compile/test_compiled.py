from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops


@pytest.fixture(params=["numpy", "jax"], autouse=True)
def backend(request):
    with lf.use_backend(request.param):
        yield


def test_one_trace_serves_every_batch_size_and_lod():
    pool = lf.compile(lambda x: ops.sequence_pool(x, "sum") / x.shape[0])
    for lists in ([[1, 2], [3]], [[4]], [[], [1, 1, 1, 1], [2]]):
        rows = sum(map(len, lists))
        np.testing.assert_allclose(pool(lists), [sum(each) / rows for each in lists], rtol=1e-6)
    assert pool.trace_count == 1


def test_a_later_axis_that_changes_is_traced_once_more_and_then_varies():
    mean = lf.compile(lambda x: x.mean(1))
    for width in (2, 3, 9, 20):
        x = np.arange(2.0 * width).reshape(2, width)
        np.testing.assert_allclose(mean(x), x.mean(1))
    assert mean.trace_count == 2


def test_code_that_needs_a_fixed_axis_is_traced_for_each_size():
    total = lf.compile(lambda x: sum(x[:, at] for at in range(x.shape[1])))
    assert [total(np.ones((1, width))).item() for width in (2, 3, 2)] == [2, 3, 2]
    assert total.trace_count == 2


def test_python_arguments_are_fixed_by_value_and_type():
    scale = lf.compile(lambda x, by: x * by)
    assert [scale([2], by).dtype.name for by in (1, 1.0, 1)] == ["int64", "float32", "int64"]
    assert scale.trace_count == 2


@pytest.mark.parametrize(
    "peek", [lambda x: 1 if x.sum() > 0 else 0, lambda x: x.numpy(), lambda x: x.lod.lengths()]
)
def test_reading_a_value_while_tracing_says_what_to_do(peek):
    with pytest.raises(errors.TraceError, match=r"being traced(.|\n)*test_compiled.py:"):
        lf.compile(peek)([[1, 2]])


def test_a_leaked_value_names_the_line_that_made_it():
    leaked = []
    lf.compile(lambda x: leaked.append(x * 2))([1.0])
    with pytest.raises(errors.TraceError, match=r"made at test_compiled.py:\d+: lf.compile"):
        leaked[0] + 1


def test_results_survive_later_updates_and_changes_to_the_feed():
    weight = nn.Parameter(np.ones((2, 2), "float32"))
    optimizer = lf.optim.Adam([weight], lr=0.5)

    @lf.compile
    def step(x):
        before = weight.T
        optimizer.minimize((weight * x).sum())
        return before, weight, x.reshape(-1)

    feed = np.ones((2, 2), "float32")
    results, eager_view = step(feed), weight.reshape(4)
    step(feed)
    feed[:] = 7
    for got, want in zip([*results, eager_view], [1, 0.5, 1, 0.5], strict=True):
        np.testing.assert_allclose(got.numpy(), want, rtol=1e-5)


def test_variables_assigned_from_each_other_stay_apart():
    a, b, c = (nn.Parameter(np.full(3, value, "float32")) for value in (1, 2, 3))

    @lf.compile
    def shuffle():
        old = a.detach()
        a.assign(b)
        b.assign(old)
        c.assign(old)

    shuffle()
    lf.compile(lambda optimizer: optimizer.minimize(b.sum()))(lf.optim.SGD([b], lr=1.0))
    assert [x.tolist() for x in (a, b, c)] == [[2] * 3, [0] * 3, [1] * 3]


def test_a_gradient_that_is_another_parameter_is_read_before_that_one_changes():
    for wrap in (lf.compile, lambda function: function):
        a, b = nn.Parameter([1.0, 1.0]), nn.Parameter([3.0, 3.0])
        wrap(lf.optim.SGD([a, b], lr=1.0).apply_gradients)((b, a))
        assert (a.tolist(), b.tolist()) == ([-2, -2], [2, 2])


@pytest.mark.parametrize("kind", [lf.optim.SGD, lf.optim.Adam])
def test_a_check_after_the_update_still_undoes_nothing_because_nothing_was_written(kind):
    embed = nn.Embedding(5, 3)
    optimizer = kind(embed.parameters(), lr=0.1)

    @lf.compile
    def step(good, bad):
        optimizer.minimize(ops.dropout(embed(good)).sum())
        return ops.one_hot(bad, 5)

    state = [embed.weight, *optimizer.named_variables().values()]
    step([1, 2], [0])
    lf.seed(3)
    before = [x.numpy() for x in state]
    with pytest.raises(errors.IndexRangeError, match="id 5"):
        step([1, 2], [5])
    for variable, old in zip(state, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), old)
    drawn = ops.random_uniform(3).tolist()
    lf.seed(3)
    assert ops.random_uniform(3).tolist() == drawn


def test_state_written_in_loops_and_branches_is_carried():
    counter, odd = lf.Variable(0), lf.Variable(0)

    def body(i):
        counter.assign(counter + i)
        ops.cond(i % 2 == 1, lambda: odd.assign(odd + 1), lambda: None)
        return i + 1

    lf.compile(lambda n: ops.while_loop(lambda i: i < n, body, lf.tensor(0)))(lf.tensor(5))
    assert (counter.item(), odd.item()) == (10, 2)


def test_eager_gradients_flow_through_a_compiled_call_with_the_same_dropout():
    embed = nn.Embedding(6, 4)

    def forward(ids, scale):
        return ops.sequence_pool(ops.dropout(embed(ids)) * scale, "sum")

    found = []
    for function in (forward, lf.compile(forward)):
        lf.seed(5)
        scale = lf.tensor(2.0, requires_grad=True)
        found.append(lf.grad((function([[1, 1], [4]], scale) ** 2).sum(), [embed.weight, scale]))
    for eager, compiled in zip(*found, strict=True):
        np.testing.assert_allclose(compiled, eager, rtol=1e-5)


def test_threads_share_a_compiled_function():
    total, backend = lf.compile(lambda x: ops.sequence_pool(x, "sum")), lf.get_backend()

    def work(count):
        with lf.use_backend(backend):
            return total([[1] * count, [2]]).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 30))) == [[count, 2] for count in range(1, 30)]
    assert total.trace_count == 1


@dataclass
class Batch:
    rows: object
    lod: object


def test_dataclasses_and_lods_are_inputs_and_results():
    @lf.compile
    def pool(batch):
        return Batch(ops.sequence_pool(ops.with_lod(batch.rows, batch.lod), "sum"), batch.lod)

    batch = Batch(np.arange(3), lf.LoD([0, 1, 3]))
    assert pool(batch).rows.tolist() == [0, 3]
    batch.rows, batch.lod = np.arange(5), lf.LoD([0, 5])
    assert (pool(batch).rows.tolist(), pool(batch).lod, pool.trace_count) == ([10], batch.lod, 1)


def test_a_step_refuses_an_argument_whose_parameters_it_could_not_train():
    embed, out = nn.Embedding(3, 2), nn.Linear(2, 1)
    optimizer = lf.optim.SGD([*embed.parameters(), *out.parameters()], lr=0.1)
    step = lf.compile(lambda vectors: optimizer.minimize(out(vectors).sum()))
    with pytest.raises(errors.TraceError, match="'vectors' was computed from parameters"):
        step(embed([0, 1]))
    step(embed([0, 1]).detach())
    assert optimizer.steps == 1


def test_a_gradient_sees_untrained_state_as_it_was_when_read():
    def gradient(x):
        loss = (x * scale).sum()
        scale.assign(scale + 1)
        return lf.grad(loss, x)

    scale, x = lf.Variable(2.0), lf.tensor([1.0], requires_grad=True)
    assert [gradient(x).item(), lf.compile(gradient)(x).item()] == [2, 3]
