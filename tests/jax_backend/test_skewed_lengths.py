"""Memory, work and compilations where lengths differ widely or keep growing."""

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops
from lodflow_jax import device, scans


@pytest.fixture(autouse=True)
def _on_jax():
    with lf.use_backend("jax"):
        yield


@pytest.fixture
def scratch_bytes(monkeypatch):
    """The temporary memory of each executable that is compiled from now on."""
    found, compile = [], device.XlaDevice.compile

    def recording(*arguments):
        executable = compile(*arguments)
        found.append(executable.memory_analysis().temp_size_in_bytes)
        return executable

    monkeypatch.setattr(device.XlaDevice, "compile", recording)
    return found


def rows(lengths, width, **options):
    values = np.random.default_rng(0).normal(size=(sum(lengths), width)).astype("float32")
    return lf.tensor(values, lengths=lengths, **options)


def assert_as_on_numpy(function, *inputs):
    lf.seed(0)
    found = [x.numpy() for x in lf.compile(function)(*inputs)]
    lf.seed(0)
    with lf.use_backend("numpy", kernels=["plain"]):
        for ours, theirs in zip(found, lf.compile(function)(*inputs), strict=True):
            size = np.abs(theirs.numpy()).max()
            np.testing.assert_allclose(ours, theirs.numpy(), atol=3e-5 * size)


def test_one_long_sequence_needs_no_square_of_memory(scratch_bytes):
    def train(x, bias):
        options = {"heads": 2, "kv_heads": 1, "window": (700, 300), "dropout": 0.1}
        out = ops.attention(*ops.split(x, [8, 4, 4]), bias=bias, **options)
        return out, *lf.grad(ops.sin(out).sum(), [x, bias])

    bias = rows([9], 2).values.numpy()
    x = rows([3, 4000, 0, *[8] * 30], 16, requires_grad=True)
    assert_as_on_numpy(train, x, lf.tensor(bias, requires_grad=True))
    assert max(scratch_bytes) < 4000 * 4000 * 4 // 2


def test_decoding_is_not_compiled_for_each_token():
    cache, token = nn.KeyValueCache(1, 2), rows([1, 1], 2)
    step = lf.compile(lambda x, past: ops.attention(x, x, x, past=past[0]))
    step(token, cache.extend([1, 1]))
    before = len(lf.compilations())
    for _ in range(60):
        out = step(token, cache.extend([1, 1]))
    assert len(lf.compilations()) == before
    np.testing.assert_allclose(out.numpy(), token.numpy(), rtol=1e-5)


def test_phases_cover_the_steps_and_only_skew_makes_them():
    assert scans._edges(np.zeros(0, int)) == [0, 0, 0, 0]
    assert scans._edges(np.arange(200, 0, -1)) == [0, 200, 200, 200]
    assert scans._edges(np.repeat([5000, 100, 1], [4, 50, 1000])) == [0, 4, 54, 1054]
    rng = np.random.default_rng(0)
    for _ in range(200):  # a later phase of a few steps would be taken for padding
        active = np.repeat(
            np.sort(2 ** rng.integers(15, size=4))[::-1], 3 ** rng.integers(7, size=4)
        )
        assert all(count == 0 or count > 24 for count in np.diff(scans._edges(active))[1:])


@pytest.mark.parametrize(
    "lengths",
    [
        [2] * 200 + [0, 900] + [3] * 200,
        pytest.param([2] * 3000 + [30] * 90 + [600, 0], marks=pytest.mark.full),
    ],
    ids=["two phases", "three phases"],
)
def test_a_scan_over_skewed_lengths_is_not_padded_to_the_longest(scratch_bytes, lengths):
    def train(x, start, weight):
        outputs, final = ops.scan(lambda h, row: [ops.tanh(h * weight + row)] * 2, x, start)
        loss = ops.sin(outputs).sum() + (final * final).sum()
        return outputs, final, *lf.grad(loss, [x, start, weight])

    start = lf.tensor(rows([len(lengths)], 8).numpy(), requires_grad=True)
    weight = lf.tensor(np.full(8, 0.5, "float32"), requires_grad=True)
    assert_as_on_numpy(train, rows(lengths, 8, requires_grad=True), start, weight)
    assert max(scratch_bytes) < len(lengths) * max(lengths) * 8 * 4 // 4


def test_a_check_in_a_late_phase_names_its_id():
    ids = lf.tensor([[0] * 90 + [7]] + [[1]] * 100)
    scan = lf.compile(lambda x: ops.scan(lambda _, item: (None, ops.one_hot(item, 2)), x, None))
    with pytest.raises(errors.IndexRangeError, match="id 7 "):
        scan(ids)


def test_an_eager_scan_is_not_compiled_for_each_length():
    def sums(longest):
        x, start = rows([longest, 3], 5), np.zeros((2, 5), "float32")
        found = ops.scan(lambda total, row: [total + row] * 2, x, start)[0].numpy()
        wanted = np.concatenate([each.cumsum(0) for each in x.to_arrays()])
        np.testing.assert_allclose(found, wanted, atol=1e-5)
        return len(lf.compilations())

    assert sums(19) == sums(17)
