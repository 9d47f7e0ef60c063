"""The mistake: a `py_reader` is swapped for `feed=`, and one value stays a nested Python list.

Before: Fluid 1.8.5 said that the feed held LoD information, which was untrue, and did not say
which feed it meant. Its reader had accepted the same list.

Now: the list is fed. A ragged list feeds an input that has a LoD; for one that has none, the error
names that input. Fetching a result that has a LoD as a NumPy array names the variable and the fix.
"""

from pathlib import Path

import numpy as np

from lodflow import fluid
from lodflow.errors import FeedError, LoDError
from lodflow_conformance.expectations import expect_equal, refused


def mistake(folder: Path) -> None:
    keys = fluid.layers.data("record_keys", [-1, -1], dtype="int64")
    words = fluid.layers.data("words", [1], dtype="int64", lod_level=1)
    key_sums, lasts = fluid.layers.reduce_sum(keys, dim=1), fluid.layers.sequence_last_step(words)
    executor = fluid.Executor(fluid.CPUPlace())
    feed = {"record_keys": [[701, 702], [803, 804]], "words": [[4, 8, 15], [16]]}
    sums, last_words = executor.run(feed=feed, fetch_list=[key_sums, lasts])
    expect_equal(sums.tolist(), [1403, 1607])
    expect_equal(last_words.tolist(), [[15], [16]])
    with refused(FeedError, "'record_keys' ... differ in length ... no LoD ... lod_level=1"):
        executor.run(feed={"record_keys": [[701, 702], [803]]}, fetch_list=[key_sums])
    with refused(LoDError, "'words' has a LoD ... return_numpy=False"):
        executor.run(feed=feed, fetch_list=[words])


def corrected(folder: Path) -> None:
    keys = fluid.layers.data("record_keys", [-1, -1], dtype="int64")
    feed = {"record_keys": np.array([[701, 702], [803, 804]], "int64")}
    fetches = [fluid.layers.reduce_sum(keys, dim=1)]
    (sums,) = fluid.Executor(fluid.CPUPlace()).run(feed=feed, fetch_list=fetches)
    expect_equal(sums.tolist(), [1403, 1607])
