"""`lodflow conformance`, as a user runs it."""

import json
import re

import pytest

from lodflow import cli
from lodflow_conformance import scenario_checks, suite

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.full
def test_it_ignores_the_users_settings_and_modules_and_writes_nothing(conformance):
    (conformance.folder / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    (conformance.folder / "conftest.py").write_text("raise SystemExit('the conftest was read')\n")
    settings = {"PYTEST_ADDOPTS": "--nonsense", "LODFLOW_CHECK_NAN": "1"}
    result = conformance("--backend=numpy", "-k", "special_values/", **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.match(r"numpy:plain +\d+ passed, 0 failed in", result.stdout)
    assert re.fullmatch(r"[1-9]\d* passed, 0 failed", result.stdout.splitlines()[-1])
    assert {path.name for path in conformance.folder.iterdir()} == {"pytest.ini", "conftest.py"}


def test_every_installed_backend_is_a_column_and_the_founding_scenarios_lead(conformance):
    chosen = " or ".join(["missing_feed-mistake", *sorted(scenario_checks.FOUNDING)])
    result = conformance("-k", f"numpy: and ({chosen})", "--json=report.json", **NO_GPU)
    assert result.returncode == 0, result.stdout + result.stderr
    head, *rows = (re.split(" {2,}", line) for line in result.stdout.splitlines()[:8])
    assert head[:2] == ["scenario", "numpy"] and {"cupy", "jax"} <= set(head)
    assert [row[:2] for row in rows[:5]] == [[name, "passed"] for name in scenario_checks.FOUNDING]
    assert rows[6][:3] == ["missing_feed", "partly run", "not run"]
    assert re.search(r"^cupy +not run: .*(driver|CuPy)", result.stdout, re.M)
    scenarios = json.loads((conformance.folder / "report.json").read_text())["scenarios"]
    assert [each["name"] for each in scenarios] == [*scenario_checks.FOUNDING, "missing_feed"]


@pytest.mark.full
def test_a_broken_plugin_fails_a_run_of_everything(conformance):
    result = conformance.install({"driver": "raises_on_import"})("-k", "plain-cos-eager-float32")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "1 passed, 0 failed")


def test_asking_for_a_backend_that_cannot_run_is_a_failure(conformance):
    result = conformance("--backend=cupy", **NO_GPU)
    assert re.match(r"cupy +not run: .*(driver|CuPy)", result.stdout)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "0 passed, 0 failed")


@pytest.mark.full
def test_the_listed_parts_together_are_the_whole_sample(conformance):
    options = ["--backend=numpy", "--list", "--sample", "-k", "lstm"]
    first, second = (conformance(*options, f"--part={n}/2").stdout.split() for n in (1, 2))
    whole = [f"numpy:plain-{x.name}" for x in suite.checks() if x.in_sample and "lstm" in x.name]
    assert first and second and sorted(first + second) == sorted(whole)


@pytest.mark.full
def test_show_prints_the_story_the_code_and_the_message(conformance):
    result = conformance("--show", "scenario/lengths_given_as_offsets-mistake")
    assert result.returncode == 0, result.stderr
    wanted = ("The mistake:", "Before:", "Now:", "Source:", "def corrected", "errors.LoDError: LoD")
    assert re.search(".*".join(wanted), result.stdout, re.DOTALL)
    assert result.stdout.endswith("corrected on numpy:plain: passed. It gives no error.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend=numpy", "-k", "no_such_case"], "No case matches"),
        (["-k", "gru and ("], "No case matches"),
        (["--backend=numpy", "--backend=nunpy"], "There is no backend named 'nunpy'"),
        (["--show", "missing_fed"], "did you mean 'missing_feed'?"),
        (["--show", "missing_feed", "--sample"], "--show does not go with --sample"),
        (["--list", "--json=report"], "--json reports a run"),
        (["--json=report", "--html=./report"], "Two reports are to go to one file"),
        (["--html=absent/report"], "does not exist"),
        (["--junit=."], "is a folder"),
    ],
)
def test_bad_arguments_get_one_short_error(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LODFLOW_DISABLE_KERNELS", "numba")
    assert cli.main(["conformance", *arguments]) == 1
    printed = capsys.readouterr()
    assert not printed.out and message in printed.err and len(printed.err.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("option", ["--part=3/2", "--timeout=0", "--timeout=nan", "--timeout=1e99"])
def test_bad_numbers_are_refused(option, capsys):
    with pytest.raises(SystemExit):
        cli.main(["conformance", option])
    assert "is not" in capsys.readouterr().err
