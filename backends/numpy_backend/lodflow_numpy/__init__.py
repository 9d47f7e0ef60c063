"""The CPU backend: plain NumPy kernels, and a tuned Numba set over them."""
