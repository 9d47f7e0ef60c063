"""The mistake: a TSV file of labelled text has Windows line ends.

Before: ERNIE's reader thread failed with `KeyError: b'entailment\\r'`, and the caller saw only
"Blocking queue is killed".

Now: the file reads like the clean one and trains a model. A label that really is unknown is one
error in the caller, with its file, line, column and value.
"""

from pathlib import Path

import numpy as np

import lodflow as lf
from lodflow import datasets, ops
from lodflow.errors import DataError
from lodflow_conformance.expectations import expect_equal, refused

_LINES = [b"a cat\tentailment", b"a a dog\tneutral"]


def _batches(path: Path, content: bytes) -> datasets.FeatureDataset:
    path.write_bytes(content)
    text = datasets.TextColumn("text", unk_id=0, vocab_dict={b"a": 1, b"cat": 2})
    label = datasets.LabelColumn("label", vocab_dict={b"neutral": 0, b"entailment": 1})
    rows = datasets.FeatureColumns([text, label]).build_dataset("train", data_file=path)
    return rows.batch(2).buffered()


def _train_one_step(batches: datasets.FeatureDataset) -> None:
    with batches.create_tuple_iterator() as reader:
        words, labels = next(reader)
    expect_equal((words.tolist(), labels.tolist()), ([[1, 2], [1, 1, 0]], [1, 0]))

    scores = lf.nn.Parameter(np.zeros((3, 2), "float32"))
    loss = ops.cross_entropy(ops.sequence_pool(ops.embedding(words, scores), "sum"), labels)
    lf.optim.SGD([scores], lr=4.0).minimize(loss)
    # From zero, each use of a word moves its scores by 1 towards its sentence's label.
    expect_equal(scores.numpy().round(4).tolist(), [[1, -1], [1, -1], [-1, 1]])


def mistake(folder: Path) -> None:
    _train_one_step(_batches(folder / "train.tsv", b"\r\n".join(_LINES) + b"\r\n"))

    misspelt = _batches(folder / "dev.tsv", b"\r\n".join([*_LINES, b"a cat\tentailmnt\r\n"]))
    with refused(DataError, "dev.tsv, line 3, column 'label' ... 'entailmnt' ... 'entailment'"):
        list(misspelt.take(2))


def corrected(folder: Path) -> None:
    _train_one_step(_batches(folder / "train.tsv", b"\n".join(_LINES) + b"\n"))
