"""Where Fluid keeps `BackwardStrategy`."""

from lodflow_fluid.eager.gradients import BackwardStrategy

__all__ = ["BackwardStrategy"]
