"""Ops that share a launch in a compiled step give what they give alone."""

import numpy as np
import pytest
from agreement import Inputs, agree

import lodflow as lf
from lodflow import ops
from lodflow.errors import IndexRangeError

UNARY = [ops.tanh, ops.sigmoid, ops.relu, ops.abs, ops.negative, ops.sin, ops.softplus]
BINARY = [ops.add, ops.subtract, ops.multiply, ops.maximum, lambda a, b: a / (2 + b * b)]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.full)])
def test_a_formula_gives_the_bits_of_its_ops(cuda, dtype, seed):
    floats = Inputs(dtype)
    shapes = [(3, 4, 5), (5,), (4, 1), (), (3, 1, 5), (3, 4, 5)] * 2
    inputs = [floats(*shape).detach() for shape in shapes]

    def chain(x, *others):
        rng = np.random.default_rng(seed)
        for _ in range(25):  # more terms and operands than one launch takes
            other = others[rng.integers(len(others))]
            pair = (x, other) if rng.random() < 0.5 else (other, x)
            x = rng.choice(BINARY)(*pair) if rng.random() < 0.7 else rng.choice(UNARY)(x)
            x = x + ops.tanh(inputs[0]) * 0.5
        return x * x

    with lf.use_backend(cuda):
        alone, joined = (run(*inputs).numpy() for run in (chain, lf.compile(chain)))
    assert alone.tobytes() == joined.tobytes()
    assert np.ptp(alone.astype("float64")) > 0


def test_a_formula_is_one_launch(emulation):
    run, calls = lf.compile(lambda x: ops.silu(x) * x + 1), emulation.machine.calls
    with lf.use_backend(emulation.open()):
        x = lf.tensor([[1.0, 2.0]]) + 0
        run(x)
        start = len(calls)
        run(x)
    assert calls[start:] == ["formula"]


def post_norm(x, weight, bias, scale):
    return ops.layer_norm(x + ops.linear(x, weight, bias), scale, bias)


def pre_norm(x, weight, bias, scale):
    total = ops.linear(x, weight) + x
    return ops.tanh(total) + ops.linear(ops.rms_norm(total, scale), weight, bias)


def branch_used_twice(x, weight, bias, scale):
    branch = ops.linear(x, weight, bias)
    return ops.layer_norm(x + branch), branch


def scale_made_of_the_sum(x, weight, bias, scale):
    total = x + ops.linear(x, weight, bias)
    return ops.layer_norm(total, total.values.sum(0) / 100)


def broadcast_residual(x, weight, bias, scale):
    return ops.layer_norm(ops.linear(x, weight) + scale[None])


def projections(x, weight, bias, scale):
    query, key, value = (ops.linear(x, weight * each, bias) for each in (1, 0.5, -1))
    return ops.linear(ops.attention(query, key, value), weight, scale)


def some_projections(x, weight, bias, scale):
    query, key = ops.linear(x, weight, bias), ops.linear(x, -weight, scale)
    return ops.attention(query, key, x)


def projection_of_a_projection(x, weight, bias, scale):
    first = ops.linear(x, weight, bias)
    return ops.linear(x, weight, first.values.sum(0) / 100), ops.linear(x, weight[:, :2], bias[:2])


def means(x, weight, bias, scale):
    total = ops.sequence_pool(x, "sum")
    return ops.sequence_pool(x, "mean"), x.mean(), x.values.mean(0), total / (2 + ops.abs(bias))


PATTERNS = [
    *(post_norm, pre_norm, branch_used_twice, scale_made_of_the_sum, broadcast_residual),
    *(projections, some_projections, projection_of_a_projection, means),
]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    "lengths", [[3, 0, 4], *(pytest.param(x, marks=pytest.mark.full) for x in ([1], [9] * 300))]
)
def test_patterns(cuda, floats, pattern, lengths):
    inputs = floats(lengths, 9), floats(9, 9, scale=0.3), floats(9), floats(9)
    agree(cuda, pattern, *inputs, compiled=True, slack=1 + len(lengths) // 30)


@pytest.mark.parametrize("pattern", [post_norm, pre_norm, projections])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_patterns_of_narrow_floats(cuda, dtype, pattern):
    floats = Inputs(dtype)
    inputs = floats([3, 0, 4], 9), floats(9, 9, scale=0.3), floats(9), floats(9)
    agree(cuda, pattern, *inputs, compiled=True, slack=3)


@pytest.mark.parametrize("rows", [0, 5000])
def test_the_biases_of_no_rows_and_of_many(cuda, rows):
    def run(x, weight, first, second):
        return ops.layer_norm(x + ops.linear(ops.linear(x, weight, first), weight, second), first)

    floats = Inputs("float64")
    agree(cuda, run, floats(rows, 3), floats(3, 3), floats(3), floats(3), compiled=True, slack=10)


def test_the_first_of_many_bad_checks_is_reported(cuda):
    table = lf.tensor(np.ones((4, 1), "float32"))
    run = lf.compile(lambda ids: sum(ops.embedding(ids[at : at + 1], table) for at in range(120)))
    with lf.use_backend(cuda):
        assert run(np.zeros(120, "int64")).item() == 120
        with pytest.raises(IndexRangeError, match="id 7 is"):
            run(np.array([0] * 118 + [7, 8]))
