"""The op library: sequence ops, RNNs, attention, convolution, CRF, CTC, beam search, losses.

Each op is defined through core's public calls, as a user's own op is. Importing the package
defines them all, so that backends can give them kernels and saved programs can name them.
"""

from lodflow_ops import functional, updates

__all__ = ["functional", "updates"]
