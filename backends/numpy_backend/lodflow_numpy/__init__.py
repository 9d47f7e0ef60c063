"""The CPU backend: plain NumPy kernels, and a tuned Numba set over them."""

import lodflow_ops  # noqa: F401 (it defines the ops that have kernels here)
