"""The one entry point of every op, and the writing of state."""

from lodflow_core.dispatch.ops import record
from lodflow_core.dispatch.state import assign_all, transaction, update

__all__ = ["assign_all", "record", "transaction", "update"]
