"""Guards: the Python state that a trace depended on, checked before the trace is used again.

`bytecode` lists what each line reads and stores. `watcher` follows the lines that run during a
trace and looks those names up. `conditions` checks the results before each call.
"""

from lodflow_core.guards.bytecode import Constant, Path, Root, Use, lines_of
from lodflow_core.guards.conditions import PLAIN, is_same
from lodflow_core.guards.recorder import attributes_of, cells_of
from lodflow_core.guards.sources import is_library, is_library_class
from lodflow_core.guards.watcher import FOLLOWED_MODULES

__all__ = [
    "FOLLOWED_MODULES",
    "PLAIN",
    "Constant",
    "Path",
    "Root",
    "Use",
    "attributes_of",
    "cells_of",
    "is_library",
    "is_library_class",
    "is_same",
    "lines_of",
]
