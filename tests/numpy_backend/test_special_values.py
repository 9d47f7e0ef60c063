"""NaN, infinity, denormals, and the accuracy of the float32 polynomials."""

import math

import numpy as np
import pytest

import lodflow as lf
from lodflow import ops
from lodflow_numpy import tuned
from lodflow_numpy.tuned import arrays
from lodflow_numpy.tuned.jit import maths
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import lanes
from lodflow_numpy.tuned.jit.vectors import load, store

SPECIAL = [np.nan, np.inf, -np.inf]
FLOAT32 = np.dtype("float32")


def spoiled(data, value, *shape, lengths=None):
    """Normal numbers, with `value` at one place in every fourth row."""
    x = data.array(*shape)
    for row in range(1, len(x), 4):
        x[row, row * 5 % x.shape[1]] = value
    return lf.tensor(x, lengths=lengths)


@pytest.mark.parametrize("value", [*SPECIAL, 1e30, -1e30, -200.0])
def test_row_functions(agree, data, value):
    x, labels = spoiled(data, value, 24, 19), lf.tensor(np.arange(24) * 5 % 20 - 1)
    options = {"ignore_index": -1, "reduction": "none"}
    agree(lambda x: (ops.relu(x), ops.gelu(x), ops.erf(x), ops.dropout(x)), x)
    agree(lambda x: (ops.softmax(x), ops.log_softmax(x)), x)
    agree(lambda x: ops.cross_entropy(x, labels, **options), x)
    agree(lambda x: ops.cross_entropy(x, labels, label_smoothing=0.1, **options), x)
    agree(ops.layer_norm, x)
    weight = lf.tensor(data.array(19, 7))
    agree(lambda *x: ops.relu(ops.linear(*x)), x, weight, compiled=True)


def test_a_row_of_minus_infinity(agree, data):
    x = lf.tensor(np.full((2, 3), -np.inf, data.dtype), lengths=[2])
    agree(lambda x: (ops.softmax(x), ops.sequence_softmax(x), ops.sequence_pool(x, "max")), x)


@pytest.mark.parametrize("value", SPECIAL)
def test_sequence_functions(agree, data, value):
    lengths = [1, 3, 0, 8, 2, 10]
    x, clean = spoiled(data, value, 24, 12, lengths=lengths), data.packed(lengths, 12).detach()
    agree(lambda x: [ops.sequence_pool(x, mode) for mode in ("sum", "max", "min")], x)
    agree(ops.sequence_softmax, x)
    agree(ops.gru, x, lf.tensor(data.array(4, 12)))
    agree(lambda *x: ops.lstm(*x)[0], x, lf.tensor(data.array(3, 12)))
    for inputs in (x, clean, clean), (clean, x, clean), (clean, clean, x):
        agree(lambda *x: ops.attention(*x, heads=2), *inputs)


def test_the_gradient_of_a_maximum_goes_to_the_first_nan(agree, data):
    x = lf.tensor(np.array([1, np.nan, np.nan, 2], data.dtype), lengths=[4], requires_grad=True)
    agree(lambda x: ops.isfinite(y := ops.sequence_pool(x, "max")).astype(x.dtype) + y, x)


def test_polynomials_are_accurate():
    @Loop
    def evaluate(count: "int", x: "Floats", out: "Floats") -> None:  # noqa: F821
        for at in range(0, count, lanes(x)):
            value = load(x + at, count - at)
            store(out + at, count - at, maths.exp(value))
            store(out + (count + at), count - at, maths.tanh(value))
            store(out + (2 * count + at), count - at, maths.sigmoid(value))
            store(out + (3 * count + at), count - at, maths.erf(value))

    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 20000), np.linspace(0, 90, 50000)])
    x = np.concatenate([sizes, -sizes, SPECIAL]).astype(FLOAT32)
    found = arrays.empty((4, len(x)), FLOAT32)
    evaluate[FLOAT32](len(x), x, found)
    wide = x.astype(np.float64)
    with np.errstate(over="ignore"):
        exact = [np.exp(wide), np.tanh(wide), 1 / (1 + np.exp(-wide)), list(map(math.erf, wide))]
        np.testing.assert_allclose(found, np.array(exact, FLOAT32), rtol=5e-7, atol=2e-38)


def has_denormals(x):
    return ((x != 0) & (np.abs(x) < np.finfo(x.dtype).tiny)).any()


def test_moments_never_decay_into_denormals():
    adam, momentum = tuned.KERNELS.by_op["adam"].run, tuned.KERNELS.by_op["momentum"].run
    parameter, mean, square, velocity = np.ones((4, 5), FLOAT32)
    zeros, rate = np.zeros(5, FLOAT32), np.float32(0.1)
    settings = {"beta1": 0.5, "beta2": 0.6, "epsilon": 1e-8, "weight_decay": 0.0}
    for step in range(1, 250):
        adam(parameter, mean, square, zeros, rate, np.int64(step), **settings)
        momentum(parameter, velocity, zeros, rate, decay=0.5, nesterov=False)
        assert not has_denormals(np.stack([mean, square, velocity]))


@pytest.mark.parametrize(("run", "parts"), [(ops.gru, 3), (ops.lstm, 4)])
def test_vanishing_gradients_skip_the_denormals(run, parts):
    rng = np.random.default_rng(0)
    gates = lf.tensor(
        rng.normal(size=(400, parts * 8)), dtype="float32", lengths=[400], requires_grad=True
    )
    states = run(gates, lf.tensor(rng.normal(size=(8, parts * 8)) / 10, dtype="float32"))[0]
    gradient = lf.grad(ops.sequence_pool(states, "last").sum(), gates).numpy()
    assert not gradient[0].any() and not has_denormals(gradient)
