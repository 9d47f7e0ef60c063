"""The CTC loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import FLOAT64, LoD
from lodflow_cupy.kernels.table import fused
from lodflow_cupy.kernels.transfers import offsets_of
from lodflow_cupy.launcher import FLOATS, CudaKernel, threads_for
from lodflow_cupy.memory import Array, current, empty, zeros

_CTC, _CTC_BACKWARD = (CudaKernel("ctc", name, FLOATS) for name in ("ctc_forward", "ctc_backward"))


def _ctc_gradient(
    saved: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    blank: int,
) -> list[Array]:
    (saved_losses, lattices, shared, threads), (losses,) = saved, outputs
    out, remainders = zeros(inputs[0].shape, losses.dtype), empty(lattices.shape, FLOAT64)
    arrays = (out, remainders, cotangents[0], saved_losses, lattices)
    _CTC_BACKWARD(losses.dtype, len(losses), *arrays, *shared, threads=threads)
    return [out]


@fused("ctc", gradient=_ctc_gradient)
def ctc(
    log_probs: Array, labels: Array, lod: LoD, label_lod: LoD, *, blank: int, save: bool
) -> tuple[Array, Any]:
    dtype, states = log_probs.dtype, 2 * label_lod.lengths() + 1
    starts = np.cumsum(np.append(0, lod.lengths() * states))
    tables = (offsets_of(lod), offsets_of(label_lod), current.device.upload(starts))
    shared = (log_probs, labels, *tables, log_probs.shape[1], blank)
    threads = threads_for(2 * label_lod.longest() + 1)
    losses, lattices = empty(states.shape, dtype), empty((int(starts[-1]),), FLOAT64)
    saved_losses = empty(states.shape, FLOAT64)
    _CTC(dtype, len(states), losses, saved_losses, lattices, *shared, threads=threads)
    return losses, (saved_losses, lattices, shared, threads)
