"""Control flow. Eagerly it is plain Python; traced, it is ops with sub-blocks."""

from lodflow_core.control.arrays import TensorArray
from lodflow_core.control.branches import COND, cond
from lodflow_core.control.carried import matching_leaves
from lodflow_core.control.loops import while_loop
from lodflow_core.control.scans import scan

__all__ = ["COND", "TensorArray", "cond", "matching_leaves", "scan", "while_loop"]
