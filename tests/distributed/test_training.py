"""Real ranks against one process that trains on the joined batches."""

import importlib.util
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import lodflow as lf

HERE = Path(__file__).parent
spec = importlib.util.spec_from_file_location("tagger", HERE / "jobs/tagger.py")
tagger = importlib.util.module_from_spec(spec)
spec.loader.exec_module(tagger)

full = pytest.mark.full
# With 2 rows, the third rank never has a batch.
WAYS = ["sgd-eager-13", "sgd-compiled-13", "adam-compiled-13", "adam-halves-13", "adam-eager-2"]
CHECKS = re.findall(r"^def (check_\w+)", (HERE / "jobs/calls.py").read_text(), re.MULTILINE)


def require(backend):
    if backend == "jax":
        pytest.importorskip("jax")
    if backend == "emulated" and not shutil.which("g++"):
        pytest.skip("the CUDA emulation needs g++")


def one_process(ranks, optimizer, mode, rows):
    lf.seed(0)
    model = tagger.Tagger()
    optimizer, losses = tagger.OPTIMIZERS[optimizer](model.parameters()), []
    batches = tagger.batched(tagger.sentences(int(rows)), ranks * tagger.BATCH)
    for batch in [*batches, *batches]:
        optimizer.minimize(loss := model(*batch))
        losses.append(loss.item())
    return {**tagger.state_of(model), "losses": losses}


def saved(folder, name, rank):
    with np.load(folder / f"{name}.{rank}.npz") as arrays:
        return dict(arrays)


def assert_close(found, wanted):
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], rtol=2e-5, atol=2e-6, err_msg=name)


@pytest.mark.parametrize(
    ("backend", "ranks"),
    [
        pytest.param("numpy", 1, marks=full),
        ("numpy", 2),
        pytest.param("numpy", 3, marks=full),
        pytest.param("jax", 2, marks=full),
        pytest.param("emulated", 2, marks=full),
    ],
)
def test_ranks_match_one_process(launch, tmp_path, backend, ranks):
    require(backend)
    launch(ranks, tmp_path, "train.py", backend, *WAYS)
    for way in WAYS:
        first = saved(tmp_path, way, 0)
        assert_close(first, one_process(ranks, *way.split("-")))
        # There the ranks compile different programs, which XLA may round differently.
        compare = assert_close if backend == "jax" and "halves" in way else np.testing.assert_equal
        for rank in range(1, ranks):
            compare(saved(tmp_path, way, rank), first)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=full)])
def test_a_killed_job_resumes_as_if_it_had_not_stopped(launch, tmp_path, ranks):
    result = launch(ranks, tmp_path, "resume.py", "killed", fails=True)
    assert "rank 1" in result.stderr and not list(tmp_path.glob("killed.*"))
    launch(ranks, tmp_path, "resume.py", "resumed")
    for rank in range(ranks):
        unbroken = saved(tmp_path, "unbroken", rank)
        assert all(np.isfinite(array).all() for array in unbroken.values())
        for start in range(1, 6):
            np.testing.assert_equal(saved(tmp_path, f"from{start}", rank), unbroken)


@pytest.mark.parametrize(
    ("backend", "ranks"),
    [
        ("numpy", 3),
        pytest.param("numpy", 2, marks=full),
        pytest.param("jax", 2, marks=full),
        pytest.param("emulated", 2, marks=full),
    ],
)
def test_the_calls_among_ranks(launch, tmp_path, backend, ranks):
    require(backend)
    checks = [name for name in CHECKS if "workers" not in name or (backend, ranks) == ("numpy", 2)]
    assert launch(ranks, tmp_path, "calls.py", backend, *checks).stdout.split() == checks


@pytest.mark.full
def test_fluids_trainers_match_one(launch, tmp_path):
    for ranks in (2, 1):
        launch(ranks, tmp_path, "fluid_trainers.py")
    assert_close(saved(tmp_path, 2, 0), saved(tmp_path, 1, 0))
    np.testing.assert_equal(saved(tmp_path, 2, 1), saved(tmp_path, 2, 0))


@full
def test_the_g2p_example_trains_one_model(launch, tmp_path):
    rng = np.random.default_rng(0)
    words = {"".join(rng.choice(list("abcde"), rng.integers(2, 6))) for _ in range(1500)}
    (tmp_path / "words").write_text("\n".join(f"{w} {' '.join(w.upper())}" for w in sorted(words)))
    script = HERE.parents[1] / "examples/g2p.py"
    output = launch(2, tmp_path, script, "--data", "words", "--epochs", "3", "bead").stdout
    (error,) = re.findall(r"phoneme error ([\d.]+)%", output)
    assert float(error) < 5 and "2 ranks" in output and re.search(r"bead +B E A D", output)


@full
def test_the_manuals_example_runs_on_two_ranks(launch, tmp_path):
    text = (HERE.parents[1] / "docs/distributed.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    assert launch(2, tmp_path, tmp_path / "page.py").stdout.count("epoch 2") == 1
