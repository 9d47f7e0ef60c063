"""The `numba` kernel set: fused, vectorised and threaded kernels over the plain ones."""

from lodflow_numpy.tuned import (  # noqa: F401  (each adds its kernels to the table)
    activations,
    attention,
    batch_norm,
    casts,
    classic_gru,
    convolutions,
    copies,
    crf,
    ctc,
    formulas,
    gru,
    indexing,
    layer_norm,
    lstm,
    pooling,
    products,
    quantized,
    randomness,
    rms_norm,
    rotary,
    sampling,
    segments,
    softmax,
    table,
    top_k,
    updates,
)
from lodflow_numpy.tuned.fallback import with_fallback

__all__ = ["KERNELS"]

KERNELS = with_fallback(table.KERNELS)
