"""The mistake: a data set waits for something that never comes, such as a lock or a dead server.

Before: Fluid 1.8.5 hung, despite its `timeout`, and did not say where.

Now: with a `timeout`, the error gives the line at which the reader waits. Without one, a warning
gives that line after a minute, and the wait goes on.
"""

import threading
from pathlib import Path

import numpy as np

from lodflow import fluid
from lodflow.errors import WorkerError
from lodflow.fluid.reader import Dataset
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import ones


class _Rows(Dataset):
    def __init__(self) -> None:
        self.is_served = threading.Event()

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int) -> list[np.ndarray]:
        self.is_served.wait()
        return [ones(1)]


def mistake(folder: Path) -> None:
    rows, inputs = _Rows(), [fluid.data("row", [None, 1])]
    loader = fluid.io.DataLoader(rows, inputs, fluid.CPUPlace(), timeout=1.5)
    with refused(
        WorkerError,
        "no batch within the timeout of 1.5 seconds ... waiting at ... reader_stalls.py",
    ):
        list(loader())
    rows.is_served.set()


def corrected(folder: Path) -> None:
    rows, inputs = _Rows(), [fluid.data("row", [None, 1])]
    rows.is_served.set()
    expect_equal(len(list(fluid.io.DataLoader(rows, inputs, fluid.CPUPlace(), timeout=60)())), 2)
