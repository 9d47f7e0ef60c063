"""The linear-chain CRF, Viterbi decoding and CTC."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import FLOAT64, LoD
from lodflow_cupy.kernels.reductions import sum_rows
from lodflow_cupy.kernels.table import fused
from lodflow_cupy.kernels.transfers import offsets_of
from lodflow_cupy.launching import FLOATS, INT64, THREADS, CudaKernel
from lodflow_cupy.memory import Array, empty, here, zeros

_CRF, _CRF_BACKWARD, _CRF_MOVES, _VITERBI, _CTC, _CTC_BACKWARD = (
    CudaKernel("labelling", name, FLOATS)
    for name in (
        *("crf_forward", "crf_backward", "crf_moves", "viterbi"),
        *("ctc_forward", "ctc_backward"),
    )
)
_ROWS_A_PIECE, _MAX_PARTIAL_SUMS = 32, 1 << 20  # for the gradient of the transitions


def _threads(width: int) -> int:
    return min(-(-width // 32) * 32, THREADS)


def _along_chains(kernel: CudaKernel, inputs: Sequence[Any], *arrays: Array) -> None:
    *scores, lod = inputs
    dtype, tags = scores[0].dtype, scores[0].shape[1]
    kernel(dtype, lod.count(), *arrays, *scores, offsets_of(lod), tags, threads=_threads(tags))


def _crf_gradient(
    scores: Array, inputs: Any, outputs: Any, cotangents: Any, needs: Any
) -> list[Array | None]:
    (rows, tags), dtype = scores.shape, inputs[0].dtype
    d_emissions, ahead = empty(scores.shape, dtype), empty(scores.shape, FLOAT64)
    d_edges, weights = empty((len(outputs[0]), 2, tags), dtype), empty((rows, 2), FLOAT64)
    arrays = (d_emissions, d_edges, ahead, weights, cotangents[0], scores)
    _along_chains(_CRF_BACKWARD, inputs, *arrays)
    found: list[Array | None] = [d_emissions, None, None, None]
    if needs[1]:
        pieces = max(min(rows // _ROWS_A_PIECE, _MAX_PARTIAL_SUMS // tags**2), 1)
        arguments = (scores, ahead, weights, inputs[1], tags, rows, -(-rows // pieces))
        found[1] = sum_rows(_CRF_MOVES.fill(dtype, (pieces, tags, tags), *arguments))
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


def _ctc_gradient(
    saved: Any, inputs: Any, outputs: Any, cotangents: Any, needs: Any, *, blank: int
) -> list[Array]:
    (kept_losses, lattices, shared, threads), (losses,) = saved, outputs
    out, remainders = zeros(inputs[0].shape, losses.dtype), empty(lattices.shape, FLOAT64)
    arrays = (out, remainders, cotangents[0], kept_losses, lattices)
    _CTC_BACKWARD(losses.dtype, len(losses), *arrays, *shared, threads=threads)
    return [out]


@fused("ctc", gradient=_ctc_gradient)
def ctc(
    log_probs: Array, labels: Array, lod: LoD, label_lod: LoD, *, blank: int, save: bool
) -> tuple[Array, Any]:
    dtype, states = log_probs.dtype, 2 * label_lod.lengths() + 1
    starts = np.cumsum(np.append(0, lod.lengths() * states))
    tables = (offsets_of(lod), offsets_of(label_lod), here.device.upload(starts))
    shared = (log_probs, labels, *tables, log_probs.shape[1], blank)
    threads = _threads(2 * label_lod.longest() + 1)
    losses, lattices = empty(states.shape, dtype), empty((int(starts[-1]),), FLOAT64)
    kept_losses = empty(states.shape, FLOAT64)
    _CTC(dtype, len(states), losses, kept_losses, lattices, *shared, threads=threads)
    return losses, (kept_losses, lattices, shared, threads)
