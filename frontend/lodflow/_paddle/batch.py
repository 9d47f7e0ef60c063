"""`paddle.batch`."""

from lodflow.fluid._readers.batches import batch

__all__ = ["batch"]
