"""The mistake: a program is run without one of the inputs that the fetched value needs.

Before: Fluid 1.8.5 said "Tensor holds no memory" from the op that used the input, and did not name
the feed as the cause.

Now: the error names the input and the line that declared it, and no state is written.

Source: https://github.com/PaddlePaddle/Paddle/issues/16133
"""

from pathlib import Path

import lodflow as lf
from lodflow import ops
from lodflow.errors import FeedError
from lodflow_conformance.expectations import expect_equal, refused


def _build() -> tuple[lf.Program, lf.Tensor, lf.Variable]:
    steps = lf.Variable(0)
    with lf.Program() as program:
        steps.assign(steps + 1)
        loss = ops.mse_loss(program.input("guess", [None]), program.input("price", [None]))
    return program, loss, steps


def mistake(folder: Path) -> None:
    program, loss, steps = _build()
    with refused(FeedError, "The input 'price' was not fed ... declared at missing_feed.py"):
        lf.Executor().run(program, {"guess": [1.0, 2.0]}, loss)
    expect_equal(steps.item(), 0)


def corrected(folder: Path) -> None:
    program, loss, steps = _build()
    result = lf.Executor().run(program, {"guess": [1.0, 2.0], "price": [1.0, 4.0]}, loss)
    expect_equal((result.item(), steps.item()), (2.0, 1))
