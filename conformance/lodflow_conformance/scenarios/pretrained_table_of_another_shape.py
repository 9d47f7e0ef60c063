"""The mistake: an embedding is initialised from an array whose shape is not the table's.

Before: Fluid 1.8.5 took the array's shape for the table, and gave no error.

Now: the layer's line is refused, with both shapes.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import ShapeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import column, ones, rounded, started


def mistake(folder: Path) -> None:
    words = layers.data("words", [1], dtype="int64")
    pretrained = fluid.ParamAttr(initializer=fluid.initializer.NumpyArrayInitializer(ones(4, 3)))
    with refused(ShapeError, "the array has the shape (4, 3) ... (5, 2)"):
        layers.embedding(words, [5, 2], param_attr=pretrained)


def corrected(folder: Path) -> None:
    words = layers.data("words", [1], dtype="int64")
    pretrained = fluid.ParamAttr(initializer=fluid.initializer.NumpyArrayInitializer(ones(4, 3)))
    vectors = layers.embedding(words, [4, 3], param_attr=pretrained)
    expect_equal(
        rounded(started().run(feed={"words": column(3)}, fetch_list=[vectors])), [[[1, 1, 1]]]
    )
