"""What a plugin supplies so that several processes, called ranks, can train one model.

The hook `lodflow_job` gives the `Job`, which carries small messages. Arrays travel by the kernels
of a kernel set, so a faster transport for one device is only another set of a higher priority.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from lodflow_core.errors import BackendError
from lodflow_core.plugins.kernels import Backend, Device, Kernel, Kernels
from lodflow_core.primitives import random_state

__all__ = ["Collectives", "Job", "find", "kernels_of", "share_fresh_seed"]


class Job:
    """This process's place among the ranks. The base class is a job of one rank."""

    rank = 0
    size = 1
    local_rank = 0  # among the ranks on this machine

    def exchange(self, message: bytes) -> Sequence[bytes | None]:
        """Wait for every rank's message, and return them in order; None for a rank that ended."""
        return [message]


class Collectives(Protocol):
    """The kernels. The host calls them between regions, with arrays of `device`.

    The ranks have agreed on the call before, and all must get the same bits, in new arrays.
    """

    def all_reduce(
        self, device: Device, arrays: Sequence[Any], weight: float, reduction: str
    ) -> list[Any]:
        """The "sum", "max" or "min" over the ranks of `weight` times each array.

        A weight of 0 gives zeros, even for NaN. Integers come only with a weight of 1.
        """

    def all_gather(self, device: Device, array: Any, counts: Sequence[int]) -> Any:
        """The first `counts[rank]` rows of each rank's array, joined in the order of the ranks."""

    def broadcast(self, device: Device, arrays: Sequence[Any], root: int) -> list[Any]:
        """The arrays of the rank `root`."""


def kernels_of(collectives: Collectives) -> Kernels:
    """The kernels of `collectives`, for a `KernelSet`. Missing ones come from other sets."""
    kernels = Kernels()
    for name in ("all_reduce", "all_gather", "broadcast"):
        if hasattr(collectives, name):
            kernels.by_op[name] = Kernel(getattr(collectives, name))
    return kernels


def share_fresh_seed(broadcast: Callable[[int], int]) -> None:
    """Take the first rank's seed, if neither it nor this rank was given one by the user."""
    if random_state.is_fresh(seed := broadcast(random_state.current_seed())):
        random_state.replace_own_seed(seed)


def find(backend: Backend, name: str) -> Callable[..., Any]:
    """The backend's best kernel for a collective, with its device filled in."""
    if name not in backend.table:
        raise BackendError(
            f"None of the kernel sets in use ({', '.join(backend.kernel_sets)}) has {name}.",
            fix="add a set of collectives, such as 'mpi', to kernels=, and do not disable it.",
        )
    run = backend.table[name][0].run
    return lambda *arguments: run(backend.device, *arguments)
