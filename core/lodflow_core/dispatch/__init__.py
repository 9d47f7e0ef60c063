"""The one entry point of every op, and the writing of state."""

from lodflow_core.dispatch.ops import record
from lodflow_core.dispatch.replay import HOLDERS, replayed, with_replay
from lodflow_core.dispatch.state import assign_all, transaction, update

__all__ = [
    "HOLDERS",
    "assign_all",
    "record",
    "replayed",
    "transaction",
    "update",
    "with_replay",
]
