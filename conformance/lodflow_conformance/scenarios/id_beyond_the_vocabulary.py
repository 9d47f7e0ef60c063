"""The mistake: a batch holds a word id that the embedding table has no row for.

Before: Fluid 1.8.5 gave the id and the size after its C++ and framework stacks, and did not name
the input.

Now: the error gives the id and its place in the batch. The weights, the optimizer and the random
numbers stay as they were, so training can go on with the next batch.

Source: https://github.com/PaddlePaddle/Paddle/issues/13777
"""

from pathlib import Path
from typing import Any

import lodflow as lf
from lodflow import nn, ops
from lodflow.errors import IndexRangeError
from lodflow_conformance.expectations import expect, expect_equal, refused

_GOOD, _BAD = [[4, 8], [9]], [[4, 8], [15]]


def _train(*batches: list[list[int]]) -> Any:
    lf.seed(0)
    embed = nn.Embedding(10, 4)
    optimizer = lf.optim.Adam(embed.parameters(), lr=0.1)

    @lf.compile
    def step(words: lf.Tensor) -> None:
        optimizer.minimize(ops.square(ops.dropout(embed(words))).sum())

    for batch in batches:
        if batch is _GOOD:
            step(lf.tensor(batch))
            continue
        with refused(IndexRangeError, "id 15 is outside ... 'words' (sequence 1, position 0)"):
            step(lf.tensor(batch))
    return [x.tolist() for x in (*embed.parameters(), *optimizer.state_dict().values())]


def mistake(folder: Path) -> None:
    expect_equal(_train(_GOOD, _BAD, _GOOD), _train(_GOOD, _GOOD))


def corrected(folder: Path) -> None:
    expect(_train(_GOOD, _GOOD) != _train(_GOOD), "the second step changed nothing")
