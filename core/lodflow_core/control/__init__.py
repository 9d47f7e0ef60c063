"""Control flow. Eagerly it is plain Python; traced, it is ops with sub-blocks."""

from lodflow_core.control import arrays
from lodflow_core.control.arrays import TensorArray
from lodflow_core.control.branches import cond
from lodflow_core.control.loops import while_loop
from lodflow_core.control.scanning import scan

__all__ = ["TensorArray", "arrays", "cond", "scan", "while_loop"]
