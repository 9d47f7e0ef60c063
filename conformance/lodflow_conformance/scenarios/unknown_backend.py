"""The mistake: a backend's name is misspelt.

Before: Fluid has no backends to choose by name.

Now: the error lists the installed ones and suggests the nearest. The backend stays as it was.
"""

from pathlib import Path

import lodflow as lf
from lodflow.errors import BackendError
from lodflow_conformance.expectations import expect, expect_equal, refused


def mistake(folder: Path) -> None:
    before = lf.get_backend()
    with refused(BackendError, f"There is no backend named ... did you mean {before.name!r}?"):
        lf.set_backend(before.name + "y")
    expect(lf.get_backend() is before, "the backend has changed")


def corrected(folder: Path) -> None:
    with lf.use_backend(lf.get_backend().name):
        expect_equal((lf.tensor([1, 2]) + 1).tolist(), [2, 3])
