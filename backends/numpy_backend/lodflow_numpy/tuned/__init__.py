"""The `numba` kernel set: fused, vectorised and threaded kernels over the plain ones."""

from functools import partial

from lodflow_numpy import plain
from lodflow_numpy.tuned import (  # noqa: F401  (each adds its kernels to the table)
    activations,
    attention,
    attention_links,
    batch_norm,
    casts,
    classic_gru,
    convolutions,
    copies,
    crf,
    ctc,
    elementwise,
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
from lodflow_numpy.tuned.chains import join_chains
from lodflow_numpy.tuned.fallback import with_fallback

__all__ = ["KERNELS"]

KERNELS = with_fallback(table.KERNELS)
_OWN = [*(plain.KERNELS.by_op | KERNELS.by_op).values(), *(x.kernel for x in KERNELS.fusions)]
KERNELS.finishers.append(partial(join_chains, set(map(id, _OWN))))
