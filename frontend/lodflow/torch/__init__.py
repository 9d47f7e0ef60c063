"""lodflow's layers for a PyTorch training loop. Gradients flow through all of them.

This module imports PyTorch, which is not installed with lodflow.
"""

from lodflow.torch._attention import attention
from lodflow.torch._crf import CRF
from lodflow.torch._recurrent import GRU, LSTM
from lodflow.torch._wrapped import Wrapped, wrap

__all__ = ["CRF", "GRU", "LSTM", "Wrapped", "attention", "wrap"]
