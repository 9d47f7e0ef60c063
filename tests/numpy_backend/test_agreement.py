"""The tuned kernels against the plain ones, on sizes that fit no vector or tile."""

import numpy as np
import pytest

import lodflow as lf
from lodflow import ops
from lodflow_core.primitives.rows import first_occurrence, take
from lodflow_ops import updates

LENGTHS = [[3, 0, 7, 1, 7, 2, 0, 5, 4], [0, 0], [], [1], [2] * 100 + [9]]
WIDTHS = [1, 5, 16, 37]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("lengths", "size"), [*zip(LENGTHS, [37, 3, 3, 1, 16], strict=True)])
def test_recurrent(agree, data, lengths, size, reverse):
    def gru(*inputs):
        return ops.gru(*inputs, reverse=reverse)

    def lstm(gates, weight, *initial):
        states, final = ops.lstm(gates, weight, initial or None, reverse=reverse)
        return states, *final

    starts = [data.dense(len(lengths), size) for _ in range(2)]
    inputs = data.packed(lengths, 3 * size), data.dense(size, 3 * size, scale=0.2)
    agree(gru, *inputs)
    agree(gru, *inputs, data.dense(3 * size), starts[0], compiled=True)
    inputs = data.packed(lengths, 4 * size), data.dense(size, 4 * size, scale=0.2)
    agree(lstm, *inputs, *starts, compiled=True)
    agree(lambda *inputs: lstm(*inputs)[0], *inputs)  # the cells get no cotangent
    agree(lambda *inputs: lstm(*inputs)[2], *inputs)  # and here the hidden states get none


def test_recurrent_without_gradients(agree, data):
    gates = lf.tensor(data.array(9, 60), lengths=[4, 0, 5])
    agree(ops.gru, gates, lf.tensor(data.array(20, 60, scale=0.2)), compiled=True)
    agree(lambda *x: ops.lstm(*x)[0], gates, lf.tensor(data.array(15, 60, scale=0.2)))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "width", "value_width"),
    [
        ([3, 0, 8, 5, 2], [4, 3, 8, 0, 1], 2, 5, 3),
        ([101, 49, 110], [70, 130, 3], 3, 17, 70),
        ([48, 96], [48, 96], 1, 32, 16),
        ([2, 0], [0, 0], 1, 1, 1),
        ([], [], 2, 2, 2),
    ],
)
def test_attention(agree, data, queries, keys, heads, width, value_width, causal, dropout):
    agree(
        lambda *x: ops.attention(*x, heads=heads, causal=causal, dropout=dropout),
        data.packed(queries, heads * width),
        data.packed(keys, heads * width),
        data.packed(keys, heads * value_width),
    )


@pytest.mark.parametrize("scale", [-0.5, 0.0, 1.0])
def test_attention_on_slices_of_one_projection(agree, data, scale):
    def attend(x):
        return ops.attention(x[:, :6], x[:, 6:12], x[:, 12:], heads=2, scale=scale)

    agree(attend, data.packed([9, 2, 17], 18), compiled=True)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (1, 1, 1),
        (7, 13, 65),
        (131, 300, 47),
        (20, 9, 401),
        (9, 29, 300),
        (0, 3, 4),
        (3, 0, 4),
        (3, 4, 0),
    ],
)
def test_products(agree, data, rows, depth, columns):
    x, weight = data.dense(rows, depth), data.dense(depth, columns, scale=0.1)
    agree(ops.linear, x, weight, data.dense(columns))
    agree(lambda *x: ops.relu(ops.linear(*x)), x, weight, data.dense(columns), compiled=True)
    agree(lambda a, b: ops.transpose(b, (1, 0)) @ ops.transpose(a, (1, 0)), x, weight)


def test_every_shape_of_tile(agree, data):
    for rows in range(1, 8):
        for columns in range(1, 70, 3):
            agree(ops.matmul, lf.tensor(data.array(rows, 3)), lf.tensor(data.array(3, columns)))


@pytest.mark.parametrize("shape", [(), (1,), (37,), (3, 7), (0,)])
@pytest.mark.parametrize("lengths", [*LENGTHS[:3], [300, 1]])
def test_segments(agree, data, lengths, shape):
    def reduce(x):
        pools = [ops.sequence_pool(x, mode) for mode in ("sum", "max", "min")]
        return *pools, ops.sequence_softmax(x)

    agree(reduce, data.packed(lengths, *shape))


def test_a_tied_maximum_sends_its_gradient_to_the_first(agree, data):
    x = lf.tensor(data.array(40, 19).round(), lengths=[15, 25], requires_grad=True)
    agree(lambda x: ops.sequence_pool(x, "max"), x, exact=True)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("lengths", LENGTHS[:3])
def test_embedding(agree, data, lengths, width):
    def embed(ids, table):
        return ops.embedding(ids, table, padding_id=2)

    ids, table = (
        lf.tensor(data.rng.integers(6, size=sum(lengths)), lengths=lengths),
        data.dense(6, width),
    )
    agree(embed, ids, table)
    agree(lambda *x: ops.sequence_pool(embed(*x), "sum"), ids, table, compiled=True)


def test_take_from_a_large_strided_table(agree, data):
    ids = lf.tensor(np.array([[5, -1], [99, 5]]))
    agree(lambda x: take(x[:, 1:4], ids), data.dense(100, 6))


@pytest.mark.parametrize("count", [0, 1, 500])
def test_first_occurrence(agree, count):
    ids = lf.tensor(np.random.default_rng(0).integers(-2, 200, count) * 2**40)
    agree(lambda ids: first_occurrence(ids, 2**60), ids, exact=True)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("rows", [0, 1, 150])
def test_row_functions(agree, data, rows, width):
    x, labels = data.dense(rows, width, scale=3), lf.tensor(data.rng.integers(-1, width, rows))
    agree(lambda x: (ops.softmax(x), ops.log_softmax(x), ops.softmax(x, 0)), x)
    agree(lambda x: (ops.relu(x), ops.gelu(x), ops.erf(x)), x)
    agree(ops.layer_norm, x)
    agree(ops.layer_norm, x, data.dense(width), data.dense(width))
    options = {"ignore_index": -1, "reduction": "none"}
    agree(lambda x: ops.cross_entropy(x, labels, **options), x)
    agree(lambda x: ops.cross_entropy(x, labels, label_smoothing=0.2, **options), x)


@pytest.mark.parametrize("shape", [(), (0, 3), (7, 61)])
@pytest.mark.parametrize("rate", [0.1, 1.0])
def test_random_numbers_are_the_same_bits(agree, data, shape, rate):
    agree(lambda x: ops.dropout(x, rate), data.dense(*shape), exact=True)
    agree(lambda: ops.random_uniform(shape), exact=True)


@pytest.mark.parametrize("shape", [(), (0, 2), (9,), (11, 37)])
def test_updates(agree, data, shape):
    parameter, mean, gradient = (lf.tensor(data.array(*shape)) for _ in range(3))
    state = parameter, mean, lf.tensor(data.array(*shape) ** 2)
    rate, step = lf.tensor(np.array(0.1, data.dtype)), lf.tensor(3)
    settings = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "weight_decay": 0.01}
    agree(updates.sgd, parameter, gradient, rate)
    agree(lambda *x: updates.adam(*x, **settings), *state, gradient, rate, step)
    for nesterov in (False, True):
        options = {"decay": 0.9, "nesterov": nesterov}
        agree(
            lambda *x, options=options: updates.momentum(*x, **options),
            parameter,
            mean,
            gradient,
            rate,
        )
    if shape:
        sparse = (
            lf.tensor(data.rng.integers(-1, shape[0], 20)),
            lf.tensor(data.array(20, *shape[1:])),
        )
        agree(updates.sgd_rows, parameter, *sparse, rate)
        agree(lambda *x: updates.adam_rows(*x, **settings), *state, *sparse, rate, step)
