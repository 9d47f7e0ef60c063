"""A gradient that cannot be followed is an error, and reading values stays possible."""

import gc

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops
from lodflow_core.ir.graph import Op


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    return lf.compile if request.param == "compiled" else lambda function: function


def slope_of(p):
    return lf.grad((p**3).sum(), p)


def in_a_loop(p):
    return ops.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + slope_of(p)), (0, p))[1]


@pytest.mark.parametrize(
    "slope",
    [
        slope_of,
        lambda p: slope_of(p) * 2 + slope_of(p),
        lambda p: lf.optim.SGD([p], 1.0).gradients((p**3).sum())[0],
        lambda p: lf.compile(slope_of)(p),
        lambda p: p * lf.grad(p[[0, 1]].sum() ** 2, p, sparse=True).rows,
        lambda p: ops.cond(p.sum() > 0, lambda: slope_of(p), lambda: p),
        in_a_loop,
    ],
)
def test_a_loss_that_depends_on_a_gradient_is_refused(run, slope):
    p = nn.Parameter([1.0, 2.0])
    with pytest.raises(errors.GradientError, match="second derivatives"):
        run(lambda: lf.grad((p**3).sum() + (slope(p) ** 2).sum(), p))()


def test_a_penalty_on_an_inputs_gradient_is_refused(run):
    layer = nn.Linear(2, 1)
    optimizer = lf.optim.SGD(layer.parameters(), 0.1)

    @run
    def step(x):
        score = ops.tanh(layer(x)).sum()
        optimizer.minimize(score + (lf.grad(score, x) ** 2).sum())

    with pytest.raises(errors.GradientError, match="second derivatives"):
        step(lf.tensor([[1.0, 2.0]], requires_grad=True))


def test_a_gradient_may_be_a_constant(run):
    p, q = nn.Parameter([1.0, 2.0]), nn.Parameter([1.0, 1.0])
    detached = run(lambda: lf.grad((p * slope_of(p).detach()).sum(), p))
    of_another = run(lambda: lf.grad((q * slope_of(p)).sum(), q))
    assert detached().tolist() == of_another().tolist() == [3, 12]
    slope = run(lambda: slope_of(p))()
    assert not slope.requires_grad and np.linalg.norm(np.abs(slope * 2)) == pytest.approx(612**0.5)


def test_a_running_average_of_gradients_keeps_no_history():
    p, velocity, counts = nn.Parameter([1.0]), 0, []
    for _ in range(2):
        for _ in range(50):
            x = lf.tensor([1.0], requires_grad=True)
            velocity = 0.9 * velocity + lf.grad((p * x).sum(), p)
        gc.collect()
        counts.append(sum(issubclass(type(x), Op | lf.Tensor) for x in gc.get_objects()))
    assert counts[1] <= counts[0]


@pytest.mark.parametrize(
    "function",
    [
        np.exp,
        np.linalg.norm,
        np.std,
        np.ravel,
        lambda x: np.concatenate([x, x]),
        lambda x: np.dot(x, x),
        lambda x: np.where([True, False], x, 0.0),
    ],
)
def test_numpy_does_not_cut_a_gradient(function):
    x = nn.Parameter([1.0, 2.0]) * 1
    with pytest.raises(errors.GradientError, match=r"x.numpy\(\)"):
        function(x)
    with lf.no_grad():
        np.testing.assert_allclose(function(x), function(x.numpy()))


def test_numpy_may_ask_what_has_no_gradient():
    x = nn.Parameter([1.0, 2.0]) * 1
    assert np.allclose(x, [1, 2]) and np.argsort(x)[1] == 1 and np.shape(x) == (2,)
    assert not np.zeros_like(x).any() and np.isfinite(x).all() and np.sum(x).requires_grad


@pytest.mark.parametrize(
    "convert", [lf.from_torch, lf.tensor, ops.tanh, lf.compile(ops.tanh), lambda t: ops.ones(2) * t]
)
def test_pytorchs_backward_does_not_stop_at_lodflow(convert):
    torch = pytest.importorskip("torch")
    result = lf.to_torch(convert(torch.ones(2, requires_grad=True)) * 2)
    assert result.numpy().shape == np.asarray(result).shape == (2,)
    with pytest.raises(errors.GradientError, match="PyTorch"):
        (result * torch.ones(2, requires_grad=True)).sum().backward()


def test_lodflows_gradient_does_not_stop_at_pytorch():
    pytest.importorskip("torch")
    p = nn.Parameter([1.0, 2.0])
    with pytest.raises(errors.GradientError, match="PyTorch"):
        lf.grad((p * lf.from_torch(lf.to_torch(p * 2).sin())).sum(), p)


def test_features_from_either_library_can_train_a_head_in_the_other():
    torch = pytest.importorskip("torch")
    p, w = nn.Parameter([1.0, 2.0]), torch.ones(2, requires_grad=True)
    assert lf.grad((p * lf.from_torch(w * 3)).sum(), p).tolist() == [3, 3]
    (lf.to_torch((p * 2).detach()) * w).sum().backward()
    assert w.grad.tolist() == [2, 4]
