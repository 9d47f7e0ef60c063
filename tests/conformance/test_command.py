"""`lodflow conformance`, as a user runs it."""

import os
import re
import subprocess
import sys

import pytest

WRONG_PLUGIN = """
import numpy as np
from lodflow_core.backend import Kernels, KernelSet, hookimpl

def load():
    kernels = Kernels()
    kernels.add("cos")(np.sin)
    return kernels

@hookimpl
def lodflow_kernel_sets(backend_name):
    return [KernelSet("wrong", load, priority=1000)]
"""


@pytest.fixture
def conformance(tmp_path):
    def run(*arguments, **environment):
        return subprocess.run(
            [sys.executable, "-B", "-m", "lodflow", "conformance", *arguments],
            cwd=tmp_path,
            env={**os.environ, "LODFLOW_BACKEND": "", **environment},
            capture_output=True,
            text=True,
        )

    return run


def test_it_ignores_the_users_pytest_settings_and_writes_nothing(conformance, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (tmp_path / "conftest.py").write_text("raise SystemExit('the conftest was read')\n")
    result = conformance("-k", "cumsum", PYTEST_ADDOPTS="--nonsense", PYTEST_PLUGINS="missing")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.match(r"numpy:plain +\d+ passed, 0 failed in", result.stdout)
    assert re.fullmatch(r"[1-9]\d* passed, 0 failed", result.stdout.splitlines()[-1])
    assert {path.name for path in tmp_path.iterdir()} == {"pytest.ini", "conftest.py"}


def test_a_plugins_wrong_kernel_fails_only_its_own_configuration(conformance, tmp_path):
    (tmp_path / "wrong_plugin.py").write_text(WRONG_PLUGIN)
    about = tmp_path / "wrong_plugin-1.dist-info"
    about.mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: wrong-plugin\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[lodflow.backends]\nwrong = wrong_plugin\n")
    result = conformance("-k", "cos-eager-float32")
    assert result.returncode == 1
    assert re.search(r"^FAILED \S+wrong-cos-eager-float32\n +output 0 differs", result.stdout, re.M)
    assert re.search(r"^numpy:plain +1 passed, 0 failed", result.stdout, re.M)
    assert result.stdout.endswith(" passed, 1 failed\n")


def test_list_shows_the_sample_without_running_it(conformance):
    result = conformance("--list", "--sample", "-k", "lstm")
    assert result.returncode == 0
    assert "numpy:plain-lstm-compiled-float32" in result.stdout.splitlines()
    assert "passed" not in result.stdout and "lstm-compiled-float64" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-k", "no_such_case"], "No case matches"),
        (["-k", "gru and ("], "No case matches"),
        (["--backend", "numpy", "--backend", "nunpy"], "There is no backend named 'nunpy'"),
    ],
)
def test_running_nothing_is_a_failure(conformance, arguments, message):
    result = conformance(*arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr and "Traceback" not in result.stderr


def test_the_parts_together_are_the_whole(conformance):
    whole, *parts = (
        conformance("--list", "-k", "cumsum", *part).stdout.splitlines()
        for part in ([], ["--part", "1/2"], ["--part", "2/2"])
    )
    assert all(parts) and sorted(parts[0] + parts[1]) == sorted(whole)
    assert "not like 2/8" in conformance("--part", "3/2").stderr


def test_a_backend_that_cannot_run_is_shown_as_not_run(conformance):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    for asked, status in (([], 0), (["cupy"], 1), (["cupy", "numpy"], 1)):
        options = [f"--backend={name}" for name in asked]
        result = conformance(*options, "-k", "cos-eager-float32", **hidden)
        assert result.returncode == status, result.stdout + result.stderr
        assert re.search(r"^cupy +not run: .*(driver|CuPy)", result.stdout, re.M)
        assert ("1 passed" in result.stdout) == (asked != ["cupy"])
