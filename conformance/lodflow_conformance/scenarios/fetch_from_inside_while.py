"""The mistake: a variable made inside a `While` block is fetched from outside it.

Before: Fluid 1.8.5 said that the variable was not in scope, and wrongly advised passing a Variable
instead of a string.

Now: the error says where the variable was made, and how to copy its value out.

Source: https://github.com/PaddlePaddle/Paddle/issues/22724
"""

from pathlib import Path

from lodflow.errors import ArgumentError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import rounded, started


def mistake(folder: Path) -> None:
    count, limit = layers.zeros([1], "int64"), layers.fill_constant([1], "int64", 5)
    go_on = layers.less_than(count, limit)
    with layers.While(go_on).block():
        doubled = layers.scale(count, 2, name="doubled")
        layers.less_than(layers.increment(count), limit, cond=go_on)
    with refused(ArgumentError, "'doubled.tmp_0' exists only inside the loop ... layers.assign"):
        started().run(fetch_list=[doubled])


def corrected(folder: Path) -> None:
    count, limit = layers.zeros([1], "int64"), layers.fill_constant([1], "int64", 5)
    last = layers.zeros([1], "int64")
    go_on = layers.less_than(count, limit)
    with layers.While(go_on).block():
        doubled = layers.scale(count, 2, name="doubled")
        layers.assign(doubled, last)
        layers.less_than(layers.increment(count), limit, cond=go_on)
    (result,) = started().run(fetch_list=[last])
    expect_equal(rounded(result), [8])
