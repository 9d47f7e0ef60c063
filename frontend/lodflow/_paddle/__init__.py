"""What `import paddle` gives after `lodflow.fluid.install()`."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from lodflow import fluid
from lodflow.fluid._unsupported import explain_missing_names, missing_name
from lodflow_core.errors import api

__all__ = ["batch", "compat", "dataset", "fluid", "reader", "version"]
__version__ = "1.8.5"


@api
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise missing_name(__name__, name, __all__)
    importlib.import_module(f"{__name__}.{name}")
    return globals()[name]


explain_missing_names(sys.modules[__name__])
