"""Naming the extra `fluid` in the errors that it would have prevented."""

from __future__ import annotations

import sys
from types import TracebackType

import numpy as np

_FIX = '  Fix: install lodflow with its fluid extra: pip install ".[fluid]" in its checkout.'
MODULES = """
    PIL astor cv2 decorator distutils funcsigs gast graphviz matplotlib nltk objgraph prettytable
    rarfile requests scipy six tqdm yaml
"""
# What NumPy 2.3 or 2.4 says of something that it has dropped, and that no module can bring back.
_DROPPED_BY_NUMPY = {
    "only 0-dimensional arrays can be converted": "takes an array of one element for a number",
    "'numpy.ndarray' object has no attribute 'tostring'": "has tostring",
    "The binary mode of fromstring is removed": "reads bytes with fromstring",
}
_RAGGED = """\
  NumPy before 1.24 made an array of objects from lists of different lengths.
  Fix: pass dtype=object to np.array, or keep the list."""


def _cause(error: BaseException) -> str | None:
    if isinstance(error, ModuleNotFoundError) and error.name in MODULES.split():
        return f"{error.name} came with Paddle."
    for text, ability in _DROPPED_BY_NUMPY.items():
        if isinstance(error, TypeError | AttributeError | ValueError) and text in str(error):
            return f"NumPy {np.__version__} no longer {ability}, as Fluid programs expect."
    return None


def name_in_errors() -> None:
    """Add the cause and the fix to such an error, if it ends the program."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if cause := _cause(error):
            error.add_note(f"  {cause}\n{_FIX}")
        elif isinstance(error, ValueError) and "inhomogeneous shape" in str(error):
            error.add_note(_RAGGED)
        show(kind, error, frames)

    sys.excepthook = hook
