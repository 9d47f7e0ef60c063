"""The `numba` kernel set: fused, vectorised and threaded kernels over the plain ones."""

from lodflow_numpy.tuned import (  # noqa: F401  (each adds its kernels to the table)
    activations,
    attention,
    batch_norm,
    classic_gru,
    convolutions,
    copying,
    crf,
    ctc,
    formulas,
    gru,
    indexing,
    layer_norm,
    lstm,
    pooling,
    products,
    randomness,
    segments,
    selecting,
    softmax,
    table,
    updates,
)
from lodflow_numpy.tuned.fallback import with_fallback

__all__ = ["KERNELS"]

KERNELS = with_fallback(table.KERNELS)
