"""Tracing: recording Python calls as blocks of ops."""

from lodflow_core.tracing.abstract import depth_of
from lodflow_core.tracing.builder import (
    VIEW,
    BlockBuilder,
    alias,
    as_tuple,
    keep,
    leaf,
    link,
    mark_cut,
    snapshot,
    view,
)
from lodflow_core.tracing.rewrite import Renaming, replay

__all__ = [
    "VIEW",
    "BlockBuilder",
    "Renaming",
    "alias",
    "as_tuple",
    "depth_of",
    "keep",
    "leaf",
    "link",
    "mark_cut",
    "replay",
    "snapshot",
    "view",
]
