"""The CUDA backend, on CuPy."""

import lodflow_ops  # noqa: F401 (it defines the ops that have kernels here)
