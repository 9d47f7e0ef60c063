"""The tracer, which runs each op at once instead of adding it to a program."""

from lodflow_fluid.eager.tracer import Tracer

__all__ = ["Tracer"]
