"""What `mpiexec` or `srun` has told this process, read without loading MPI."""

from __future__ import annotations

import contextlib
import os
import zlib
from pathlib import Path

from lodflow_core.backend import cpu_quota
from lodflow_core.errors import DistributedError

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")
_RANKS = ("PMIX_RANK", "PMI_RANK")  # of launchers that leave the size to MPI
_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID")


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


def refuse_torchrun() -> None:
    """PyTorch's launchers start processes that MPI cannot connect."""
    size, rank = _first_number(("WORLD_SIZE",)), _first_number(("RANK",))
    if size is None or size < 2 or rank is None:
        return
    # A script under mpiexec may set these two itself, for PyTorch.
    if not has_peers() or ("TORCHELASTIC_RUN_ID" in os.environ and size != announced_size()):
        raise DistributedError(
            f"This process is rank {rank} of {size} of a launcher such as torchrun, whose ranks "
            "lodflow cannot connect, so each would train a model of its own.",
            fix=f"start it with `mpiexec -n {size} python`; to run alone, unset WORLD_SIZE.",
        )


def _hydra_address() -> str | None:
    """Where MPICH's mpiexec listens. Only the proxy that started this rank is told, on Linux."""
    process = os.getppid()
    with contextlib.suppress(OSError):
        while process:
            words = os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).split("\0")
            if "--control-port" in words[:-1]:
                return words[words.index("--control-port") + 1]
            process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def job_id() -> int | None:
    """A hash of the launcher's name for this launch, which is the same on all machines."""
    names = [os.environ.get(name, "") for name in _JOB_NAMES]
    name = _hydra_address() if "MPI_LOCALNRANKS" in os.environ else " ".join(names).strip()
    return zlib.crc32(os.fsencode(name)) if name else None


def share_processors() -> None:
    """Give this rank's kernels their share of the machine, unless a thread count was chosen."""
    neighbours = _first_number(_LOCAL_SIZES)
    if neighbours and not any(map(os.environ.get, ("LODFLOW_NUM_THREADS", "OMP_NUM_THREADS"))):
        total = os.cpu_count() or 1
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
        share = int(min(total, cpu_quota())) // neighbours
        os.environ["LODFLOW_NUM_THREADS"] = str(max(1, min(usable, share)))
