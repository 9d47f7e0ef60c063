"""Starting a worker process, sending it requests, and reporting how it died."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Any

from lodflow_conformance.results import Status

REPLY = b"lodflow-reply "  # Python's start-up may print to the same pipe

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from lodflow_conformance import worker; worker.main()"
)
_GRACE_SECONDS = 5.0  # for a worker to end by itself
_MAX_OUTPUT_BYTES, _MAX_OUTPUT_LINES = 1 << 16, 24


class WorkerDied(Exception):
    """The process crashed, or took too long. `output` is the end of what it printed meanwhile."""

    def __init__(self, status: Status, how: str, output: str) -> None:
        super().__init__(how)
        self.status, self.how, self.output = status, how, output


def _ending(code: int) -> str:
    if code < 0:
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
    return f"ended with the status {code:#x}" if code > 255 else f"ended with the status {code}"


def _forward(pipe: IO[bytes], replies: queue.SimpleQueue[bytes]) -> None:
    with pipe:
        for line in pipe:
            if line.startswith(REPLY) and line.endswith(b"\n"):
                replies.put(line.removeprefix(REPLY))


class Worker:
    """One process that runs `worker.main`. Its temporary files go when it does."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="lodflow-", ignore_cleanup_errors=True)
        self._log, self._log_start = Path(self._folder.name, "output"), 0
        settings = {"TMPDIR": self._folder.name, "PYTHONIOENCODING": "utf-8:backslashreplace"}
        settings["LODFLOW_CHECK_NAN"] = ""  # some cases are about NaN
        flags = ["-u", "-P", *["-B"] * sys.dont_write_bytecode]
        with open(self._log, "ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-c", _START, json.dumps(list(map(str, sys.path)))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **settings},
                start_new_session=True,  # on POSIX, so that its children can be ended with it
            )
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        arguments = self._process.stdout, self._replies
        threading.Thread(target=_forward, args=arguments, daemon=True).start()
        self.is_alive = True

    def ask(self, method: str, *arguments: Any, seconds: float) -> Any:
        """The answer of a method of `worker.Handler`. After `WorkerDied`, the worker is gone."""
        process, started = self._process, time.monotonic()
        assert process.stdin is not None
        self._log_start = self._log.stat().st_size
        with contextlib.suppress(OSError):  # it is dead already
            process.stdin.write(json.dumps([method, arguments, seconds]).encode() + b"\n")
            process.stdin.flush()
        # Poll the process: its children may keep the pipe open after it has died.
        while True:
            code = process.poll()
            with contextlib.suppress(queue.Empty):
                return json.loads(self._replies.get(timeout=0.05))
            waited = time.monotonic() - started
            if code is not None or waited > seconds + _GRACE_SECONDS:
                break
        output = self.output()
        self.kill()
        if code is None or waited >= seconds:
            raise WorkerDied(Status.TIMED_OUT, f"gave no answer in {seconds:g} s", output)
        raise WorkerDied(Status.CRASHED, _ending(code), output)

    def output(self) -> str:
        """The end of what it printed for the last request, with only the top of each stack."""
        with open(self._log, "rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - _MAX_OUTPUT_BYTES))
            text = log.read(_MAX_OUTPUT_BYTES).decode(errors="replace").replace("\r\n", "\n")
        if os.environ.get("LODFLOW_TRACEBACK") == "full":
            return text.strip()
        frame = r'(?:  File ".*", line \d+ in .*\n)'
        text = re.sub(rf"({frame}{{3}}){frame}+", r"\1", text)
        lines = [each for each in text.split("\n") if each and "Extension modules:" not in each]
        return "\n".join(lines[-_MAX_OUTPUT_LINES:])

    def close(self) -> None:
        """Let it end by itself, if it does so soon."""
        assert self._process.stdin is not None
        try:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self._process.stdin.close()
                self._process.wait(_GRACE_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        if not self.is_alive:
            return
        self.is_alive, process = False, self._process
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()
        assert process.stdin is not None
        with contextlib.suppress(OSError):
            process.stdin.close()
        self._folder.cleanup()
