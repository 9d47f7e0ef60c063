"""Running a backend's checks in a worker, which is replaced whenever it dies."""

from __future__ import annotations

import difflib
import time
from typing import Any

from lodflow_conformance.processes import Worker, WorkerDied
from lodflow_conformance.results import BackendResults, Obstacle, Result, Status, Story, printable
from lodflow_core.errors import BackendError, WorkerError
from lodflow_core.plugins import DEFAULT_BACKEND

_START_SECONDS = 300.0  # for lodflow's own imports, before any plugin's


class Installation:
    """The installed plugins and scenarios, as workers find them. Leaving it ends all workers."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.stories: list[Story] = []
        self.working: list[str] = []
        self.broken: list[str] = []
        self._fatal: dict[str, str] = {}
        self._workers: list[Worker] = []
        self._spare: Worker | None = None

    def __enter__(self) -> Installation:
        try:
            self._spare = self.worker()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.kill()

    def worker(self) -> Worker:
        """A worker with no backend open, and with every plugin that imports without crashing."""
        worker, self._spare = self._spare, None
        while worker is None:
            self._workers = [*(each for each in self._workers if each.is_alive), Worker()]
            try:
                worker = self._with_plugins(self._workers[-1])
            except WorkerDied as death:
                raise WorkerError(
                    f"The suite cannot start: its worker process {death.how}.",
                    *printable(death.output).splitlines()[-6:],
                    fix="run `lodflow backends`, and reinstall or remove the package that fails.",
                ) from None
        return worker

    def _with_plugins(self, worker: Worker) -> Worker | None:
        for name in worker.ask("entry_names", seconds=_START_SECONDS):
            try:
                if name not in self._fatal:
                    worker.ask("import_plugin", name, seconds=self.seconds)
            except WorkerDied as death:
                self._fatal[name] = f"the process that imported it {death.how}."
                return None
        found = worker.ask("install", self._fatal, seconds=self.seconds)
        self.working = sorted(found["working"], key=lambda name: (name != DEFAULT_BACKEND, name))
        self.broken = sorted(set(found["broken"]) - set(self.working))
        if not self.stories:
            self.stories = [Story(**each) for each in worker.ask("stories", seconds=_START_SECONDS)]
        return worker

    def require_known(self, spec: str) -> None:
        name = spec.partition(":")[0]
        if name not in (*self.working, *self.broken):
            close = difflib.get_close_matches(name.lower(), self.working, n=1)
            raise BackendError(
                f"There is no backend named {name!r}. Installed: {', '.join(self.working)}.",
                fix=f"did you mean {close[0]!r}?" if close else "leave --backend out to run all.",
            )


class Session:
    """One backend's run. `found` starts with a "not run" result for each check."""

    def __init__(self, installation: Installation, name: str, *, sample: bool, asked: bool) -> None:
        self._installation, self._sample = installation, sample
        self._worker: Worker | None = None
        self._configurations: dict[str, Any] = {}
        self.found = BackendResults(name)
        # A missing driver fails the run only if the backend was asked for. A broken plugin always
        # does.
        self._open(is_needed=asked or name in installation.broken)
        self._is_lost = not self._configurations
        for configuration, about in self._configurations.items():
            for check, is_taken in about["checks"].items():
                listed = self.found.results if is_taken else self.found.left_out
                listed.append(Result(printable(configuration), printable(check)))

    def _open(self, is_needed: bool) -> None:
        found, worker = self.found, self._installation.worker()
        try:
            about = worker.ask("open", found.name, self._sample, seconds=self._installation.seconds)
        except WorkerDied as death:
            found.obstacles.append(Obstacle(found.name, f"the process that opened it {death.how}."))
            return
        for each in about["obstacles"]:
            if all(each["name"] != known.name for known in found.obstacles):
                name, reason, fix = (printable(each[key]) for key in ("name", "reason", "fix"))
                found.obstacles.append(Obstacle(name, reason, fix, is_needed))
        if not about["configurations"]:
            worker.close()
            return
        self._worker, self._configurations = worker, about["configurations"]
        found.device = printable(about["device"])

    def _live_worker(self) -> Worker | None:
        if not self._is_lost and not (self._worker and self._worker.is_alive):
            self._open(is_needed=True)
            self._is_lost = not (self._worker and self._worker.is_alive)
        return None if self._is_lost else self._worker

    def run(self, result: Result) -> None:
        """Fill `result` in. It stays not run if the backend can no longer be opened."""
        worker, seconds = self._live_worker(), self._installation.seconds
        if worker is None:
            return
        started = time.perf_counter()
        try:
            answer = worker.ask("run", result.configuration, result.check, seconds=seconds)
            status, message = Status(answer["status"]), answer["message"]
            result.errors_shown = list(map(printable, answer["errors_shown"]))
            if status.is_failure and (output := worker.output()):
                message += f"\nIt printed:\n{output}"
        except WorkerDied as death:
            status, message = death.status, f"The process {death.how}.\n{death.output}".rstrip()
        result.seconds = time.perf_counter() - started
        if status.is_failure and worker.is_alive:
            self._end_if_unsound(worker)
        known = self._configurations[result.configuration]["known_failures"]
        if result.check in known:
            reason, must_fail = known[result.check]
            if status.is_failure:
                status, message = Status.KNOWN_FAILURE, f"{reason}\n{message}"
            elif must_fail:
                status = Status.STALE
                message = (
                    f"It passes, but is listed as a known failure: {reason}\nRemove the entry."
                )
        result.status, result.message = status, printable(message)

    def _end_if_unsound(self, worker: Worker) -> None:
        try:
            if not worker.ask("is_sound", seconds=self._installation.seconds):
                worker.kill()
        except WorkerDied:
            return

    def close(self) -> None:
        if self._worker is not None and self._worker.is_alive:
            self._worker.close()
