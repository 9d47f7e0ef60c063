"""Range checks, which are put off until the host has to wait for the GPU anyway."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lodflow_cupy.launcher import INT64, CudaKernel, Table, blocks_for, tablefuls
from lodflow_cupy.memory import Array, address

_CHECK = CudaKernel("indexing", "check_range", [INT64])


class RangeCheck(NamedTuple):
    ids: Array  # int64
    low: int
    limit: int
    on_host: Callable[[], None]  # repeats the check, and raises its error


def launch_checks(checks: Sequence[RangeCheck], flag: Array) -> None:
    """Set `flag` if any id is out of its range."""
    for run in tablefuls(checks, 4):
        words = [word for x in run for word in (address(x.ids), x.ids.size, x.low, x.limit)]
        _CHECK(INT64, blocks_for(max(words[1::4])), flag, Table.of(words), len(run))
