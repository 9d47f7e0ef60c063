"""A plugin that fails when it is asked for kernel sets."""

from lodflow_core.backend import hookimpl


@hookimpl
def lodflow_kernel_sets(backend_name):
    raise KeyError(backend_name)
