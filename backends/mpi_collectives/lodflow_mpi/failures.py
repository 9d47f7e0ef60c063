"""Ending the whole job, with one message, when a rank fails or is killed."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from lodflow_core.errors import ArgumentError

_GRACE_SECONDS = 1.0  # for a lower rank to fail too, as all do on a mistake in the script
_REPORTER_SECONDS = 10.0  # for the rank that reports to end the job
_FORWARDING_SECONDS = 0.3  # a launcher drops the output that it has not passed on by the abort
_WATCHDOG = 'read -r word || { printf "%s\\n" "$1" >&2; sleep 0.3; $2; }'
_JOIN_SECONDS = 300
_JOIN_TIMER = """
import os, signal, sys, threading
reader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
reader.start()
reader.join(int(sys.argv[1]))
if reader.is_alive():
    print(sys.argv[3], file=sys.stderr, flush=True)
    os.kill(int(sys.argv[2]), signal.SIGTERM)
"""


def seconds_from(variable: str, default: int) -> int:
    """Read a time limit from an environment variable."""
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or not 0 < int(text) <= 10**6:
        raise ArgumentError(
            f"{variable} is {text!r}.", fix="set it to a whole number, 1 to 1000000."
        )
    return int(text)


@contextlib.contextmanager
def time_limit_on_joining() -> Iterator[None]:
    """Kill this process if joining takes too long.

    MPICH waits for ever for a rank that died before it joined. It holds the GIL meanwhile, so the
    timer is a separate process.
    """
    text = str(seconds_from("LODFLOW_MPI_JOIN_SECONDS", _JOIN_SECONDS))
    message = (
        f"lodflow: not all ranks have joined within {text} s, so the job ends.\n"
        "  Fix: look above for a rank's error; after a slow start, raise LODFLOW_MPI_JOIN_SECONDS."
    )
    command = [sys.executable, "-I", "-S", "-c", _JOIN_TIMER, text, str(os.getpid()), message]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        yield


class Failures:
    """Reports this rank's uncaught exception, or its sudden death, and takes the others down."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._notices = mpi, mpi.COMM_WORLD.Dup()
        rank, size = self._notices.rank, self._notices.size
        self._name = f"rank {rank} of {size} (process {os.getpid()} on {socket.gethostname()})"
        self._process = os.getpid()
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._show, sys.excepthook = sys.excepthook, self._report
        if os.environ.get("PMI_FD", "").isdecimal():
            with contextlib.suppress(OSError):  # without a shell, the launcher's message must do
                self._start_watchdog(int(os.environ["PMI_FD"]))

    def _start_watchdog(self, link: int) -> None:
        """Start a shell that reports this process's death, since MPICH's launcher names no rank.

        The shell holds the launcher's socket, `link`, open until it has printed. The launcher then
        kills the other ranks and their watchdogs. The shell also kills this rank's children,
        because the launcher may miss an orphan and wait for its output for ever.
        """
        message = (
            f"lodflow: {self._name} was killed or crashed, so the job ends.\n"
            "  Fix: look for a lack of memory or a time limit, then resume from a checkpoint."
        )
        # Only a group that this rank leads is sure to hold nobody else's process.
        clean_up = "kill -s KILL 0" if os.getpgrp() == os.getpid() else "true"
        watchdog = self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "lodflow-watchdog", message, clean_up],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[link],
        )

        def close_in_child() -> None:  # or a forked worker would keep both open for a dead rank
            if self._watchdog is not None and watchdog.stdin is not None:
                self._watchdog = None
                watchdog.stdin.close()
                with contextlib.suppress(OSError):
                    os.close(link)

        os.register_at_fork(after_in_child=close_in_child)

    def stop_watchdog(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            watchdog.communicate(b"\n")

    def _is_reported_elsewhere(self) -> bool:
        """Tell the higher ranks of this failure, and listen for that of a lower one."""
        notices = self._notices
        sent = [notices.Isend(b"", other) for other in range(notices.rank + 1, notices.size)]
        deadline = time.monotonic() + (_GRACE_SECONDS if notices.rank else 0)
        while not notices.Iprobe():
            self._mpi.Request.Testall(sent)
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True

    def _report(self, *exception: Any) -> None:
        if os.getpid() != self._process or self._mpi.Is_finalized():
            self._show(*exception)
            return
        try:
            if self._is_reported_elsewhere():
                sys.stdout.flush()
                time.sleep(_REPORTER_SECONDS)
            print(f"lodflow: {self._name} stops the job:", file=sys.stderr)
            self._show(*exception)
        finally:
            self.abort()

    def abort(self) -> None:
        """End every rank, with the exit status 1."""
        try:
            self.stop_watchdog()
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(_FORWARDING_SECONDS)
        finally:
            self._mpi.COMM_WORLD.Abort(1)
            os._exit(1)  # MPICH's Abort may return before the launcher has acted
