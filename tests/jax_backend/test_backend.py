import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, models, nn, ops
from lodflow_jax import regions


@pytest.fixture(autouse=True)
def _on_jax():
    with lf.use_backend("jax"):
        yield


class Classifier(nn.Module):
    def __init__(self):
        self.embed, self.gru = nn.Embedding(50, 6), nn.GRU(6, 5, bidirectional=True)
        self.dropout, self.out = nn.Dropout(0.2), nn.Linear(10, 2)

    def forward(self, words):
        return self.out(self.dropout(ops.sequence_pool(self.gru(self.embed(words)), "max")))


def trainer():
    model = Classifier()
    optimizer = lf.optim.Adam(model.parameters(), lf.optim.warmup(0.01, 3), clip_norm=1.0)

    def step(words, labels):
        loss = ops.cross_entropy(model(words), labels)
        optimizer.minimize(loss)
        return loss

    return model, optimizer, lf.compile(step)


def batches(count, size=64):
    rng = np.random.default_rng(0)
    for _ in range(count):
        lengths = rng.lognormal(np.log(20), 0.7, size).round().clip(1, 200).astype(int)
        yield lf.tensor(rng.integers(50, size=lengths.sum()), lengths=lengths), lengths % 2


def compiled_during(work):
    before = len(lf.compilations())
    work()
    return lf.compilations()[before:]


@pytest.fixture
def launches(monkeypatch):
    calls, real = [], regions.RegionProgram.__call__
    monkeypatch.setattr(regions.RegionProgram, "__call__", lambda *a: calls.append(a) or real(*a))
    return calls


@pytest.mark.parametrize("count", [10, pytest.param(1000, marks=pytest.mark.full)])
def test_fresh_lengths_cause_few_compilations_and_each_has_its_reason(count):
    step = trainer()[2]
    first, *later = compiled_during(lambda: [step(*batch) for batch in batches(count)])
    assert len(later) < min(12, count // 2)
    assert "first run" in first.reason and "test_backend.py" in first.what
    assert all("is above" in each.reason or "far below" in each.reason for each in later)


def test_a_step_is_one_call_that_donates_its_state(launches):
    model, _, step = trainer()
    batch = next(batches(1, 4))
    step(*batch)
    buffer, kept = model.embed.weight.storage.buffer, model.out.weight.detach()
    values = kept.numpy()
    launches.clear()
    step(*batch)
    assert len(launches) == 1
    assert buffer.is_deleted()
    np.testing.assert_array_equal(kept.numpy(), values)


def test_a_scan_with_a_branch_and_their_gradient_are_one_call(launches):
    @lf.compile
    def gradient(x):
        def step(h, row):
            return ops.cond(row.sum() > 0, lambda: h + row, lambda: h * 2), None

        return lf.grad(ops.scan(step, x, ops.zeros(x.lod.count()))[1].sum(), x)

    found = gradient(lf.tensor([[1.0, -1.0, 1.0], [2.0]], requires_grad=True))
    assert (found.tolist(), len(launches)) == ([[2, 0, 1], [1]], 1)


def test_a_size_that_depends_on_values_ends_a_region_and_the_rest_is_compiled(launches):
    function = lf.compile(lambda x: ops.sequence_pool(ops.sequence_filter(x, x * 2 > 3) + 1, "sum"))
    assert function([[1, 2, 3], [0]]).tolist() == [7, 0]
    assert len(launches) == 2


def test_eager_ops_are_compiled_for_buckets_too():
    layer = nn.GRU(3, 3)

    def run(rows):
        x = lf.tensor(np.ones((rows, 3), "float32"), lengths=[rows - 20, 20])
        return lf.grad(ops.sequence_pool(layer(x), "mean").sum(), layer.parameters())

    run(47)
    assert compiled_during(lambda: [run(rows) for rows in range(41, 47)]) == []


def test_a_check_counts_only_in_the_branch_that_is_taken():
    table = lf.tensor(np.arange(3.0))

    @lf.compile
    def look_up(flag, ids, other):
        return ops.cond(flag, lambda: (ops.gather(table, ids) + other).sum(), lambda: table[2])

    bad_id, bad_size = ([7], np.ones(1)), ([0, 1], np.ones(3))
    for inputs, error in ((bad_id, errors.IndexRangeError), (bad_size, errors.ShapeError)):
        assert look_up(lf.tensor(False), *inputs).item() == 2
        with pytest.raises(error):
            look_up(lf.tensor(True), *inputs)


def test_a_bad_id_deep_in_nested_scans_gives_numpy_s_error():
    table = lf.tensor(np.ones((5, 2), "float32"))

    def sentence(h, words):
        return ops.scan(lambda h, word: (h + ops.embedding(word, table), None), words, h)[1], None

    read = lf.compile(lambda x: ops.scan(sentence, x, ops.zeros((x.lod.count(0), 2)), level=0)[1])
    messages = []
    for name in ("numpy", "jax"):
        with lf.use_backend(name), pytest.raises(errors.IndexRangeError, match="id 9") as caught:
            read([[[1], [2, 3, 4]], [[0, 0], [1, 1, 9], [8]]])
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_wide_types_are_exact_and_jax_s_settings_stay_as_they_were():
    before = dict(jax.config.values)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert lf.compile(lambda x: x * 3 + 1)([2**60 + 1]).item() == 3 * 2**60 + 4
        assert (lf.tensor(np.ones(1)) + 1e-15).item() == 1 + 1e-15
    assert jax.numpy.ones(1).dtype == np.float32
    assert dict(jax.config.values) == before


@pytest.mark.parametrize(("first", "second"), [("numpy", "jax"), ("jax", "numpy")])
def test_a_checkpoint_resumes_on_the_other_backend(first, second, tmp_path):
    batch, path = next(batches(1, 4)), tmp_path / "run.safetensors"
    with lf.use_backend(first):
        model, optimizer, step = trainer()
        step(*batch)
        lf.io.save_checkpoint(path, model, optimizer)
        unbroken = [step(*batch).item() for _ in range(3)]
    with lf.use_backend(second):
        model, optimizer, step = trainer()
        lf.io.load_checkpoint(path, model, optimizer)
        np.testing.assert_allclose([step(*batch).item() for _ in range(3)], unbroken, rtol=1e-4)


def python(code, **environment):
    environment = os.environ | {"LODFLOW_BACKEND": "jax"} | environment
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    return done.stdout.strip(), done.stderr


@pytest.mark.full
def test_a_second_process_finds_the_code_in_the_persistent_cache(tmp_path):
    code = (
        "import lodflow as lf, lodflow_jax.cache as cache; cache._SHORTEST_SECONDS = 0;"
        "lf.compile(lambda x: lf.ops.sequence_softmax(x))([[1.0], [2.0, 3.0]]);"
        "print(*(each.from_cache for each in lf.compilations()))"
    )
    runs = [
        python(code, LODFLOW_CACHE_DIR=str(tmp_path), LODFLOW_LOG_COMPILATIONS="1")
        for _ in range(2)
    ]
    assert [output for output, _ in runs] == ["False", "True"]
    assert runs[1][1].startswith("lodflow compiled") and runs[1][1].count("\n") == 1


@pytest.mark.parametrize("size", [0, 100])
def test_a_cache_entry_that_was_cut_short_is_replaced(tmp_path, monkeypatch, size):
    def is_from_cache():
        lf.compile(ops.sin)([1.0]).numpy()
        jax.clear_caches()
        return lf.compilations()[-1].from_cache

    monkeypatch.setenv("LODFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("lodflow_jax.cache._SHORTEST_SECONDS", 0)
    is_from_cache()
    (entry,) = (tmp_path / "xla").iterdir()
    entry.write_bytes(entry.read_bytes()[:size])
    others = [entry.with_name(name) for name in ("notes-cache", f"jit_step-{'0' * 64}-cache")]
    for other in others:
        other.write_text("not lodflow's")
    assert [is_from_cache(), is_from_cache()] == [False, True]
    assert all(other.exists() for other in others)


def test_minilms_architecture_gives_the_cpus_embeddings():
    folder = Path(__file__).parents[1] / "fixtures" / "models" / "bert-embed"
    texts = ["the ferry left late.", "fog", "", "where is my parcel? it"]
    found = models.Embedder(folder)(texts)
    assert lf.compilations()
    with lf.use_backend("numpy", kernels=["plain"]):
        np.testing.assert_allclose(found, models.Embedder(folder)(texts), 0, 1e-5)


def test_the_profiler_waits_for_the_result():
    x, work = ops.ones((600, 600)), lf.compile(lambda x: ops.sin(ops.sin(x @ x) @ x))
    with lf.profile(quiet=True):
        assert work(x).storage.buffer.is_ready()


def test_sums_are_compiled_to_be_deterministic(monkeypatch):
    seen, real = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *x: seen.append(x[1]) or real(*x))
    lf.compile(ops.cos)([1.0])
    assert seen == [{"xla_gpu_exclude_nondeterministic_ops": True}]


def test_running_out_of_memory_is_an_error_that_keeps_the_state():
    total, x = lf.Variable([1.0]), ops.ones((1 << 23, 1))
    with pytest.raises(errors.SizeError, match="out of memory"):
        (x @ x.T).numpy()
    with pytest.raises(errors.SizeError, match="out of memory"):
        lf.compile(lambda x: (total.assign(total + 1), x @ x.T))(x)
    assert total.tolist() == [1]


@pytest.mark.full
def test_state_lives_on_the_chosen_device_and_products_keep_full_precision():
    code = (
        "import jax, lodflow as lf; w = lf.Variable([[1.0]]); seen = [];"
        "real = jax.numpy.matmul;"
        "jax.numpy.matmul = lambda *a, precision, **_: seen.append(precision) or real(*a);"
        "lf.compile(lambda: w.assign(w @ w))(); print(w.storage.buffer.device.id, *seen)"
    )
    two = {"JAX_NUM_CPU_DEVICES": "2", "LODFLOW_BACKEND": "jax:cpu:1"}
    assert python(code, **two)[0] == "1 highest"
    assert python(code, LODFLOW_JAX_PRECISION="default")[0] == "0 default"


def test_a_device_that_is_not_there_is_an_error():
    with pytest.raises(errors.BackendError, match="no device 'cpu:99'"):
        lf.set_backend("jax:cpu:99")


def test_an_exact_quotient_is_exact():
    wanted = np.arange(1, 200, dtype="float32")
    with lf.use_backend("jax"):
        for quotient in lf.compile(lambda x: (x / 41, x / x[0]))(41 * wanted):
            np.testing.assert_array_equal(quotient.numpy(), wanted)
