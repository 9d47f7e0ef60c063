"""Adds a wrong kernel, and a kernel set that cannot be loaded, to another's backend."""

import importlib

import numpy as np

from lodflow_core.backend import Kernels, KernelSet, hookimpl


def load():
    kernels = Kernels()
    kernels.add("cos")(np.sin)
    return kernels


@hookimpl
def lodflow_kernel_sets(backend_name):
    absent = KernelSet("absent", lambda: importlib.import_module("no_such_library"), 2000)
    return [KernelSet("wrong", load, priority=1000), absent]
