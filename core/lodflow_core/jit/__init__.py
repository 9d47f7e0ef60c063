"""`compile`: trace a function once, and run its program from then on."""

from lodflow_core.jit.arguments import LoDArgument, positional_names
from lodflow_core.jit.compiled import Compiled, compile, widest_trace_for, widest_traces
from lodflow_core.jit.traced import Traced

__all__ = [
    "Compiled",
    "LoDArgument",
    "Traced",
    "compile",
    "positional_names",
    "widest_trace_for",
    "widest_traces",
]
