"""The mistake: a CTC label has more characters than its image has frames.

Before: Fluid 1.8.5 gave a loss of 0, as if the example were learnt.

Now: the error names the sequence and how many frames it lacks.
"""

from pathlib import Path

from lodflow.errors import LoDError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import column, ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    frames = layers.data("frames", [3], lod_level=1)
    loss = layers.warpctc(frames, layers.data("text", [1], dtype="int32", lod_level=1))
    feed = {
        "frames": sequences(ones(1, 3), [1]),
        "text": sequences(column(1, 2, dtype="int32"), [2]),
    }
    with refused(LoDError, "warpctc: sequence 0 ... 'frames' is 1 frame too short"):
        started().run(feed=feed, fetch_list=[loss])


def corrected(folder: Path) -> None:
    frames = layers.data("frames", [3], lod_level=1)
    loss = layers.warpctc(frames, layers.data("text", [1], dtype="int32", lod_level=1))
    feed = {
        "frames": sequences(ones(2, 3), [2]),
        "text": sequences(column(1, 2, dtype="int32"), [2]),
    }
    (result,) = started().run(feed=feed, fetch_list=[loss])
    expect_equal(rounded(result), [[2.197]])
