"""From a traced block to a plan that runs it."""

from lodflow_core.execution.lowering import pruned
from lodflow_core.execution.passes import COPY
from lodflow_core.execution.plans import Plan
from lodflow_core.execution.runner import Runner, varying_parts

__all__ = ["COPY", "Plan", "Runner", "pruned", "varying_parts"]
