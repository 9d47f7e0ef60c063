"""One worker process: starting it, calling it, and making sure that it ends."""

from __future__ import annotations

import contextlib
import io
import marshal
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from types import CodeType
from typing import Any

import cloudpickle

from lodflow_core.errors import WorkerError
from lodflow_datasets import config
from lodflow_datasets.pipeline import forks
from lodflow_datasets.pipeline.remote_errors import PortableError

Outcome = tuple[list[Any], BaseException | None]  # the results before an error, and that error
Work = Callable[[list[Any]], Outcome]

# A process forked while another's pipe is half set up would hold that pipe open for ever.
_starting = threading.Lock()


def _exit_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    first_parent = os.getppid()
    while not wait([parent.sentinel], 0.5) and os.getppid() == first_parent:
        pass
    os._exit(1)


def _serve(connection: Connection, work: Work | None) -> None:
    global _starting
    _starting = threading.Lock()  # a fork copies it locked
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # an inherited handler could hold up exit
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if work:
        forks.prepare_child()
    with contextlib.suppress(EOFError, OSError):
        pickled_work = b"" if work else connection.recv_bytes()
        while True:
            message = connection.recv_bytes()
            try:
                work = work or pickle.loads(pickled_work)
                results, error = work(pickle.loads(message))
            except BaseException as raised:
                results, error = [], raised
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()  # workers are killed, which would lose what they printed
            connection.send((results, None if error is None else PortableError(error)))


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle would drop the file's name from code, and so from the user's traceback.
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickle_for_workers(work: Work) -> bytes | None:
    """Return `work` as a new process needs it, or None if a fork will inherit it."""
    method = config.get_multiprocessing_start_method()
    if method == "fork":
        return None
    try:
        _Pickler(pickled := io.BytesIO()).dump(work)
        return pickled.getvalue()
    except Exception as error:
        raise WorkerError(
            f"The function or source cannot be sent to a worker started by {method!r}: {error}.",
            fix="open files and locks inside it, or pass python_multiprocessing=False for threads.",
        ) from None


class WorkerProcess:
    """Runs `work` in a process of its own, one call at a time."""

    def __init__(self, work: Work, pickled_work: bytes | None) -> None:
        self._unsent = self._pickled_work = pickled_work
        self._has_answered = False
        context: Any = multiprocessing.get_context(config.get_multiprocessing_start_method())
        with _starting:
            self._connection, far_end = context.Pipe()
            self._process = context.Process(
                target=_serve,
                args=(far_end, None if pickled_work else work),
                name="lodflow-worker",
                daemon=True,
            )
            try:
                with warnings.catch_warnings():  # of the dangers that `forks` deals with
                    warnings.filterwarnings("ignore", r".*\bfork\(\)")
                    self._process.start()
            except (OSError, AssertionError) as error:
                raise WorkerError(
                    f"A worker process could not start: {error}.",
                    fix="use fewer workers, or threads with python_multiprocessing=False.",
                ) from None
            finally:
                far_end.close()

    def __call__(self, items: list[Any]) -> Outcome:
        try:
            if self._unsent:
                self._connection.send_bytes(self._unsent)
                self._unsent = None
            self._connection.send(items)
            if self._connection not in wait([self._connection, self._process.sentinel]):
                raise EOFError
            results, error = self._connection.recv()
        except (EOFError, OSError):
            return [], self.exit_error()
        self._has_answered = True
        return results, None if error is None else error.rebuild()

    def has_died(self) -> bool:
        return bool(wait([self._process.sentinel], 0))

    def exit_error(self) -> WorkerError:
        self._process.join(1)
        code = self._process.exitcode
        how = f"exited with status {code}"
        fix = "run without workers (num_parallel_workers=1) to see the failure here."
        if code == forks.STUCK_STATUS:
            how = "was stuck in a library, such as JAX, whose threads do not survive a fork"
            fix = (
                "pass python_multiprocessing=False for threads, or call "
                'datasets.config.set_multiprocessing_start_method("spawn").'
            )
        elif code is not None and code < 0:
            name = next((known.name for known in signal.Signals if known == -code), -code)
            how = f"was killed by signal {name}"
            if name == "SIGKILL":
                fix = "the system may have run out of memory; use fewer workers or smaller rows."
        elif self._pickled_work and not self._has_answered:
            fix = (
                "a new worker imports your script: put its work under `if __name__ == '__main__':`."
            )
        return WorkerError(f"A worker process (pid {self._process.pid}) {how}.", fix=fix)

    def kill(self) -> None:
        self._process.kill()
        self._process.join(5)
