"""What `import paddle` gives after `lodflow.fluid.install()`."""

from __future__ import annotations

import sys

from lodflow import fluid
from lodflow.fluid._names import add_paddle_names

__all__ = [
    "batch",
    "compat",
    "dataset",
    "distributed",
    "enable_static",
    "fluid",
    "reader",
    "version",
]
__version__ = "1.8.5"


def enable_static() -> None:
    """Leave dygraph mode, if it is on. Scripts that also run on Paddle 2 call this first."""
    fluid.disable_dygraph()


add_paddle_names(sys.modules[__name__])
