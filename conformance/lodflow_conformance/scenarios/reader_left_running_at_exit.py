"""The mistake: a script stops early, and exits without calling `reset` on a started `py_reader`.

Before: Fluid 1.8.5 printed the right results, then aborted while the interpreter shut down.

Now: the script simply exits.

Source: https://github.com/PaddlePaddle/PGL/issues/24
"""

import subprocess
import sys
from pathlib import Path

from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal
from lodflow_conformance.scenarios._fluid import ones, rounded, started

# It runs no program, so that the new process need not start a backend.
_SCRIPT = """
import itertools
from lodflow.fluid import layers

reader = layers.py_reader(capacity=2, shapes=[[-1, 1]], dtypes=["float32"])
reader.decorate_tensor_provider(lambda: itertools.repeat([[[1.0]]]))
reader.start()
"""


def mistake(folder: Path) -> None:
    done = subprocess.run([sys.executable, "-c", _SCRIPT], capture_output=True, timeout=60)
    expect_equal((done.returncode, done.stderr), (0, b""))


def corrected(folder: Path) -> None:
    reader = layers.py_reader(capacity=2, shapes=[[-1, 1]], dtypes=["float32"])
    total = layers.reduce_sum(layers.read_file(reader))
    reader.decorate_tensor_provider(lambda: ([ones(2, 1)] for _ in range(10**9)))
    reader.start()
    expect_equal(rounded(started().run(fetch_list=[total])), [[2]])
    reader.reset()
