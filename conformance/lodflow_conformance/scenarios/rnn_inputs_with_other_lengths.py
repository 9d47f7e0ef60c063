"""The mistake: two step inputs of a `DynamicRNN` have sequences of different lengths.

Before: Fluid 1.8.5 paired the rows regardless, and gave no error.

Now: the error gives the first sequence that differs, and both inputs.
"""

from pathlib import Path

from lodflow.errors import LoDError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones, rounded, sequences, started


def mistake(folder: Path) -> None:
    words, marks = layers.data("words", [1], lod_level=1), layers.data("marks", [1], lod_level=1)
    rnn = layers.DynamicRNN()
    with rnn.block():
        rnn.output(rnn.step_input(words) + rnn.step_input(marks))
    feed = {"words": sequences(ones(3, 1), [1, 2]), "marks": sequences(ones(3, 1), [2, 1])}
    with refused(LoDError, "DynamicRNN ... lengths [1, 2] and [2, 1] ... 'words', 'marks'"):
        started().run(feed=feed, fetch_list=[rnn()], return_numpy=False)


def corrected(folder: Path) -> None:
    words, marks = layers.data("words", [1], lod_level=1), layers.data("marks", [1], lod_level=1)
    rnn = layers.DynamicRNN()
    with rnn.block():
        rnn.output(rnn.step_input(words) + rnn.step_input(marks))
    feed = {"words": sequences(ones(3, 1), [1, 2]), "marks": sequences(ones(3, 1), [1, 2])}
    (result,) = started().run(feed=feed, fetch_list=[rnn()], return_numpy=False)
    expect_equal(rounded(result), [[2], [2], [2]])
