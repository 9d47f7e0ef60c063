"""What `import paddle` gives after `lodflow.fluid.install()`."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

from lodflow import fluid
from lodflow.fluid.unsupported import missing_name
from lodflow_core.errors import api

__all__ = ["batch", "compat", "dataset", "fluid", "reader", "version"]
__version__ = "1.8.5"


@api
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise missing_name(__name__, name, __all__)
    importlib.import_module(f"{__name__}.{name}")
    return globals()[name]


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        is_batch_module = name == "batch" and isinstance(value, ModuleType)
        super().__setattr__(name, value.batch if is_batch_module else value)


sys.modules[__name__].__class__ = _Package
