"""The mistake: a `While` block computes its condition into a new variable, instead of the one that
the loop tests.

Before: Fluid 1.8.5 ran for ever.

Now: leaving the block fails, and the error shows how to update the condition in place.
"""

from pathlib import Path

from lodflow.errors import ArgumentError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import rounded, started


def mistake(folder: Path) -> None:
    count, limit = layers.zeros([1], "int64"), layers.fill_constant([1], "int64", 3)
    go_on = layers.less_than(count, limit)
    with (
        refused(ArgumentError, "nothing in the block changes the condition ... cond="),
        layers.While(go_on).block(),
    ):
        go_on = layers.less_than(layers.increment(count), limit)


def corrected(folder: Path) -> None:
    count, limit = layers.zeros([1], "int64"), layers.fill_constant([1], "int64", 3)
    go_on = layers.less_than(count, limit)
    with layers.While(go_on).block():
        layers.less_than(layers.increment(count), limit, cond=go_on)
    expect_equal(rounded(started().run(fetch_list=[count])), [[3]])
