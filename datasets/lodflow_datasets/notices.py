"""Warnings about data. They are defined in core, since Fluid's file formats give them too."""

from lodflow_core.files import DataWarning, warn

__all__ = ["DataWarning", "warn"]
