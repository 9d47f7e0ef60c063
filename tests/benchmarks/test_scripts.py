"""The scripts behind docs/performance.md still run. No time is judged."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.full
FOLDER = Path(__file__).parents[2] / "benchmarks"


def output_of(script, *arguments):
    command = [sys.executable, FOLDER / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("side", ["lodflow", "native"])
def test_every_workload_takes_a_step(side):
    records = list(map(json.loads, output_of("measure.py", side, "--steps=1").splitlines()))
    assert len({each["workload"] for each in records}) == 7
    assert all(each["ms_per_step"] > 0 for each in records)


def test_the_table_and_the_chart(tmp_path):
    chart = tmp_path / "chart.svg"
    table = output_of("compare.py", "--only=tiny_step", "--rounds=1", f"--chart={chart}")
    assert "| tiny_step | 0." in table
    assert "tiny_step" in "".join(ElementTree.parse(chart).getroot().itertext())


def test_the_eager_table():
    table = output_of("eager.py", "--steps=1", "--rounds=1")
    assert "| ragged, native against torch | " in table and "| cell, dygraph against" in table
