"""The mistake: sequence lengths are passed to `LoDTensor.set_lod`, which takes offsets.

Before: Fluid 1.8.5 said "the provided lod info is invalid", with no numbers and no reason.

Now: the error shows the numbers and names the method that takes lengths.

Source: https://github.com/PaddlePaddle/Paddle/issues/16487
"""

from pathlib import Path

from lodflow import fluid
from lodflow.errors import LoDError
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones


def mistake(folder: Path) -> None:
    clips = fluid.LoDTensor()
    clips.set(ones(113, 1), fluid.CPUPlace())
    with refused(LoDError, "[31, 58, 24] ... offsets ... set_recursive_sequence_lengths"):
        clips.set_lod([[31, 58, 24]])


def corrected(folder: Path) -> None:
    clips = fluid.LoDTensor()
    clips.set(ones(113, 1), fluid.CPUPlace())
    clips.set_recursive_sequence_lengths([[31, 58, 24]])
    expect_equal(clips.lod(), [[0, 31, 89, 113]])
