"""Warnings about data, shown at the user's own line."""

from __future__ import annotations

import warnings

from lodflow_core.errors import user_site


class DataWarning(UserWarning):
    """Data was read or written, but perhaps not as its owner expects."""

    __module__ = "lodflow.datasets"


def warn(message: str) -> None:
    filename, line = user_site() or ("lodflow", 0)
    warnings.warn_explicit(message, DataWarning, filename, line)
