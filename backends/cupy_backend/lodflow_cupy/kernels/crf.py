"""The linear-chain CRF and Viterbi decoding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import FLOAT64
from lodflow_cupy.kernels.reductions import sum_rows
from lodflow_cupy.kernels.table import fused
from lodflow_cupy.kernels.transfers import offsets_of
from lodflow_cupy.launcher import FLOATS, INT64, CudaKernel, threads_for
from lodflow_cupy.memory import Array, empty

_CRF, _CRF_BACKWARD, _CRF_TRANSITIONS, _VITERBI = (
    CudaKernel("crf", name, FLOATS)
    for name in ("crf_forward", "crf_backward", "crf_transition_grads", "viterbi")
)
_ROWS_PER_PIECE, _MAX_PARTIAL_SUMS = 32, 1 << 20  # for the gradient of the transitions


def _along_chains(kernel: CudaKernel, inputs: Sequence[Any], *arrays: Array) -> None:
    *scores, lod = inputs
    dtype, tags = scores[0].dtype, scores[0].shape[1]
    kernel(dtype, lod.count(), *arrays, *scores, offsets_of(lod), tags, threads=threads_for(tags))


def _crf_gradient(
    scores: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
) -> list[Array | None]:
    (rows, tags), dtype = scores.shape, inputs[0].dtype
    d_emissions, ahead = empty(scores.shape, dtype), empty(scores.shape, FLOAT64)
    d_edges, weights = empty((len(outputs[0]), 2, tags), dtype), empty((rows, 2), FLOAT64)
    arrays = (d_emissions, d_edges, ahead, weights, cotangents[0], scores)
    _along_chains(_CRF_BACKWARD, inputs, *arrays)
    found: list[Array | None] = [d_emissions, None, None, None]
    if needs[1]:
        pieces = max(min(rows // _ROWS_PER_PIECE, _MAX_PARTIAL_SUMS // tags**2), 1)
        arguments = (scores, ahead, weights, inputs[1], tags, rows, -(-rows // pieces))
        found[1] = sum_rows(_CRF_TRANSITIONS.fill(dtype, (pieces, tags, tags), *arguments))
    if needs[2] or needs[3]:
        edges = sum_rows(d_edges)
        found[2:] = edges[0], edges[1]
    return found


@fused("crf_log_partition", gradient=_crf_gradient)
def crf_log_partition(*inputs: Any, save: bool) -> tuple[Array, Array]:
    emissions, lod = inputs[0], inputs[-1]
    totals, scores = empty((lod.count(),), emissions.dtype), empty(emissions.shape, FLOAT64)
    _along_chains(_CRF, inputs, totals, scores)
    return totals, scores


@fused("viterbi")
def viterbi(*inputs: Any) -> Array:
    shape, dtype = inputs[0].shape, inputs[0].dtype
    path = empty(shape[:1], INT64)
    _along_chains(_VITERBI, inputs, path, empty(shape, dtype), empty(shape, np.dtype("int32")))
    return path
