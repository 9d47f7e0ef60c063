"""The linear-chain CRF layer."""

from __future__ import annotations

import numpy as np

from lodflow.nn.layers import positive_sizes
from lodflow.nn.module import Module, Parameter, parameter_dtype
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import api
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_ops import functional as ops


class CRF(Module):
    """A linear-chain conditional random field over emissions [rows, tags].

    Calling it with the right tags gives the loss, and `decode` gives the best tags. `transitions`
    is [from, to], and `start` and `end` are [tags]; all begin at zero.
    """

    @api
    def __init__(self, tags: int, *, dtype: DTypeLike = "float32") -> None:
        (tags,), dtype = positive_sizes("CRF", tags=tags), parameter_dtype(dtype)
        self.transitions = Parameter(np.zeros((tags, tags)), dtype)
        self.start, self.end = Parameter(np.zeros(tags), dtype), Parameter(np.zeros(tags), dtype)

    @api
    def forward(
        self, emissions: TensorLike, tags: TensorLike, *, reduction: str = "mean"
    ) -> Tensor:
        """The negative log-likelihood of `tags` [rows], by default averaged over sequences."""
        return ops.crf_loss(
            emissions, tags, self.transitions, self.start, self.end, reduction=reduction
        )

    @api
    def decode(self, emissions: TensorLike) -> Tensor:
        """The best tags: int64 [rows], with the LoD of the emissions."""
        return ops.crf_decode(emissions, self.transitions, self.start, self.end)

    def _settings(self) -> str:
        return str(self.start.shape[0])
