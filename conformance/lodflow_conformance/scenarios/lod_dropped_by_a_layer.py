"""The mistake: `gather` drops the LoD of its rows, and a sequence layer follows.

Before: Fluid 1.8.5 failed in the later layer with "Only support one level sequence now" or a like
message, and did not mention `gather`.

Now: the error gives the line at which the LoD was lost.
"""

from pathlib import Path

from lodflow.errors import LoDError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import column, ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    frames = layers.data("frames", [1], lod_level=1)
    reordered = layers.gather(frames, layers.data("order", [1], dtype="int64"))
    totals = layers.sequence_pool(reordered, "sum")
    feed = {"frames": sequences(ones(3, 1), [1, 2]), "order": column(0, 2, 1)}
    with refused(LoDError, "sequence_pool ... has no LoD ... lost in gather ... lod_reset"):
        started().run(feed=feed, fetch_list=[totals])


def corrected(folder: Path) -> None:
    frames = layers.data("frames", [1], lod_level=1)
    reordered = layers.gather(frames, layers.data("order", [1], dtype="int64"))
    totals = layers.sequence_pool(layers.lod_reset(reordered, frames), "sum")
    feed = {"frames": sequences(ones(3, 1), [1, 2]), "order": column(0, 2, 1)}
    (result,) = started().run(feed=feed, fetch_list=[totals])
    expect_equal(rounded(result), [[1], [2]])
