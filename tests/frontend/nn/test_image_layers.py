"""Convolution and batch normalisation layers. The ops themselves are in the conformance suite."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodflow as lf
from lodflow import nn, ops, optim
from lodflow.errors import ArgumentError, ShapeError
from lodflow_ops.patches import unfold


def images(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def test_a_convolution_layer_passes_its_options_on(run):
    options = {"stride": (2, 1), "padding": ((0, 1), (2, 0)), "dilation": (1, 2), "groups": 2}
    layer, x = nn.Conv2d(4, 6, (3, 2), **options), images(2, 4, 7, 6)
    assert layer.weight.shape == (6, 2, 3, 2) and repr(layer) == "Conv2d(4, 6, (3, 2))"
    assert_allclose(run(layer)(x), ops.conv2d(x, layer.weight, layer.bias, **options), atol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_the_transposed_layer_is_the_adjoint_of_the_convolution(seed):
    rng = np.random.default_rng(seed)
    size, stride, dilation = (tuple(rng.integers(1, 4, 2)) for _ in range(3))
    groups, padding = int(rng.integers(1, 3)), rng.integers(0, 3, (2, 2)).tolist()
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    down = nn.Conv2d(2, 4, size, bias=False, **options)
    up = nn.ConvTranspose2d(4, 2, size, bias=False, **options)
    up.weight.assign(down.weight)
    x = images(3, 2, *rng.integers(11, 15, 2), seed=seed)
    y = lf.tensor(images(*down(x).shape))
    lost = np.subtract(x.shape[2:], up(y).shape[2:])
    assert (down(x) * y).sum().item() == pytest.approx(
        (up(y, output_padding=lost) * x).sum().item(), abs=1e-3
    )


def test_unfolded_columns_times_the_weight_are_the_convolution(run):
    x, weight = images(2, 3, 5, 6), images(4, 3, 2, 3)
    options = {"stride": (1, 2), "padding": 1, "dilation": (2, 1)}
    columns = run(lambda x: unfold(x, (2, 3), **options))(x).numpy()
    wanted = ops.conv2d(x, weight, **options).numpy().reshape(2, 4, -1)
    assert_allclose(weight.reshape(4, -1) @ columns, wanted, atol=1e-5)


def test_the_first_of_equal_maxima_gets_the_gradient(run):
    x = lf.tensor(np.float32([[[[0, 1, 1], [1, 1, 0]]]]), requires_grad=True)
    found = run(lambda x: lf.grad(ops.pool2d(x, "max", 2, stride=1).sum(), x))(x)
    assert found.numpy()[0, 0].tolist() == [[0, 2, 0], [0, 0, 0]]


def test_one_program_serves_images_of_any_size():
    conv = nn.Conv2d(2, 3, 3, stride=2, padding="same")

    def columns(x):
        x = ops.adaptive_pool2d(ops.pool2d(conv(x), "max", 2, ceil_mode=True), "mean", (2, 3))
        return ops.im2sequence(x, (2, 1))

    with lf.Program() as program:
        result = columns(program.input("x", [None, 2, None, None]))
    for shape in [(1, 2, 5, 9), (3, 2, 12, 1), (0, 2, 4, 4)]:
        found, wanted = (
            lf.Executor().run(program, {"x": images(*shape)}, result),
            columns(images(*shape)),
        )
        assert found.lod == wanted.lod
        assert_allclose(found.numpy(), wanted.numpy(), atol=1e-6)


def test_batch_norm_follows_the_batches_and_then_uses_what_it_learnt(run):
    layer, mean, variance = nn.BatchNorm(3, momentum=0.25), np.zeros(3), np.ones(3)
    call = run(layer)
    for seed, batch in enumerate([4, 2, 5]):
        x = images(batch, 3, 2, 2, seed=seed) * 3 + 1
        assert_allclose(call(x).numpy().std((0, 2, 3)), 1, atol=1e-4)
        mean = 0.75 * mean + 0.25 * x.mean((0, 2, 3))
        variance = 0.75 * variance + 0.25 * x.var((0, 2, 3), ddof=1)
    layer.eval()
    wanted = (x - mean[:, None, None]) / np.sqrt(variance[:, None, None] + 1e-5)
    assert_allclose(call(x), wanted, atol=1e-5)
    assert_allclose(layer.running_mean, mean, atol=1e-6)
    assert len(layer.parameters()) == 2 and len(layer.state_dict()) == 4


@pytest.mark.parametrize("rows", [0, 1])
def test_batch_norm_learns_nothing_from_fewer_than_two_values(run, rows):
    layer = nn.BatchNorm(3)
    assert run(layer)(lf.tensor(images(rows, 3), lengths=[rows, 0])).lod.count() == 2
    assert_array_equal([layer.running_mean, layer.running_variance], [[0] * 3, [1] * 3])


def test_batch_norm_of_float16_does_not_overflow(run):
    y = run(nn.BatchNorm(2, dtype="float16"))(images(4, 2, 50, 50).astype("float16") + 20)
    assert y.dtype == "float16" and y.numpy().std(dtype=float) == pytest.approx(1, abs=0.01)


def test_a_small_network_learns_to_tell_stripes_apart(run):
    lf.seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm(4), ops.relu),
        *(lambda x: ops.pool2d(x, "mean")[:, :, 0, 0], nn.Linear(4, 2)),
    )
    optimizer, labels = optim.Adam(model.parameters(), 0.05), np.arange(16) % 2
    stripes = np.float32(np.indices((6, 6)) % 2)[labels, None]
    step = run(lambda x: optimizer.minimize(ops.cross_entropy(model(x), labels)))
    for seed in range(40):
        step(stripes + 0.3 * images(16, 1, 6, 6, seed=seed))
    assert model.eval()(stripes + 0.3 * images(16, 1, 6, 6)).argmax(1).tolist() == list(labels)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), ArgumentError, "do not form 2 equal groups"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), ArgumentError, "size is a list of 3"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), ArgumentError, "stride is 0"),
        (lambda: nn.Conv2d(3, 4, 3, padding="SAME"), ArgumentError, "'same', 'valid'"),
        (lambda: nn.BatchNorm(3)(images(3)), ShapeError, "no channels at axis 1"),
        (lambda: nn.BatchNorm(3, momentum=2), ArgumentError, "momentum is 2"),
        (lambda: ops.pool2d(images(1, 1, 4, 4), "avg", 2), ArgumentError, "'max', 'mean'"),
        (lambda: ops.pool2d(images(1, 1, 4, 4), "max", stride=2), ArgumentError, "no size"),
        (lambda: ops.pool2d(images(1, 1, 0, 4), "max"), ShapeError, "no pixels"),
        (
            lambda: nn.ConvTranspose2d(1, 1, 2, padding=2)(images(1, 1, 2, 9)),
            ShapeError,
            "images of -1 by 6",
        ),
    ],
)
def test_mistakes_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
