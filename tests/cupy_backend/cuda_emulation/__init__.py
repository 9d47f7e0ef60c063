"""The `cupy` backend's real Python and CUDA source, run on the CPU.

A pass here is a pass under emulation. It says nothing of speed, of races between blocks, of the
device's math functions or of cuBLAS.
"""

import ctypes
import functools
import hashlib
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import types
from importlib import metadata
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from cuda_emulation import stand_in
from lodflow_core.plugins.discovery import ENTRY_POINT_GROUP, Plugins
from lodflow_core.plugins.kernels import cache_folder

COMPILER = shutil.which(os.environ.get("CXX", "g++"))
_SHIM = Path(__file__).with_name("shim.h")
_OPTIONS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-w")
# A GPU fuses a multiplication with the addition that follows. At -O1, g++ must be asked to.
_OPTIONS += ("-ffp-contract=fast", "-fexpensive-optimizations")
_OPTIONS += ("-mfma",) * __cpu_features__.get("FMA3", False)


@functools.cache
def _library(source):
    source = f"{_SHIM.read_text()}\n{source}"
    name = hashlib.sha256(repr((source, _OPTIONS)).encode()).hexdigest()[:32]
    cache = cache_folder("cuda-emulation")
    if cache and (cache / f"{name}.so").exists():
        return ctypes.CDLL(str(cache / f"{name}.so"))
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        built = Path(folder, f"{name}.so")
        command = [COMPILER, *_OPTIONS, "-x", "c++", "-", "-o", str(built)]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[:4000]
        return ctypes.CDLL(str(built.replace(cache / built.name) if cache else built))


def build(package, source, planted=None):
    """A library of every instantiation that `package`, the backend, declares in `source`."""
    exports = [
        f"EXPORT({stand_in.symbol_of(name)}, {name})"
        for kernel in package.launcher.DECLARED
        if package.sources.text(kernel.file) == source
        for name in map(kernel.instantiation, kernel.dtypes)
    ]
    return _library("\n".join([source.replace(*planted or ("", "")), *exports]))


def _is_private(name):
    return name.partition(".")[0] in ("cupy", "lodflow_cupy")


class Emulation:
    """A private copy of the backend, which only this object's `plugins` offer.

    `planted` is a pair (right, wrong): a bug to put into the CUDA source. `options` are those
    of `Machine`.
    """

    def __init__(self, planted=None, **options):
        self.machine = stand_in.Machine(lambda x: build(self.package, x, planted), **options)
        self.cupy = stand_in.cupy_module(self.machine)
        real = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_private(name)}
        try:
            sys.modules["cupy"] = self.cupy
            for name in ("plugin", "discovery", "kernels.sets"):
                importlib.import_module(f"lodflow_cupy.{name}")
        finally:
            own = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_private(name)}
            sys.modules.update(real)
        self.package = package = own["lodflow_cupy"]
        package.compiler.cache_folder = lambda name: None
        package.plugin._open = package.discovery.open_device
        package.plugin._kernel_set = functools.partial(getattr, package.kernels.sets)
        others = [x for x in metadata.entry_points(group=ENTRY_POINT_GROUP) if x.name != "cupy"]
        ours = types.SimpleNamespace(name="cupy", load=lambda: package.plugin)
        self.plugins = Plugins([ours, *others])

    def open(self, spec="cupy", kernels=None):
        return self.plugins.open(spec, kernels)
