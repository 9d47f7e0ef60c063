"""The example backend, a package of its own, passes the suite with no change to lodflow."""

import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from lodflow_conformance import suite
from lodflow_core.plugins.kernels import primitives

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "toy_backend"
SELECTED = (
    "import lodflow as lf; from lodflow_core.backend import primitives; "
    "print(lf.get_backend().name, sorted(lf.get_backend().table) == primitives())"
)


@pytest.mark.full
def test_it_passes_the_sample_when_found_by_its_entry_point(conformance):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text("utf-8"))["project"]
    conformance.install(project["entry-points"]["lodflow.backends"], EXAMPLE)
    done = conformance("--backend=toy", "--sample")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(f"\n{sum(x.in_sample for x in suite.checks())} passed, 0 failed\n")


def test_it_takes_bfloat16_for_a_float(conformance):
    done = conformance.install({"toy": "lodflow_toy.plugin"}, EXAMPLE)(
        "--backend=toy", "-kprecision/cast and bfloat16"
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_guide_names_every_primitive():
    guide = (ROOT / "docs" / "writing-a-backend.md").read_text("utf-8")
    assert not set(primitives()) - set(re.findall(r"`(\w+)", guide))


@pytest.mark.full
def test_it_installs_in_a_clean_environment_and_passes_the_whole_suite(tmp_path):
    venv.create(tmp_path / "clean", with_pip=True)
    python = tmp_path / "clean" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    ours = ("PYTHONPATH", "PYTEST_", "LODFLOW_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(ours)}

    def run(*arguments, **settings):
        done = subprocess.run(
            [python, "-B", *arguments],
            cwd=tmp_path,
            env={**environment, **settings},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("-m", "pip", "install", "--no-compile", ROOT, EXAMPLE, "pytest")
    assert run("-c", SELECTED, LODFLOW_BACKEND="toy").split() == ["toy", "True"]
    totals = run("-m", "lodflow", "conformance", "--backend=toy", "--html=report.html")
    passed = re.fullmatch(r"(\d{4,}) passed, 0 failed", totals.splitlines()[-1])
    assert passed, totals
    own = run("-m", "pytest", "-q", "-p", "no:cacheprovider", EXAMPLE / "tests")
    assert f"{passed[1]} passed" in own


@pytest.mark.parametrize(
    "selection",
    [
        "-kstate/ or optim/sgd or error/embedding or cond-",
        pytest.param("--sample", marks=pytest.mark.full),
    ],
    ids=["some", "sample"],
)
def test_the_guides_compiling_backend_works(conformance, tmp_path, selection):
    guide = (ROOT / "docs" / "writing-a-backend.md").read_text("utf-8")
    (source,) = re.findall(r"```py\n(.*?)```", guide, re.DOTALL)
    (tmp_path / "replay.py").write_text(source, "utf-8")
    done = conformance.install({"replay": "replay"}, EXAMPLE, tmp_path)(
        "--backend=replay", selection
    )
    assert done.returncode == 0, done.stdout + done.stderr
