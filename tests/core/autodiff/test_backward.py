import gc
import weakref

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops


def test_an_embedding_gradient_holds_only_the_rows_used():
    table = nn.Parameter(np.zeros((10**5, 2), "float32"))
    loss = ops.embedding([3, 7, 3], table).sum() + 2 * ops.embedding([9], table).sum()
    gradient = lf.grad(loss, table, sparse=True)
    assert sorted(gradient.ids.tolist()) == [3, 3, 7, 9]
    assert gradient.to_dense().numpy()[[3, 7, 9, 0], 0].tolist() == [2, 1, 2, 0]


def test_it_stays_sparse_through_a_compiled_scan():
    table = nn.Parameter(np.ones((1000, 2), "float32"))

    @lf.compile
    def gradient(ids):
        start = ops.zeros((ids.lod.count(), 2))
        _, final = ops.scan(lambda h, id: (2 * h + ops.embedding(id, table), None), ids, start)
        return lf.grad(final.sum(), table, sparse=True)

    found = gradient([[5, 6], [], [6]])
    assert found.rows.shape == (3, 2)
    assert found.to_dense().numpy()[5:7, 0].tolist() == [2, 2]


def test_a_gradient_has_its_source_s_lod_and_an_unused_source_gets_zeros():
    x, unused = lf.tensor([[1.0, 2.0], [3.0]], requires_grad=True), nn.Parameter([1.0])
    doubled = x * 2
    found = lf.grad((doubled * x).sum(), [x, doubled, unused])
    assert [each.tolist() for each in found] == [[[4, 8], [12]], [[1, 2], [3]], [0]]


def test_no_grad_inside_a_loop_body_holds_when_the_body_is_differentiated():
    def gradient(x):
        def body(state):
            with lf.no_grad():
                factor = state[1] + 1
            return state[0] + 1, state[1] * factor

        return lf.grad(ops.while_loop(lambda state: state[0] < 2, body, (0, x))[1], x)

    x = lf.tensor(2.0, requires_grad=True)
    assert gradient(x).item() == lf.compile(gradient)(x).item() == 3 * 7


@pytest.mark.parametrize(
    ("make_loss", "message"),
    [
        (lambda w: w * 2, "must be one number"),
        (lambda w: w.sum().item(), "not a tensor"),
        (lambda w: w.detach().sum(), "does not depend"),
    ],
)
def test_a_loss_without_a_gradient_is_refused(make_loss, message):
    weight = nn.Parameter([1.0, 2.0])
    with pytest.raises(errors.GradientError, match=message):
        lf.grad(make_loss(weight), weight)


def test_a_loss_from_before_an_update_is_refused():
    weight = nn.Parameter([1.0, 2.0])
    optimizer, loss = lf.optim.SGD([weight], lr=0.25), (weight * weight).sum()
    optimizer.minimize(loss)
    with pytest.raises(errors.GradientError, match="has changed since"):
        optimizer.minimize(loss)
    assert weight.tolist() == [0.5, 1.0]


def test_a_gradient_is_not_silently_cut_at_a_captured_tensor():
    weight = nn.Parameter([1.0])
    outside = weight * 2
    with pytest.raises(errors.TraceError, match="computed outside"):
        lf.compile(lambda: lf.grad((outside * weight).sum(), weight))()


def test_an_eager_history_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        hidden = ops.tanh(nn.Parameter(np.ones(4, "float32")) * 2)
        data, loss = weakref.ref(hidden.storage), hidden.sum()
        del hidden
        assert data() is not None
        del loss
        assert data() is None
    finally:
        gc.enable()


def test_a_long_eager_history_needs_no_deep_recursion():
    x = y = lf.tensor(1.0, requires_grad=True)
    for _ in range(5000):
        y = y + 1
    assert lf.grad(y, x).item() == 1


def test_sparse_gradients_accumulate_and_scale():
    table = nn.Parameter(np.zeros((3, 1), "float32"))
    parts = [lf.grad(ops.embedding(ids, table).sum(), table, sparse=True) for ids in ([0], [0, 2])]
    mean = sum(parts) / 2
    assert isinstance(mean, lf.SparseRows)
    assert (mean + ops.ones((3, 1))).tolist() == [[2], [1], [1.5]]


@pytest.mark.parametrize("decorator", [lf.no_grad, lf.no_grad()])
def test_no_grad_decorates_with_or_without_parentheses(decorator):
    weight = nn.Parameter([1.0])
    assert not decorator(lambda: weight * 2)().requires_grad
    assert (weight * 2).requires_grad


@pytest.mark.parametrize("wrap", [lf.compile, lambda function: function])
@pytest.mark.parametrize("loop", ["python", "while_loop", "scan"])
def test_a_narrow_weights_gradient_keeps_small_shares(wrap, loop):
    """In float16, 2048 + 1 is 2048. The large share comes first, since the last use is first."""
    w, factors = lf.nn.Parameter(np.ones(1, "float16")), np.array([1] * 64 + [2048], "float16")

    def total():
        if loop == "python":
            return sum((w * float(factor)).astype("float32") for factor in factors)
        if loop == "scan":
            items = lf.tensor(factors[:, None], lengths=[65])
            return ops.scan(lambda s, x: (s, x * w), items, ops.zeros(1))[0].astype("float32")

        def body(state):
            factor = ops.where(state[0] == 64, 2048.0, 1.0).astype("float16")
            return state[0] + 1, state[1] + (w * factor).astype("float32")

        return ops.while_loop(lambda state: state[0] < 65, body, (lf.tensor(0), ops.zeros(1)))[1]

    assert wrap(lambda: lf.grad(total().sum(), w))().item() == 2112
