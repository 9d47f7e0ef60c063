"""`fluid.profiler`."""

import csv
import json

import numpy as np
import pytest

import lodflow as lf
from lodflow import fluid
from lodflow.fluid import layers, profiler

PLACE = fluid.CPUPlace()


@pytest.fixture
def step():
    with fluid.program_guard(program := fluid.Program(), fluid.Program()):
        x = fluid.data("x", [None, 2])
        y = layers.matmul(layers.exp(x), x, transpose_y=True)
    exe = fluid.Executor(PLACE)
    return lambda: exe.run(program, {"x": np.ones((3, 2), np.float32)}, [y])[0]


def calls_in(report):
    return {line.rsplit(None, 6)[0]: int(line.split()[-6]) for line in report.splitlines()[2:]}


def test_the_profiler_counts_kernels_only_while_it_runs(step, capsys, tmp_path):
    with lf.use_backend("numpy"):
        before = step()
        with profiler.profiler("All", "total", tmp_path / "timeline"):
            step()
            profiler.reset_profiler()
            assert np.array_equal(step(), before) and np.array_equal(step(), before)
        step()
        assert calls_in(capsys.readouterr().out) == {"exp": 2, "matmul": 2}
        events = json.loads((tmp_path / "timeline").read_text())["traceEvents"]
        assert [event["name"] for event in events] == ["exp", "matmul"] * 2
        with profiler.cuda_profiler(tmp_path / "totals", "csv"):
            step()
        rows = csv.DictReader((tmp_path / "totals").read_text().splitlines())
        assert [(row["event"], row["calls"]) for row in rows] == [("exp", "1"), ("matmul", "1")]
        with fluid.dygraph.guard(PLACE), profiler.profiler("CPU", tracer_option="OpDetail"):
            layers.exp(fluid.dygraph.to_variable(np.ones((4, 2), np.float32)))
        assert calls_in(capsys.readouterr().out) == {"exp [4, 2]": 1}
    with pytest.raises(ValueError, match="sorted_key"):
        profiler.profiler("CPU", "name")


def test_the_profiler_times_compiled_regions(step, capsys):
    pytest.importorskip("jax")
    with lf.use_backend("jax"), profiler.profiler("CPU"):
        np.testing.assert_allclose(step(), 2 * np.e, rtol=1e-6)
    assert [name[:9] for name in calls_in(capsys.readouterr().out)] == ["prepare_r", "region_of"]
