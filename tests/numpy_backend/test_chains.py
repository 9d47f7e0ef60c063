"""Chains: for few rows, a plan's kernels run from a tape and give the bits of eager code."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lodflow as lf
from lodflow import fluid, nn, ops
from lodflow.fluid import layers
from lodflow_numpy.tuned import arrays, chains, gemm, tape, threads

LENGTHS = [[1], [5], [3, 0, 9], [32], [33], [70, 1, 40]]
FREQUENCIES = np.array([1.0, 0.3, 0.02, 0.001], "float32")


@pytest.fixture(autouse=True)
def played(monkeypatch):
    """The rows of each run that a tape has finished."""
    runs, play = [], tape.Tape.__call__

    def counted(self, rows, inputs):
        results = play(self, rows, inputs)
        runs.append(rows)
        return results

    monkeypatch.setattr(tape.Tape, "__call__", counted)
    monkeypatch.setattr(threads, "MIN_WORK_PER_THREAD", 1)
    monkeypatch.setattr(threads.pool, "size", 3)
    monkeypatch.setattr(gemm, "MAX_CACHED_BYTES", 48 * 50 * 4)  # so some weights are streamed
    with lf.use_backend("numpy"):
        lf.seed(0)
        yield runs


def rows_of(lengths, width=48):
    values = np.random.default_rng(sum(lengths)).normal(size=(sum(lengths), width))
    return lf.tensor(values.astype("float32"), lengths=lengths)


def with_random_weights(module):
    for x in module.parameters():
        x.assign(0.2 * ops.random_normal(x.shape))
    return module.eval()


def encoder(activation="gelu"):
    first = nn.TransformerEncoderLayer(48, 4, 131, activation=activation)
    second = nn.TransformerEncoderLayer(48, 3, 50, norm_first=True)
    return with_random_weights(nn.Sequential(first, second))


class Decoder(nn.Module):
    def __init__(self):
        self.norm, self.joined = nn.RMSNorm(48), nn.Linear(48, 80, bias=False)
        self.gates, self.down = nn.Linear(48, 2 * 67), nn.Linear(67, 48)
        self.distances = nn.Parameter(ops.zeros((9, 6)))

    def forward(self, x, past=None):
        joined = self.joined(self.norm(x))
        positions = ops.sequence_positions(x) if past is None else past.positions
        query, key = (
            ops.rotary(part, positions, FREQUENCIES) for part in (joined[:, :48], joined[:, 48:64])
        )
        settings = {"heads": 6, "kv_heads": 2, "causal": True, "bias": self.distances}
        x = x + ops.attention(query, key, joined[:, 64:], **settings, past=past and past[0])
        gates = self.gates(x)
        return x * self.down(ops.silu(gates[:, :67]) * gates[:, 67:])


class Tagger(nn.Module):
    def __init__(self, recurrent):
        self.recurrent = recurrent(48, 37, 2, bidirectional=True)
        self.out, self.crf = nn.Linear(74, 19), nn.CRF(19)

    def forward(self, x):
        scores = self.out(self.recurrent(x))
        return scores, self.crf.decode(scores)


class Views(nn.Module):
    """Results that are views, that come twice, or that later steps read too."""

    def __init__(self):
        self.first, self.second, self.norm = nn.Linear(48, 90), nn.Linear(45, 45), nn.LayerNorm(45)

    def forward(self, x):
        wide = self.first(x)
        left, right = ops.gelu(wide[:, :45], "tanh"), self.norm(wide[:, 45:])
        last = self.second(ops.relu(left + right))
        return (
            wide[:, 3:9],
            left,
            last,
            last,
            ops.concat([last, x[:, 5:], last * last], 1),
            x[:, :2],
        )


MODELS = {
    "encoder": encoder,
    "int8": lambda: lf.quantize(encoder("relu")),
    "decoder": lambda: with_random_weights(Decoder()),
    "views": lambda: with_random_weights(Views()),
    "gru": lambda: with_random_weights(Tagger(nn.GRU)),
    "lstm": lambda: with_random_weights(Tagger(nn.LSTM)),
}


def assert_same(found, expected):
    pairs = zip(*(x if isinstance(x, tuple) else [x] for x in (found, expected)), strict=True)
    for x, y in pairs:
        np.testing.assert_array_equal(x.numpy(), y.numpy(), strict=True)
        assert x.lod == y.lod


@pytest.mark.parametrize("name", MODELS)
def test_a_tape_has_the_bits_of_eager_code(name, played, monkeypatch):
    model = MODELS[name]()
    compiled, inputs = lf.compile(model), [rows_of(lengths) for lengths in LENGTHS]
    for count in (1, 3):
        monkeypatch.setattr(threads.pool, "size", count)
        # No run may write over the results of an earlier one.
        for x, found in zip(inputs, [compiled(x) for x in inputs], strict=True):
            assert_same(found, model(x))
    taken = [x for x in LENGTHS if len(x) == 1 or name not in ("gru", "lstm")]
    assert set(played) == {rows for rows in map(sum, taken) if rows <= chains.MAX_ROWS}


@pytest.mark.parametrize("name", MODELS)
def test_a_tape_touches_nothing_outside_its_arrays(name, played, monkeypatch, fenced):
    """A stray access ends the process; a read of memory that was never written gives NaN."""
    model, inputs = MODELS[name](), [rows_of(lengths) for lengths in LENGTHS]
    compiled, expected = lf.compile(model), [model(x) for x in inputs]
    monkeypatch.setattr(arrays, "empty", lambda shape, dtype: fenced(shape, dtype, True))
    for x, want in zip(inputs, expected, strict=True):
        assert_same(compiled(x), want)
    assert played


def test_a_tape_reads_a_growing_cache(played):
    model = MODELS["decoder"]()
    compiled, caches = lf.compile(model), [nn.KeyValueCache(1, 16) for _ in range(2)]
    steps = [[7, 2, 40], [1, 1, 1], [1, 0, 5], [1, 1, 1], [30, 0, 0]]
    for lengths in steps:
        x, pasts = rows_of(lengths), [cache.extend(lengths) for cache in caches]
        assert_same(compiled(x, pasts[0]), model(x, pasts[1]))
        for cache in caches:
            cache.select([2, 0, 0])
    assert played == list(map(sum, steps))


@pytest.mark.parametrize("name", ["encoder", "gru"])
@pytest.mark.parametrize("change", ["assign", "step", "compiled step"])
def test_a_tape_follows_its_weights(name, change, played):
    model, x = MODELS[name](), rows_of([6])
    compiled, optimizer = lf.compile(model), lf.optim.SGD(model.parameters(), 0.01)

    def step():
        optimizer.minimize(sum((weight * weight).sum() for weight in model.parameters()))

    changes = {"assign": lambda: with_random_weights(model), "step": step}
    update = changes.get(change) or lf.compile(step)
    for _ in range(2):
        played.clear()
        for _ in range(2):
            assert_same(compiled(x), model(x))
        assert played
        update()


def test_many_rows_no_rows_and_a_profile_go_op_by_op(played):
    model = encoder()
    compiled = lf.compile(model)
    for lengths in ([chains.MAX_ROWS + 1], [0]):
        assert_same(compiled(rows_of(lengths)), model(rows_of(lengths)))
    with lf.profile(quiet=True) as found:
        assert_same(compiled(rows_of([4])), model(rows_of([4])))
    assert not played and "attention" in {op for op, *_ in found.rows()}


def test_callers_in_several_threads_share_a_tape(played):
    model = encoder()
    compiled, inputs = lf.compile(model), [rows_of([1 + at % 40]) for at in range(120)]

    def run(x):
        with lf.use_backend("numpy"):
            return compiled(x)

    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(inputs, list(pool.map(run, inputs)), strict=True):
            assert_same(found, model(x))
    assert len(played) == len(inputs)


@pytest.mark.parametrize("cell", ["gru", "origin_gru", "lstm", "peephole_lstm"])
def test_fluids_recurrent_layers(cell, played):
    def direction(x, reverse):
        if "gru" in cell:
            options = {"is_reverse": reverse, "origin_mode": cell != "gru"}
            return layers.dynamic_gru(layers.fc(x, 3 * 21), 21, **options)
        options = {"is_reverse": reverse, "use_peepholes": cell != "lstm"}
        return layers.concat(layers.dynamic_lstm(layers.fc(x, 4 * 21), 4 * 21, **options), 1)

    main, startup, place = fluid.Program(), fluid.Program(), fluid.CPUPlace()
    with fluid.program_guard(main, startup), fluid.scope_guard(fluid.Scope()):
        x = fluid.data("x", [None, 48], lod_level=1)
        out = layers.fc(layers.concat([direction(x, False), direction(x, True)], 1), 40, act="relu")
        executor = fluid.Executor(place)
        executor.run(startup)

        def run(values, lengths):
            feed = {"x": fluid.create_lod_tensor(values, [lengths], place)}
            return np.array(executor.run(main, feed, [out], return_numpy=False)[0])

        values = rows_of([16]).numpy()
        together = run(values, [11, 5])
        assert not played
        np.testing.assert_array_equal(run(values[:11], [11]), together[:11])
        np.testing.assert_array_equal(run(values[11:], [5]), together[11:])
        assert played == [11, 5]


def test_a_model_of_two_layers_has_a_tape(played):
    model, x = nn.Sequential(nn.Linear(48, 40), ops.gelu, nn.Linear(40, 40)), rows_of([3])
    assert_same(lf.compile(model)(x), model(x))
    assert played == [3]


def test_op_by_op_a_chain_drops_each_input_after_its_last_use(monkeypatch):
    model = nn.Sequential(*(nn.Linear(48, 48) for _ in range(4)))
    compiled, made, most = lf.compile(lambda x: model(x - 1)), [], []

    def empty(shape, dtype):
        most.append(sum(each() is not None for each in made))
        result = np.empty(shape, dtype)
        made.extend([weakref.ref(result)] * (shape == (1000, 48)))
        return result

    monkeypatch.setattr(arrays, "empty", empty)
    compiled(rows_of([1000]))
    assert len(made) == 5 and max(most) == 2
