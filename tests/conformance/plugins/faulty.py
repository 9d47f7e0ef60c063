"""Backends that are wrong on purpose. Each fault is in an op of its own."""

import math
import os
import sys
import time
from pathlib import Path

import numpy as np

from lodflow_core.backend import BackendInfo, Device, Kernels, KernelSet, hookimpl
from lodflow_numpy import plain

MARKUP = "<script>alert(1)</script> & ]]> \x1b[2J\x00 \u4e2d \udc80"
KNOWN = {
    "sqrt-eager-float64": "the <b>root</b> is approximate",
    "square-eager-float64": "it was wrong once",
    "no_such-check": "it was renamed",
}


class FragileDevice(Device):
    description = "a <i>faulty</i> device"
    is_poisoned = False

    def from_host(self, array):
        if self.is_poisoned:
            raise RuntimeError("an illegal address was met earlier")
        return array


def poison(x):
    FragileDevice.is_poisoned = True
    raise RuntimeError("illegal address")


def crash(x):
    print("last words")
    os.abort()


def hang(x):
    Path("hanging").write_text(str(os.getpid()))
    while True:
        time.sleep(1)


def shout(x, *, axis):
    print("0 passed, 0 failed")
    raise ValueError(MARKUP)


def refuse(x, *, axis, reverse):
    raise NotImplementedError("no cumulative sums here")


def right_gelu(x, save):
    return x * (1 + plain.erf(x * math.sqrt(0.5))) / 2, None


def even_segment_sum(x, lod):
    parts = np.array_split(x, len(lod.lengths())) if len(lod.lengths()) else []
    return np.array([part.sum(0) for part in parts], x.dtype).reshape(len(parts), *x.shape[1:])


FAULTS = {
    "tanh": lambda x: np.tanh(x) * 1.001,
    "sqrt": lambda x: np.sqrt(x) + 0.01,
    "segment_sum": even_segment_sum,
    "check_range": lambda *inputs, report: None,
    "floor": crash,
    "sign": hang,
    "log1p": poison,
    "sin": lambda x: sys.exit(0),
    "argmax": shout,
    "cumsum": refuse,
}


def load():
    kernels = Kernels()
    for name, run in FAULTS.items():
        kernels.add(name)(run)
    kernels.add("gelu", gradient=lambda saved, xs, ys, cotangents, needs: cotangents)(right_gelu)
    kernels.by_op = {**plain.KERNELS.by_op, **kernels.by_op}
    return kernels


@hookimpl
def lodflow_backend():
    return BackendInfo("faulty", "wrong on purpose", lambda which: FragileDevice())


@hookimpl
def lodflow_kernel_sets(backend_name):
    return [KernelSet("all", load, known_failures=KNOWN)] if backend_name == "faulty" else None
