"""`paddle.dataset`: only `image`. The data sets that Fluid downloads are not provided."""

from __future__ import annotations

from typing import Any

from lodflow._paddle.dataset import image
from lodflow.fluid._unsupported import missing_name
from lodflow_core.errors import api

__all__ = ["image"]


@api
def __getattr__(name: str) -> Any:
    raise missing_name(__name__, name, __all__)
