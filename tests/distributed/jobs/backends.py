import sys
from pathlib import Path

import lodflow as lf
from lodflow_core.plugins import discovery as plugins


def choose(name):
    if name == "emulated":
        sys.path.insert(0, str(Path(__file__).parents[2] / "cupy_backend"))
        import cuda_emulation

        emulation = cuda_emulation.Emulation()
        plugins.install(emulation.plugins)
    lf.set_backend("cupy" if name == "emulated" else name)
