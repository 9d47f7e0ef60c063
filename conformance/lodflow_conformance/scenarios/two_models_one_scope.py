"""The mistake: two inference models whose weights have the same names are loaded into one scope.

Before: Fluid 1.8.5 ran the first model with the second one's weights.

Now: running the first is an error that names the weight and the other model.

Source: https://github.com/PaddlePaddle/Paddle/issues/16661
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import (
    CheckpointError,
)
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, started


def _export(folder: Path, weight: float) -> str:
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        y = layers.fc(fluid.data("x", [None, 2]), 1, param_attr=fluid.initializer.Constant(weight))
        fluid.io.save_inference_model(str(folder), ["x"], [y], started())
    return str(folder)


def mistake(folder: Path) -> None:
    executor, feed = started(), {"x": ones(1, 2)}
    spam, _, spam_out = fluid.io.load_inference_model(_export(folder / "spam", 1), executor)
    topic, _, topic_out = fluid.io.load_inference_model(_export(folder / "topic", 10), executor)
    expect_equal(rounded(executor.run(topic, feed, topic_out)), [[[20]]])
    with refused(CheckpointError, "spam ... 'fc_0.w_0' ... topic ... fluid.Scope()"):
        executor.run(spam, feed, spam_out)


def corrected(folder: Path) -> None:
    executor, own = started(), fluid.Scope()
    with fluid.scope_guard(own):
        spam, _, spam_out = fluid.io.load_inference_model(_export(folder / "spam", 1), executor)
    fluid.io.load_inference_model(_export(folder / "topic", 10), executor)
    with fluid.scope_guard(own):
        expect_equal(rounded(executor.run(spam, {"x": ones(1, 2)}, spam_out)), [[[2]]])
