"""With this folder on its path, a process imports the stand-in as CuPy.

`benchmarks/gpu_check.py --rehearse` puts it there.
"""

import sys

from cuda_emulation import build, stand_in

machine = stand_in.Machine(lambda source: build(sys.modules["lodflow_cupy"], source))
sys.modules[__name__] = module = stand_in.cupy_module(machine)
module.__spec__ = __spec__
