"""The mistake: an input of sequences is declared without `lod_level`, and fed a plain array.

Before: Fluid 1.8.5 said that the LoD level of Input(X) was 0, and named neither the input nor its
line.

Now: the error leads back through the layers between to the input's declaration.
"""

from pathlib import Path

from lodflow.errors import LoDError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    frames = layers.data("frames", [1])
    totals = layers.sequence_pool(layers.relu(frames), "sum")
    message = "sequence_pool ... 'frames' is declared with lod_level=0 ... lod_level=1"
    with refused(LoDError, message):
        started().run(feed={"frames": ones(3, 1)}, fetch_list=[totals])


def corrected(folder: Path) -> None:
    frames = layers.data("frames", [1], lod_level=1)
    totals = layers.sequence_pool(layers.relu(frames), "sum")
    (result,) = started().run(feed={"frames": sequences(ones(3, 1), [1, 2])}, fetch_list=[totals])
    expect_equal(rounded(result), [[1], [2]])
