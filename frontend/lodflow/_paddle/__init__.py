"""What `import paddle` gives after `lodflow.fluid.install()`."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from lodflow import fluid
from lodflow.fluid._unsupported import explain_missing_names, missing_name
from lodflow_core.errors import api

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


@api
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise missing_name(__name__, name, __all__)
    importlib.import_module(f"{__name__}.{name}")
    return globals()[name]


explain_missing_names(sys.modules[__name__])
