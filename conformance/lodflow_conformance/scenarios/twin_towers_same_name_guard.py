"""The mistake: two towers are built under the same `unique_name.guard` prefix, to share their
weights.

Before: Fluid 1.8.5 gave their results the same names too, so the second overwrote the first.

Now: they share their weights, and each keeps its own results.

Source: https://github.com/PaddlePaddle/Paddle/issues/20575
"""

from pathlib import Path

from lodflow import fluid
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal
from lodflow_conformance.scenarios._fluid import all_ones, ones, rounded, started


def _check(first_prefix: str, second_prefix: str, name: str | None) -> None:
    scores = []
    for side, prefix in (("left", first_prefix), ("right", second_prefix)):
        with fluid.unique_name.guard(prefix):
            x = fluid.data(side, [None, 2])
            scores.append(layers.fc(x, 1, param_attr=all_ones(name), bias_attr=False) + 1)
    feed = {"left": ones(1, 2), "right": 5 * ones(1, 2)}
    expect_equal(rounded(started().run(feed=feed, fetch_list=scores)), [[[3]], [[11]]])
    expect_equal(len(fluid.default_main_program().all_parameters()), 1)


def mistake(folder: Path) -> None:
    _check("tower/", "tower/", None)


def corrected(folder: Path) -> None:
    _check("left/", "right/", "shared")
