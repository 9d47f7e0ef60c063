"""The Python side of the kernels in `cuda/`: shapes, launches and gradients."""
