"""The mistake: a `DynamicRNN` has a memory, and `update_memory` is forgotten.

Before: Fluid 1.8.5 failed when run, with "Tensor not initialized yet" in `shrink_rnn_memory`.

Now: leaving the block fails, at the memory's line.
"""

from pathlib import Path

from lodflow.errors import TraceError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    words, rnn = layers.data("words", [1], lod_level=1), layers.DynamicRNN()
    with (
        refused(TraceError, "a memory is never given its next value ... update_memory"),
        rnn.block(),
    ):
        word, total = rnn.step_input(words), rnn.memory(shape=[1])
        rnn.output(total + word)


def corrected(folder: Path) -> None:
    words, rnn = layers.data("words", [1], lod_level=1), layers.DynamicRNN()
    with rnn.block():
        word, total = rnn.step_input(words), rnn.memory(shape=[1])
        rnn.update_memory(total, total + word)
        rnn.output(total + word)
    feed = {"words": sequences(ones(3, 1), [1, 2])}
    (result,) = started().run(feed=feed, fetch_list=[rnn()], return_numpy=False)
    expect_equal(rounded(result), [[1], [1], [2]])
