"""Where Fluid keeps `BackwardStrategy`."""

from lodflow.fluid.dygraph.gradients import BackwardStrategy

__all__ = ["BackwardStrategy"]
