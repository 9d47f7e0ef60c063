"""Metrics on the host, where Fluid gives no reference."""

import numpy as np
import pytest

import lodflow as lf
from lodflow import fluid
from lodflow.fluid import metrics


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
