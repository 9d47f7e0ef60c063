"""Joining an MPI job, its small messages, and leaving it."""

from __future__ import annotations

import atexit
import functools
import os
import time
from typing import Any

import numpy as np

from lodflow_core.collectives import Job, share_fresh_seed
from lodflow_core.errors import DistributedError
from lodflow_mpi import launchers
from lodflow_mpi.failures import Failures, time_limit_on_joining
from lodflow_mpi.stalls import StallInspector

_SLOT_BYTES = 256  # with the length; only a longer message takes a second round
_HAS_ENDED = -1
_SPIN_SECONDS, _SLEEP_SECONDS = 0.05, 0.001
_PLACE = "LODFLOW_MPI_PLACE"  # marks a rank's children, which inherit the launcher's variables


def _wait(request: Any, stalls: StallInspector) -> None:
    """Poll a request. Unlike MPI's own wait, this allows Ctrl-C and yields the processor."""
    deadline = time.perf_counter() + _SPIN_SECONDS
    while not request.Test():
        if time.perf_counter() >= deadline:
            stalls.poll()
            time.sleep(_SLEEP_SECONDS)
        elif hasattr(os, "sched_yield"):
            os.sched_yield()
        else:
            time.sleep(0)


class _ChildProcessJob(Job):
    """The job as a rank's child process sees it: it knows the rank, but cannot communicate."""

    def __init__(self, place: str) -> None:
        self.rank, self.size, self.local_rank = map(int, place.split())

    def exchange(self, message: bytes) -> list[bytes | None]:
        raise _called_by_worker(self.rank)


def _called_by_worker(rank: int) -> DistributedError:
    return DistributedError(
        f"A process that rank {rank} has started cannot talk to the other ranks.",
        fix='make this call in the rank itself, under `if __name__ == "__main__":`.',
    )


class MpiJob(Job):
    """All ranks of MPI's world, on communicators that the user's own messages cannot reach."""

    def __init__(self, mpi: Any) -> None:
        self.mpi, self.world = mpi, mpi.COMM_WORLD.Dup()
        self.rank, self.size = self.world.rank, self.world.size
        machine = self.world.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank = machine.rank
        machine.Free()
        # Not every launcher names its job, from which the ranks would have one seed already.
        share_fresh_seed(self.world.bcast)
        self._stalls = StallInspector(self.world)
        self._process = os.getpid()
        self._is_in_call = False
        self._ended: list[bytes | None] | None = None  # the answer, once any rank has ended
        self._failures = Failures(mpi)
        os.environ[_PLACE] = f"{self.rank} {self.size} {self.local_rank}"
        atexit.register(self._leave)

    def exchange(self, message: bytes) -> list[bytes | None]:
        if os.getpid() != self._process:
            raise _called_by_worker(self.rank)
        if self._is_in_call:
            raise DistributedError(
                f"Rank {self.rank} is still in an earlier call to the other ranks.",
                fix="make such calls from one thread, and do not go on after Ctrl-C in one.",
            )
        if self._ended is not None:
            return [each and message for each in self._ended]
        self._is_in_call = True
        messages = self._gather(message)
        self._is_in_call = False
        if None in messages:
            self._ended = messages
        return messages

    def _gather(self, message: bytes | None) -> list[bytes | None]:
        length, text = (_HAS_ENDED, b"") if message is None else (len(message), message)
        own = (length.to_bytes(8, "little", signed=True) + text)[:_SLOT_BYTES]
        own = own.ljust(_SLOT_BYTES)
        slots = np.empty((self.size, _SLOT_BYTES), np.uint8)
        self._stalls.begin(has_ended=message is None)
        _wait(self.world.Iallgather(own, slots), self._stalls)
        lengths = slots.view("<i8")[:, 0].tolist()
        if max(lengths) > _SLOT_BYTES - 8:
            return self.world.allgather(message)
        return [
            None if length == _HAS_ENDED else slot[8 : 8 + length].tobytes()
            for slot, length in zip(slots, lengths, strict=True)
        ]

    def _leave(self) -> None:
        """Answer the others' next call, or they would wait for this rank for ever."""
        if os.getpid() != self._process:
            return
        if not self.mpi.Is_finalized():
            if self._is_in_call:
                self._failures.abort()
            if self._ended is None:
                self._gather(None)
            self._stalls.listen()  # MPI complains of messages that nobody has read
        self._failures.stop_watchdog()


def _load_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        is_missing = getattr(error, "name", None) == "mpi4py"
        raise DistributedError(
            "This process is one of several ranks, but MPI cannot be loaded: "
            f"{str(error).strip().splitlines()[0]}.",
            fix='install lodflow with its mpi extra: pip install ".[mpi]" in its checkout.'
            if is_missing
            else "load your cluster's MPI library, or on one machine, pip install mpich.",
        ) from None
    if not MPI.Is_initialized():
        MPI.Init_thread()
        atexit.register(lambda: None if MPI.Is_finalized() else MPI.Finalize())
    return MPI


@functools.cache
def current_job() -> Job:
    """The job that this process is a rank of. The first call waits for all ranks."""
    if _PLACE in os.environ:
        return _ChildProcessJob(os.environ[_PLACE])
    with time_limit_on_joining():
        mpi = _load_mpi()
        job = MpiJob(mpi) if mpi.COMM_WORLD.size > 1 else Job()
    announced = launchers.announced_size()
    if job.size == 1 and announced not in (None, 1):
        raise DistributedError(
            f"The launcher started {announced} ranks, but MPI sees only this one, so each would "
            "train a model of its own.",
            f"mpi4py uses {mpi.get_vendor()[0]}.",
            fix="use the mpiexec of that library; with srun, pass --mpi=pmix or --mpi=pmi2.",
        )
    return job
