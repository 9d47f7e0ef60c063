"""The collectives. Arrays pass through host memory, so any device and any MPI library will do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from lodflow_core.backend import Device, accumulator
from lodflow_mpi.job import MpiJob, current_job

# Small arrays share a buffer of up to this size. No message is longer, as MPI counts in 32 bits.
BUFFER_BYTES = 1 << 25
_MAX_GATHERED_BYTES = 2**31 - 1
# MPI has no sum of narrow floats or bool, and Open MPI saturates narrow integers where NumPy wraps.
_WIDER: dict[np.dtype, np.dtype] = {
    np.dtype(np.bool_): np.dtype(np.uint8),
    **{np.dtype(name): np.dtype(np.int32) for name in ("int8", "uint8", "int16", "uint16")},
}


def _job() -> MpiJob:
    job = current_job()
    assert isinstance(job, MpiJob)
    return job


def _groups(arrays: Sequence[Any]) -> Iterator[list[int]]:
    """The positions of the arrays that share each buffer: of one type, and small together."""
    filling: dict[np.dtype, tuple[list[int], int]] = {}
    for at, array in enumerate(arrays):
        size = math.prod(array.shape) * array.dtype.itemsize
        group, used = filling.get(array.dtype, ([], 0))
        if group and used + size > BUFFER_BYTES:
            yield group
            group, used = [], 0
        group.append(at)
        filling[array.dtype] = group, used + size
    yield from (group for group, _ in filling.values())


def _pieces(buffer: np.ndarray) -> Iterator[np.ndarray]:
    step = BUFFER_BYTES // buffer.itemsize
    return (buffer[start : start + step] for start in range(0, len(buffer), step))


def _fused(
    device: Device,
    arrays: Sequence[Any],
    fill: Callable[[np.ndarray, Any], None],
    send: Callable[[np.ndarray], None],
) -> list[Any]:
    """`fill` each array's part of a buffer, `send` the buffers in place, and return the parts."""
    results: list[Any] = [None] * len(arrays)
    for group in _groups(arrays):
        dtype = arrays[group[0]].dtype
        edges = list(accumulate((math.prod(arrays[at].shape) for at in group), initial=0))
        buffer = np.empty(edges[-1], _WIDER.get(dtype, accumulator(dtype)))
        parts = {
            at: buffer[start:stop].reshape(arrays[at].shape)
            for at, (start, stop) in zip(group, pairwise(edges), strict=True)
        }
        for at, part in parts.items():
            fill(part, arrays[at])
        for piece in _pieces(buffer):
            send(piece)
        for at, part in parts.items():
            results[at] = device.from_host(part.astype(dtype, copy=False))
    return results


class HostCollectives:
    """See `lodflow_core.collectives.Collectives`."""

    def all_reduce(
        self, device: Device, arrays: Sequence[Any], weight: float, reduction: str
    ) -> list[Any]:
        job = _job()
        operation = getattr(job.mpi, reduction.upper())

        def fill(part: np.ndarray, array: Any) -> None:
            if weight in (0, 1):
                part[...] = device.to_host(array) if weight else 0
            else:
                np.multiply(device.to_host(array), weight, out=part, dtype=part.dtype)

        def send(piece: np.ndarray) -> None:
            # MPI compares with `<`, so ranks could disagree on whether a NaN wins.
            is_nan = np.isnan(piece) if reduction != "sum" and piece.dtype.kind == "f" else None
            job.world.Allreduce(job.mpi.IN_PLACE, piece, operation)
            if is_nan is not None:
                job.world.Allreduce(job.mpi.IN_PLACE, is_nan.view(np.uint8), job.mpi.MAX)
                piece[is_nan] = np.nan

        return _fused(device, arrays, fill, send)

    def all_gather(self, device: Device, array: Any, counts: Sequence[int]) -> Any:
        job, edges = _job(), list(accumulate(counts, initial=0))
        rows = np.empty((edges[-1], *array.shape[1:]), array.dtype)
        rows[edges[job.rank] : edges[job.rank + 1]] = device.to_host(array)[: counts[job.rank]]
        raw, width = rows.reshape(-1).view(np.uint8), rows[:1].nbytes
        if len(raw) > _MAX_GATHERED_BYTES:
            for rank, (start, stop) in enumerate(pairwise(edges)):
                for piece in _pieces(raw[start * width : stop * width]):
                    job.world.Bcast(piece, rank)
        elif len(raw):
            job.world.Allgatherv(job.mpi.IN_PLACE, [raw, [count * width for count in counts]])
        return device.from_host(rows)

    def broadcast(self, device: Device, arrays: Sequence[Any], root: int) -> list[Any]:
        job = _job()

        def fill(part: np.ndarray, array: Any) -> None:
            if job.rank == root:
                part[...] = device.to_host(array)

        return _fused(device, arrays, fill, lambda piece: job.world.Bcast(piece, root))
