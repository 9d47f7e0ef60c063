"""Helpers that need no tensors: thread state, nested containers and argument checks."""

from lodflow_core.base.arguments import flag, one_of, real_number, require_callable, whole_number
from lodflow_core.base.hints import Absent, Unsettable
from lodflow_core.base.messages import listed, nearest, shorten
from lodflow_core.base.pickles import moved
from lodflow_core.base.thread_state import (
    context,
    current_site,
    guard,
    no_grad,
    override,
    set_guarded,
    uninterrupted,
    updates,
)

__all__ = [
    "Absent",
    "Unsettable",
    "context",
    "current_site",
    "flag",
    "guard",
    "listed",
    "moved",
    "nearest",
    "no_grad",
    "one_of",
    "override",
    "real_number",
    "require_callable",
    "set_guarded",
    "shorten",
    "uninterrupted",
    "updates",
    "whole_number",
]
