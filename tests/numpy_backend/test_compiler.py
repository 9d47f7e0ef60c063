"""Registration, the compiler's cache, and other processors."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lodflow as lf
import lodflow_numpy
from lodflow import ops

ERF = (
    "from lodflow_numpy.tuned.activations import erf; import numpy; print(erf(numpy.ones(1, 'f')))"
)


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_set_is_on_by_default_and_declines_other_types():
    with lf.use_backend("numpy") as backend:
        assert backend.kernel_sets == ("numba", "plain")
        x = lf.tensor(np.arange(6).reshape(3, 2), lengths=[2, 1])
        assert ops.sequence_pool(x, "sum").numpy().tolist() == [[2, 4], [4, 5]]
        assert ops.gather(x.values, [2]).numpy().tolist() == [[4, 5]]


def test_the_plugin_module_loads_no_compiler():
    python("-c", "import sys, lodflow_numpy.plugin; assert 'numba' not in sys.modules")


@pytest.fixture
def installed_copy(tmp_path):
    source, ignore = Path(lodflow_numpy.__file__).parent, shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / "lodflow_numpy", ignore=ignore)


def test_the_cache_is_used_but_never_stale(installed_copy, tmp_path):
    settings = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert "0.8427" in python("-c", ERF, **settings)
    assert "data loaded" in python("-c", ERF, **settings, NUMBA_DEBUG_CACHE="1")
    helper = installed_copy / "tuned" / "jit" / "maths.py"
    helper.write_text(helper.read_text().replace("1.12837927", "100.0"))
    assert "[1.]" in python("-c", ERF, **settings)


@pytest.mark.full
def test_only_a_cold_start_says_that_it_compiles(tmp_path):
    wanted = "import sys; sys.stderr = sys.stdout; import lodflow_core.backend as b; "
    script = f"{wanted}b.cold_start.is_wanted = True; {ERF}"
    counts = [python("-c", script, NUMBA_CACHE_DIR=str(tmp_path)).count("compiling") for _ in "ab"]
    assert counts == [1, 0]


def flipped(data):
    """Where the machine code is, so that the file still unpickles."""
    at = max(data.find(b"ELF") + 80, 20)
    return data[:at] + bytes(255 - byte for byte in data[at : at + 32]) + data[at + 32 :]


@pytest.mark.full
def test_a_damaged_cache_entry_is_replaced(tmp_path):
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    python("-c", ERF, **settings)
    for suffix, damage in (("nbi", lambda data: data[: len(data) // 2]), ("nbc", flipped)):
        (path,) = tmp_path.rglob(f"*.{suffix}")
        path.write_bytes(damage(path.read_bytes()))
        printed = python("-c", ERF, **settings)
        assert "data saved" in printed and "0.8427" in printed
    assert "data loaded" in python("-c", ERF, **settings)


def test_kernels_run_where_no_cache_can_be_written(installed_copy, tmp_path):
    blocked = installed_copy / "tuned" / "__pycache__"
    blocked.touch()  # a file in the folder's place stops even the superuser
    places = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], str(blocked))
    assert "0.8427" in python("-c", ERF, PYTHONPATH=str(tmp_path), **places)


@pytest.mark.full
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86")
@pytest.mark.parametrize("features", ["+sse2", "+avx,+avx2,+fma,+f16c"])
def test_narrower_vectors(features):
    folder = Path(__file__).parent
    names = "agreement", "special_values", "memory_safety", "chains"
    files = [str(folder / f"test_{name}.py") for name in names]
    python("-m", "pytest", "-q", *files, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES=features)
