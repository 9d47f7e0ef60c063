"""benchmarks/gpu_check.py, without a GPU."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
WORKER = """
import json, os, sys, time
side, cases = sys.argv[3], sys.argv[sys.argv.index("--cases") + 1 :]
for case in cases:
    if (side, case) == ("cupy", "bow_train"):
        os._exit(11)
    if case == "bert_train":
        time.sleep(600)
    timed = {"ms": {"padded": 2.0 if side == "cupy" else 6.0}}
    found = timed if sys.argv[1] == "time" else {"error": 0.5, "agrees": False}
    print(json.dumps({"case": case, "side": side, "precision": sys.argv[5], **found}), flush=True)
"""


@pytest.fixture
def check(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    module = importlib.import_module("gpu_check")
    (tmp_path / "worker.py").write_text(WORKER)
    monkeypatch.setattr(module, "WORKER", str(tmp_path / "worker.py"))
    return module


def run_part(check, name, out, cases, minutes=8):
    options = argparse.Namespace(out=out, minutes=minutes, jobs=1, rehearse=False, cases=cases)
    check.PARTS[name](part := check.Part(name, options))
    check.write_report(out)
    return part.has_failed, (out / "report.md").read_text()


def test_a_crash_loses_only_its_own_case(check, tmp_path):
    has_failed, report = run_part(
        check, "timing", tmp_path, ["tiny_step", "bow_train", "lstm_train"]
    )
    assert has_failed and "bow_train: it ended with the status 11" in report
    assert report.count("| `lstm_train` | 2.00 | 6.00 | 6.00 |  | 3.0x |") == 2
    assert "| `bow_train` |  | 6.00 |" in report


def test_a_part_keeps_to_its_time_and_leaves_the_others_results(check, tmp_path):
    has_failed, report = run_part(check, "losses", tmp_path, ["tiny_step"])
    assert has_failed and "tiny_step differs from numpy" in report
    has_failed, report = run_part(check, "timing", tmp_path, ["bert_train"], minutes=0.005)
    assert has_failed and "no time was left for bert_train" in report
    assert "| `tiny_step` | float32 | 5.0e-01 | **no** |" in report


@pytest.mark.full
def test_every_part_under_emulation(emulate, tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu_check.py", "--rehearse", "--out", tmp_path]
    command += ["--cases", "bigru_train", "tagger_infer_b64", "bert_infer"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for wanted in ("REHEARSAL", "Kernel tests", "on `jax`", "| yes |", "a step, bfloat16"):
        assert wanted in result.stdout
