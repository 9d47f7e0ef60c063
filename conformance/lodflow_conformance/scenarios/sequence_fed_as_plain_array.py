"""The mistake: an input declared with `lod_level=1` is fed an array without lengths.

Before: Fluid 1.8.5 said that Input(X) of the pooling op had no LoD, and did not name the feed.

Now: the error names the feed, its declaration and two ways to give the lengths.

Source: https://github.com/PaddlePaddle/Paddle/issues/14495
"""

from pathlib import Path

from lodflow.errors import LoDError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    per_user = layers.sequence_pool(layers.data("clicks", [1], lod_level=1), "sum")
    message = "'clicks' is declared with lod_level=1 ... its feed has no LoD ... create_lod_tensor"
    with refused(LoDError, message):
        started().run(feed={"clicks": ones(5, 1)}, fetch_list=[per_user])


def corrected(folder: Path) -> None:
    per_user = layers.sequence_pool(layers.data("clicks", [1], lod_level=1), "sum")
    (result,) = started().run(feed={"clicks": sequences(ones(5, 1), [2, 3])}, fetch_list=[per_user])
    expect_equal(rounded(result), [[2], [3]])
