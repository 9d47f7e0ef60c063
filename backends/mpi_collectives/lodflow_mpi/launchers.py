"""What `mpiexec` or `srun` has told this process, read without loading MPI."""

from __future__ import annotations

import os

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")
_RANKS = ("PMIX_RANK", "PMI_RANK")  # of launchers that leave the size to MPI


def _first_number(names: tuple[str, ...]) -> int | None:
    texts = (os.environ.get(name, "") for name in names)
    return next((int(text) for text in texts if text.isdecimal()), None)


def announced_size() -> int | None:
    """The number of ranks that were started, if the launcher says."""
    return _first_number(_SIZES)


def has_peers() -> bool:
    """Whether a launcher may have started other ranks beside this one."""
    size = announced_size()
    return _first_number(_RANKS) is not None if size is None else size > 1


def share_processors() -> None:
    """Give this rank's kernels their share of the machine, unless a thread count was chosen."""
    neighbours = _first_number(_LOCAL_SIZES)
    if neighbours and not any(map(os.environ.get, ("LODFLOW_NUM_THREADS", "OMP_NUM_THREADS"))):
        total = os.cpu_count() or 1
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
        os.environ["LODFLOW_NUM_THREADS"] = str(max(1, min(usable, total // neighbours)))
