"""Printing tensors and programs, and finding a NaN."""

from lodflow_core.debug.nan_check import CHECK

__all__ = ["CHECK"]
