"""The one entry point of every op, and the writing of state."""

from lodflow_core.dispatch.state import assign_all, transaction, update

__all__ = ["assign_all", "transaction", "update"]
