"""Each layer against NumPy code that takes one sequence at a time."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodflow as lf
from lodflow import nn, ops

BATCHES = [[3, 0, 5, 1], [2], [0, 0], []]


def batch(lengths, width, seed=0, dtype="float32"):
    rows = np.random.default_rng(seed).normal(size=(sum(lengths), width))
    return lf.tensor(rows, dtype, lengths=lengths)


def check(result, wanted):
    assert result.lod.lengths().tolist() == [len(rows) for rows in wanted]
    for have, want in zip(result.to_arrays(), wanted, strict=True):
        assert_allclose(have, want, atol=2e-5)


def array(parameter):
    return 0 if parameter is None else parameter.numpy().astype("float64")


def linear(layer, x):
    return x @ array(layer.weight) + array(layer.bias)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def layer_norm(layer, x):
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + layer.epsilon)
    return normal * array(layer.weight) + array(layer.bias)


def gru_cell(given, own, state):
    (r, z, n), (own_r, own_z, own_n) = np.split(given, 3), np.split(own, 3)
    z = sigmoid(z + own_z)
    return [(1 - z) * np.tanh(n + sigmoid(r + own_r) * own_n) + z * state[0]]


def lstm_cell(given, own, state):
    i, f, g, o = np.split(given + own, 4)
    cell = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(cell), cell]


def recurrent(layer, x, initial):
    """`initial` and the final state are [parts, layers * directions * hidden]."""
    cell = gru_cell if isinstance(layer, nn.GRU) else lstm_cell
    starts, finals = iter(np.split(initial, initial.shape[1] // layer.hidden, 1)), []
    for directions in layer.layers:
        outputs = []
        for order, weights in zip((1, -1), directions, strict=False):
            state, output = next(starts), np.zeros((len(x), layer.hidden))
            for t in range(len(x))[::order]:
                given = x[t] @ array(weights.input_weight) + array(weights.input_bias)
                own = state[0] @ array(weights.state_weight) + array(weights.state_bias)
                state = cell(given, own, state)
                output[t] = state[0]
            outputs.append(output)
            finals.append(state)
        x = np.concatenate(outputs, 1)
    return x, np.concatenate(finals, 1)


def convolution(layer, x, padding):
    weight = array(layer.weight)
    reach = (len(weight) - 1) * layer.dilation
    sides = {"same": (reach // 2, reach - reach // 2), "causal": (reach, 0), "valid": (0, 0)}
    x = np.pad(x, (sides[padding], (0, 0)))
    windows = [x[t : t + reach + 1 : layer.dilation] for t in range(len(x) - reach)]
    rows = [np.einsum("ki,kio->o", window, weight) for window in windows]
    return np.reshape(rows, (-1, weight.shape[2])) + array(layer.bias)


def attention(layer, query, key, value, causal):
    parts = linear(layer.query, query), linear(layer.key, key), linear(layer.value, value)
    heads = []
    for q, k, v in zip(*(np.split(part, layer.heads, 1) for part in parts), strict=True):
        heads.append(np.zeros_like(q))
        for t in range(len(q)):
            seen = max(0, len(k) - len(q) + t + 1) if causal else len(k)
            weights = np.exp(k[:seen] @ q[t] / math.sqrt(q.shape[1]))
            heads[-1][t] = (weights / weights.sum()) @ v[:seen]
    return linear(layer.output, np.concatenate(heads, 1))


def encoder(layer, x, causal):
    def feed_forward(x):
        y = linear(layer.expand, x)
        erf = np.vectorize(math.erf, otypes=[float])
        gate = y > 0 if layer.activation == "relu" else (1 + erf(y / math.sqrt(2))) / 2
        return linear(layer.contract, y * gate)

    for norm, part in [
        (layer.attention_norm, lambda y: attention(layer.attention, y, y, y, causal)),
        (layer.feedforward_norm, feed_forward),
    ]:
        x = x + part(layer_norm(norm, x)) if layer.norm_first else layer_norm(norm, x + part(x))
    return x


def check_on_every_batch(layer, function, reference):
    random = np.random.default_rng(1)
    for parameter in layer.parameters():  # so that a norm's ones and zeros hide nothing
        parameter.assign(random.uniform(-0.7, 0.7, parameter.shape))
    for lengths in BATCHES:
        x = batch(lengths, 4)
        check(function(x), [reference(rows) for rows in x.to_arrays()])
    assert getattr(function, "trace_count", 1) == 1


@pytest.mark.parametrize("bias", [True, False])
def test_linear(run, bias):
    layer = nn.Linear(4, 3, bias=bias)
    assert len(layer.parameters()) == 1 + bias
    check_on_every_batch(layer, run(layer), lambda x: linear(layer, x))


def test_layer_norm(run):
    layer = nn.LayerNorm(4, epsilon=0.1)
    check_on_every_batch(layer, run(layer), lambda x: layer_norm(layer, x))


@pytest.mark.parametrize(
    ("size", "dilation", "padding", "meaning"),
    [
        (3, 1, "same", "same"),
        (4, 1, "same", "same"),
        (3, 2, "causal", "causal"),
        (2, 2, "valid", "valid"),
        (3, 1, 0, "valid"),
        (3, 2, 2, "same"),
    ],
)
def test_conv1d(run, size, dilation, padding, meaning):
    layer = nn.Conv1d(4, 3, size, padding=padding, dilation=dilation)
    check_on_every_batch(layer, run(layer), lambda x: convolution(layer, x, meaning))


def test_embedding(run):
    layer = nn.Embedding(5, 3, padding_id=1)
    table, ids = layer.weight.numpy(), lf.tensor([[[4, 1], []], [], [[4, 0]]])
    vectors = run(layer)(ids)
    assert vectors.lod == ids.lod and not table[1].any()
    assert_array_equal(vectors.numpy(), table[[4, 1, 4, 0]])
    assert lf.grad(vectors.sum(), layer.weight).numpy()[:, 0].tolist() == [1, 0, 0, 0, 2]


def test_dropout(run):
    layer, x = nn.Dropout(0.25), lf.tensor(np.ones((400, 10), "float32"), lengths=[400, 0])
    function = run(layer)
    first, second = function(x), function(x)
    assert first.lod == x.lod and (first != second).any()
    assert_allclose(np.unique(first.numpy()), [0, 4 / 3])
    assert 0.22 < (first.numpy() == 0).mean() < 0.28
    layer.eval()
    assert_array_equal(function(x).numpy(), x.numpy())


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(
    ("layers", "directions", "bias", "has_initial"),
    [(1, 1, True, False), (2, 2, True, True), (3, 1, False, True), (1, 2, False, False)],
)
def test_recurrent(run, kind, layers, directions, bias, has_initial):
    layer = kind(4, 3, layers, bidirectional=directions == 2, bias=bias)
    function, is_pair = run(layer), kind is nn.LSTM
    for lengths in BATCHES:
        x, shape = batch(lengths, 4), (1 + is_pair, len(lengths), layers * directions * 3)
        initial = np.random.default_rng(1).normal(size=shape) * has_initial
        given = tuple(initial.astype("float32")) if is_pair else initial[0].astype("float32")
        outputs, final = function(x, given if has_initial else None, return_state=True)
        final = np.array([part.numpy() for part in (final if is_pair else [final])])
        wanted = [recurrent(layer, rows, initial[:, i]) for i, rows in enumerate(x.to_arrays())]
        check(outputs, [rows for rows, _ in wanted])
        assert final.shape == shape
        for i, (_, state) in enumerate(wanted):
            assert_allclose(final[:, i], state, atol=2e-5)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_stepping_equals_the_whole_sequence(run, kind):
    layer, x, state = kind(4, 3, 2), batch([3, 3], 4), None
    wanted, step = layer(x).to_padded()[0], run(layer.step)
    for t in range(3):
        output, state = step(x.to_padded()[0][:, t], state)
        assert_allclose(output.numpy(), wanted[:, t], atol=1e-5)


def test_final_states_of_sentences_are_the_rows_of_documents(run):
    words, sentences = nn.GRU(4, 3), nn.GRU(3, 2)
    x = lf.tensor(batch([6], 4).values, lengths=[[2, 0, 1], [1, 2, 3]])
    result = run(lambda x: sentences(words(x, return_state=True)[1]))(x)
    finals = [recurrent(words, s, np.zeros((1, 3)))[1][0] for d in x.to_arrays() for s in d]
    documents = np.split(np.array(finals), [2, 2])
    check(result, [recurrent(sentences, rows, np.zeros((1, 2)))[0] for rows in documents])


@pytest.mark.parametrize("causal", [False, True])
def test_self_attention(run, causal):
    layer = nn.MultiHeadAttention(4, 2, dropout=0.5).eval()
    function = run(lambda x: layer(x, causal=causal))
    check_on_every_batch(layer, function, lambda x: attention(layer, x, x, x, causal))


@pytest.mark.parametrize("causal", [False, True])
def test_cross_attention(run, causal):
    layer = nn.MultiHeadAttention(4, 2, key_width=3, value_width=5)
    inputs = batch([3, 0, 2, 2], 4), batch([2, 4, 0, 5], 3, 1), batch([2, 4, 0, 5], 5, 2)
    sequences = zip(*(x.to_arrays() for x in inputs), strict=True)
    check(run(layer)(*inputs, causal=causal), [attention(layer, *s, causal) for s in sequences])


@pytest.mark.parametrize(("activation", "first"), [("relu", False), ("gelu", True)])
def test_transformer_encoder_layer(run, activation, first):
    layer = nn.TransformerEncoderLayer(4, 2, 6, activation=activation, norm_first=first).eval()
    function = run(lambda x: layer(x, causal=first))
    check_on_every_batch(layer, function, lambda x: encoder(layer, x, first))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(4, 2, 2, bidirectional=True, dropout=0.3, dtype="float64"),
        lambda: nn.LSTM(4, 2, 2, bidirectional=True, dropout=0.3, dtype="float64"),
        lambda: nn.Conv1d(4, 2, 3, dtype="float64"),
        lambda: nn.TransformerEncoderLayer(4, 2, dropout=0.3, dtype="float64"),
    ],
    ids=["GRU", "LSTM", "Conv1d", "TransformerEncoderLayer"],
)
def test_gradients_match_differences(run, make):
    layer, x, random = make(), batch([3, 0, 4], 4, dtype="float64"), np.random.default_rng(0)

    def loss(x):
        lf.seed(1)  # the same dropout each time
        return ops.sin(layer(x)).sum()

    gradients = run(lambda x: lf.grad(loss(x), layer.parameters()))(x)
    for parameter, gradient in zip(layer.parameters(), gradients, strict=True):
        start, direction, ends = parameter.numpy(), random.normal(size=parameter.shape), []
        for distance in (1e-6, -1e-6):
            parameter.assign(start + distance * direction)
            ends.append(loss(x).item())
        parameter.assign(start)
        slope = (gradient.numpy() * direction).sum()
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, abs=1e-6)
