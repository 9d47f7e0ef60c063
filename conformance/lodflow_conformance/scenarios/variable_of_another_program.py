"""The mistake: a layer under a `program_guard` is given a variable that was made outside it.

Before: Fluid 1.8.5 said that the input of `mul` had the shape [0].

Now: the error says that the variable belongs to another program, and where it was made.
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import ArgumentError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused


def mistake(folder: Path) -> None:
    pixels = layers.data("pixels", [3])
    with fluid.program_guard(fluid.Program(), fluid.Program()):
        message = "'pixels' belongs to another Program ... made at ... program_guard"
        with refused(ArgumentError, message):
            layers.fc(pixels, 2)


def corrected(folder: Path) -> None:
    with fluid.program_guard(fluid.Program(), fluid.Program()):
        pixels = layers.data("pixels", [3])
        scores = layers.fc(pixels, 2)
    expect_equal(scores.shape, (-1, 2))
