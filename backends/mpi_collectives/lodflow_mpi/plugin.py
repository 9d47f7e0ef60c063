"""The entry point of the MPI collectives. It offers nothing to a process that runs alone."""

from __future__ import annotations

from lodflow_core.backend import Kernels, KernelSet, hookimpl
from lodflow_core.collectives import Job, kernels_of
from lodflow_mpi import launchers

_PRIORITY = 100  # so that it is loaded before any set that sizes a pool of threads


def _load() -> Kernels:
    from lodflow_mpi.kernels import HostCollectives

    launchers.share_processors()
    return kernels_of(HostCollectives())


@hookimpl
def lodflow_kernel_sets(backend_name: str) -> list[KernelSet] | None:
    if not launchers.has_peers():
        return None
    return [KernelSet("mpi", _load, _PRIORITY, "collectives through MPI, in host memory")]


@hookimpl
def lodflow_job_id() -> int | None:
    return launchers.job_id() if launchers.has_peers() else None


@hookimpl
def lodflow_job() -> Job | None:
    launchers.refuse_torchrun()
    if not launchers.has_peers():
        return None
    from lodflow_mpi.job import current_job

    return current_job()
