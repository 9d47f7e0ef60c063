import csv
import json

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, fluid
from lodflow._paddle.dataset import image
from lodflow.fluid import layers, metrics, profiler

PLACE = fluid.CPUPlace()


def test_auc_is_the_chance_that_a_positive_outranks_a_negative():
    rng, auc = np.random.default_rng(0), metrics.Auc("auc", num_thresholds=8)
    for _ in range(20):
        scores, labels = rng.integers(9, size=30) / 8, rng.integers(2, size=30)
        auc.reset()
        for part in (slice(0, 10), slice(10, None)):
            auc.update(np.stack([1 - scores, scores], 1)[part], labels[part, None])
        wins = np.sign(scores[labels == 1, None] - scores[labels == 0])
        assert auc.eval() == pytest.approx((wins.mean() + 1) / 2)


def test_the_area_under_the_precision_recall_curve():
    auc = metrics.Auc("auc", "PR")
    assert auc.eval() == 0
    auc.update([[0.1, 0.9], [0.3, 0.7], [0.8, 0.2]], [1, 0, 1])
    assert auc.eval() == pytest.approx(0.5 * 1 + 0.5 * (1 / 2 + 2 / 3) / 2)


def test_fetched_counts_give_results_that_format_as_numbers():
    chunks = metrics.ChunkEvaluator()
    chunks.update(*(np.array([count]) for count in (4, 5, 3)))
    assert [round(float(x), 3) for x in chunks.eval()] == [0.75, 0.6, 0.667]
    chunks.reset()
    assert chunks.eval() == (0, 0, 0)


def test_what_a_metric_cannot_take():
    with fluid.program_guard(fluid.Program()):
        variable = fluid.data("accuracy", [1])
    for call, words in (
        (lambda: metrics.Accuracy().update(variable, 1), "Executor.run fetched"),
        (lambda: metrics.Accuracy().update(0.5, [1, 2]), "one number"),
        (lambda: metrics.Accuracy().eval(), "no samples"),
        (lambda: metrics.Recall().update([1, 0], [1]), "2 predictions for 1 labels"),
        (lambda: metrics.Auc("a").update([[0.5]], [1]), "hstack"),
        (lambda: metrics.Auc("a").update([[0, 3.5]], [1]), "3.5 is not a probability"),
        (lambda: fluid.average.WeightedAverage().eval(), "nothing yet"),
    ):
        with pytest.raises(lf.LodflowError, match=words):
            call()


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


def test_images_are_read_in_bgr_order_and_transformed(tmp_path):
    pillow, path = pytest.importorskip("PIL.Image"), tmp_path / "orange.png"
    pillow.new("RGB", (12, 6), (250, 120, 10)).save(path)
    assert image.load_image(path).tolist() == [[[10, 120, 250]] * 12] * 6
    assert image.load_image_bytes(path.read_bytes(), False).tolist() == [[146] * 12] * 6
    assert image.resize_short(image.load_image(path), 4).shape == (4, 8, 3)
    for is_train in (True, False):
        found = image.load_and_transform(path, 4, 2, is_train, mean=[10, 20, 50])
        assert found.dtype == "float32" and found.tolist() == [[[x] * 2] * 2 for x in (0, 100, 200)]
    assert image.center_crop(np.arange(20).reshape(4, 5), 2).tolist() == [[6, 7], [11, 12]]
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(errors.DataError, match=r"orange\.png cannot be read"):
        image.load_image(path)
