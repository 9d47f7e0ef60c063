import copy
import pickle
import weakref

import numpy as np
import pytest

import lodflow as lf
from lodflow import nn, ops

WORDS = [[4, 8, 15, 0], [], [16, 23, 42]]


class Model(nn.Module):
    def __init__(self, dtype="float32"):
        self.embed = nn.Embedding(50, 32, padding_id=0, dtype=dtype)
        self.gru = nn.GRU(32, 16, bidirectional=True, dtype=dtype)
        self.lstm = nn.LSTM(32, 32, 2, dtype=dtype)
        self.layer = nn.TransformerEncoderLayer(32, 2, dropout=0, dtype=dtype)

    def forward(self, words):
        x = self.embed(words)
        return self.embed.attend(self.layer(x + self.lstm(self.gru(x))))


def error(found, expected):
    return np.linalg.norm(np.asarray(found) - np.asarray(expected)) / np.linalg.norm(
        np.asarray(expected)
    )


@pytest.fixture(autouse=True)
def seeded():
    lf.seed(0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_model_keeps_its_results_in_fewer_bytes(dtype):
    model, words = Model(dtype), lf.tensor(WORDS)
    compiled = lf.compile(model)
    expected = compiled(words)
    assert lf.quantize(model) is model
    found = model(words)
    assert (found.dtype, found.lod) == (expected.dtype, expected.lod)
    assert 1e-3 < error(found.astype("float64"), expected.astype("float64")) < 0.03
    assert error(compiled(words).astype("float64"), found.astype("float64")) < 1e-5
    assert {x.dtype.name for x in model.state_dict().values() if x.ndim > 1} == {"uint8"}


def test_a_row_does_not_depend_on_its_batch():
    layer = lf.quantize(nn.Linear(70, 33))
    x = np.random.default_rng(0).standard_t(2, (120, 70)).astype("float32")
    np.testing.assert_array_equal(layer(x).numpy(), [layer(row).numpy() for row in x])


def test_an_outlier_does_not_coarsen_its_row():
    layer, x = nn.Linear(512, 64, bias=False), np.random.default_rng(0).normal(size=(9, 512))
    layer.weight.assign(layer.weight.numpy() * (np.arange(512) != 7)[:, None])
    x[:, 7] = 200
    expected = layer(x := x.astype("float32")).numpy()
    assert error(lf.quantize(layer)(x), expected) < 0.03


def test_files_and_copies(tmp_path):
    model, words = lf.quantize(Model()).eval(), lf.tensor(WORDS)
    lf.io.save_checkpoint(tmp_path / "weights", model)
    lf.io.save_program(tmp_path / "program.safetensors", model, words)
    from_file, from_dict = lf.quantize(Model()), lf.quantize(Model())
    compiled = lf.compile(from_dict)
    compiled(words)
    lf.io.load_checkpoint(tmp_path / "weights", from_file)
    from_dict.load_state_dict(model.state_dict())
    program = lf.io.load_program(tmp_path / "program.safetensors")
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for other in (from_file, compiled, program, *copies, lf.quantize(model)):
        assert error(other(words), model(words)) < 1e-5
    with pytest.raises(lf.errors.CheckpointError, match="quantize"):
        Model().load_state_dict(model.state_dict())
    with pytest.raises(lf.errors.CheckpointError, match="quantize"):
        model.load_state_dict(Model().state_dict())


def test_floats_are_released_and_shared_weights_stay_shared():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    floats = weakref.ref(first.weight)
    lf.quantize(nn.Sequential(first, second))
    assert floats() is None
    assert first.weight is second.weight


def test_code_that_reads_a_weight_gets_its_floats():
    embed, x = nn.Embedding(20, 8), ops.ones((3, 8))
    table = embed.weight.numpy()
    weight = lf.quantize(embed).weight
    assert weight.shape == (20, 8)
    np.testing.assert_allclose(weight.numpy(), table, 0, np.abs(table).max() / 253)
    for found in (x @ weight.T, ops.linear(x, ops.transpose(weight)), (x[0] * weight).sum(1)):
        assert error(found, x.numpy()[: found.ndim * 2 - 1] @ table.T) < 0.01


def test_gradients_reach_the_input_and_the_bias():
    layer = lf.quantize(nn.Linear(6, 4))
    x = lf.tensor(np.arange(18, dtype="float32").reshape(3, 6), requires_grad=True)
    d_x, d_bias = lf.grad(layer(x).sum(), [x, layer.bias])
    np.testing.assert_allclose(d_x.numpy(), [layer.weight.numpy().sum(1)] * 3, 1e-5, 1e-6)
    assert d_bias.tolist() == [3] * 4
    assert [name for name, _ in layer.named_parameters()] == ["bias"]


@pytest.mark.parametrize("kernels", [["plain"], None])
def test_what_is_not_finite_stays_visible(kernels):
    layer, x = nn.Linear(5, 3), np.ones((3, 5), "float32")
    weight = np.ones((5, 3))
    weight[2, 1], x[0, 4], x[1, 0] = np.inf, np.nan, -np.inf
    layer.weight.assign(weight)
    with lf.use_backend("numpy", kernels=kernels):
        found = np.isnan(lf.quantize(layer)(x).numpy())
    assert found.tolist() == [[True] * 3, [True] * 3, [False, True, False]]


def test_weights_of_another_size_are_refused_though_they_pad_alike():
    for make in (lambda size: nn.Linear(size, 4), lambda size: nn.Embedding(4, size)):
        for saved, own in (64, 50), (50, 64):
            state = lf.quantize(make(saved)).state_dict()
            with pytest.raises(lf.errors.CheckpointError, match=f"{saved}.*{own}"):
                lf.quantize(make(own)).load_state_dict(state)


def test_mistakes():
    layer = lf.quantize(nn.Linear(4, 2))
    with pytest.raises(lf.errors.ArgumentTypeError, match="not a module"):
        lf.quantize(ops.ones((4, 2)))
    with pytest.raises(lf.errors.ArgumentTypeError, match="quantised"):
        layer.weight.assign(np.ones((4, 2)))
    with pytest.raises(lf.errors.ShapeError, match="4 features"):
        layer(ops.ones((3, 5)))
    with pytest.raises(lf.errors.DTypeError, match="float64"):
        layer(np.ones((3, 4)))
    with pytest.raises(lf.errors.IndexRangeError, match="5 rows"):
        lf.quantize(nn.Embedding(5, 4))(lf.tensor([5]))


def test_small_float16_weights_are_within_half_a_step():
    weight = np.random.default_rng(0).uniform(-1, 1, (64, 40)) * np.geomspace(1e-6, 1e-2, 40)
    layer = lf.quantize(lf.nn.Linear.from_weights(weight := weight.astype("float16")))
    steps = np.abs(weight).max(0).astype(float) / 127 + 2.0**-24
    assert (np.abs(layer.weight.numpy().astype(float) - weight) <= 0.6 * steps).all()
