"""Report which ranks a stalled collective call is waiting for."""

from __future__ import annotations

import sys
import time
from collections.abc import Container
from typing import Any

from lodflow_core.errors import user_site
from lodflow_mpi.failures import seconds_from

_WAIT_SECONDS = 60
_ANSWER_SECONDS = 1.0
_MAX_RANKS_NAMED = 16


class StallInspector:
    """After a long wait, a rank notifies the others. Those that do not reply are reported."""

    def __init__(self, world: Any) -> None:
        self._ranks = world.Dup()
        self._warn_seconds = seconds_from("LODFLOW_MPI_WAIT_SECONDS", _WAIT_SECONDS)
        self._round = 0
        self._sent: list[Any] = []

    def begin(self, has_ended: bool) -> None:
        """Start a wait. A rank that `has_ended` replies to others, but reports no stall itself."""
        self._round += 1
        self._has_ended, self._began = has_ended, time.monotonic()
        self._present: dict[int, bool] = {}  # whether each rank that was heard has ended
        self._answered: float | None = None
        self._is_over = False

    def listen(self) -> None:
        """Take in the others' messages. Those of earlier waits are dropped."""
        while (message := self._ranks.improbe()) is not None:
            number, rank, has_ended = message.recv()
            if number == self._round:
                self._present[rank] = has_ended
        self._sent = [request for request in self._sent if not request.Test()]

    def poll(self) -> None:
        """Exchange notices and report a stall. Call it repeatedly while waiting."""
        self.listen()
        now, own = time.monotonic(), self._ranks.rank
        if self._answered is None:
            if self._present or (now - self._began > self._warn_seconds and not self._has_ended):
                self._answered, self._present[own] = now, self._has_ended
                answer = (self._round, own, self._has_ended)
                self._sent += [self._ranks.isend(answer, rank) for rank in self._others({own})]
        elif now - self._answered > _ANSWER_SECONDS and not self._is_over:
            self._is_over = True
            reporter = min((rank for rank, ended in self._present.items() if not ended), default=-1)
            if reporter == own and (absent := self._others(self._present)):
                self._report(absent)

    def _others(self, ranks: Container[int]) -> list[int]:
        return [rank for rank in range(self._ranks.size) if rank not in ranks]

    def _report(self, absent: list[int]) -> None:
        names = ", ".join(map(str, absent[:_MAX_RANKS_NAMED]))
        if len(absent) > _MAX_RANKS_NAMED:
            names += f" and {len(absent) - _MAX_RANKS_NAMED} more"
        print(
            f"lodflow: rank {self._ranks.rank} is waiting for rank{'s' * (len(absent) > 1)} "
            f"{names}, after more than {self._warn_seconds} s.\n  At {user_site()}",
            file=sys.stderr,
            flush=True,
        )
