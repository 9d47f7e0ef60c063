"""The mistake: rows of varying shape are saved from a GeneratorDataset.

Before: MindSpore kept one shape for a column, so the file opened, and then iteration failed with
"invalid element count" or cut rows short in silence.

Now: every row comes back with its own shape, in both formats, and the batches train a model. A row
that a format cannot hold fails the save, which names it and leaves no file.
"""

from pathlib import Path

import numpy as np

import lodflow as lf
from lodflow import datasets, ops
from lodflow.errors import DataError
from lodflow_conformance.expectations import expect_equal, refused


def _save_read_and_train(path: Path, lengths: list[int], ragged: str | None = None) -> None:
    rows = [(np.arange(2 * n, dtype="float32").reshape(n, 2), n % 2) for n in lengths]
    datasets.GeneratorDataset(lambda: iter(rows), ["frames", "label"]).save(path)
    saved = datasets.MindDataset(path, shuffle=False)
    expect_equal([frames.tolist() for frames, _ in saved], [frames.tolist() for frames, _ in rows])

    frames, labels = next(iter(saved.batch(len(rows), ragged=ragged)))
    weight = lf.nn.Parameter(np.zeros((2, 2), "float32"))
    loss = ops.cross_entropy(ops.linear(ops.sequence_pool(frames, "sum"), weight), labels)
    lf.optim.SGD([weight], lr=1.0).minimize(loss)
    # At zero weights both classes have probability 1/2, so every value of every row counts here.
    step = np.mean([np.outer(x.sum(axis=0), np.eye(2)[y] - 0.5) for x, y in rows], axis=0)
    expect_equal(weight.numpy().round(3), step.round(3))


def mistake(folder: Path) -> None:
    # Row 1 is a multiple of row 0, which was cut short; row 2 is not, which failed.
    for name in ("frames.record", "frames.mindrecord"):
        _save_read_and_train(folder / name, [3, 6, 4, 1])

    grids = datasets.GeneratorDataset([np.ones((2, 3)), np.ones((3, 2))], "grid", shuffle=False)
    with refused(DataError, "row 1, column 'grid' ... only one axis"):
        grids.save(folder / "grids.mindrecord")
    expect_equal(list(folder.glob("*grids*")), [])


def corrected(folder: Path) -> None:
    _save_read_and_train(folder / "frames.record", [3, 3, 3, 3], ragged="frames")
