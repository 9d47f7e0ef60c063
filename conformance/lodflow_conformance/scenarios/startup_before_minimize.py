"""The mistake: the startup program is run before `minimize` adds the learning rate to it.

Before: Fluid 1.8.5 failed in the `sgd` op with 62 lines, and offered the cause as a guess near
their end.

Now: one error gives both lines and says to move the startup run. Nothing is initialised behind the
user's back, since that would also hide an optimizer's lost state.
"""

from pathlib import Path
from typing import Any

import numpy as np

from lodflow import fluid
from lodflow.errors import TraceError
from lodflow_conformance.expectations import expect, refused

_FEED = {"size": np.eye(3, dtype="float32"), "price": np.full((3, 1), 9, "float32")}


def _loss() -> Any:
    estimate = fluid.layers.fc(fluid.data("size", [None, 3]), 1)
    errors = fluid.layers.square_error_cost(estimate, fluid.data("price", [None, 1]))
    return fluid.layers.mean(errors)


def mistake(folder: Path) -> None:
    loss, executor = _loss(), fluid.Executor(fluid.CPUPlace())
    executor.run(fluid.default_startup_program())
    fluid.optimizer.SGD(learning_rate=0.1).minimize(loss)
    message = (
        "'learning_rate_0' ... executor.run(fluid.default ... .minimize(loss) ... after minimize"
    )
    for _ in range(2):  # the first failure must not have mended it
        with refused(TraceError, message):
            executor.run(feed=_FEED, fetch_list=[loss])


def corrected(folder: Path) -> None:
    loss, executor = _loss(), fluid.Executor(fluid.CPUPlace())
    fluid.optimizer.SGD(learning_rate=0.1).minimize(loss)
    executor.run(fluid.default_startup_program())
    first, second = (executor.run(feed=_FEED, fetch_list=[loss])[0].item() for _ in range(2))
    expect(second < first, f"the loss went from {first} to {second}")
