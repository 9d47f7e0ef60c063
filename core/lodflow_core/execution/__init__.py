"""From a traced program to a plan that runs it."""

from lodflow_core.execution import plans
from lodflow_core.execution.compiling import Compiled, compile
from lodflow_core.execution.executor import Executor
from lodflow_core.execution.programs import Program

__all__ = ["Compiled", "Executor", "Program", "compile", "plans"]
