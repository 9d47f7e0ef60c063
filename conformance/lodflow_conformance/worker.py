"""The process in which plugins are imported and checks run. The runner itself touches neither.

It answers one request at a time: a line of JSON that names a method of `Handler`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import json
import os
import sys
import traceback
from importlib import metadata
from typing import Any

import numpy as np

from lodflow_conformance import expectations, scenario_checks, suite
from lodflow_conformance.processes import REPLY
from lodflow_conformance.results import Status
from lodflow_core import plugins
from lodflow_core.errors import BackendError


def _describe(error: BaseException) -> str:
    if isinstance(error, expectations.Mismatch):
        cause = [] if error.__cause__ is None else [_describe(error.__cause__)]
        return "\n".join([str(error), *getattr(error, "__notes__", ()), *cause])
    full = os.environ.get("LODFLOW_TRACEBACK") == "full"
    return "".join(traceback.format_exception(error, limit=None if full else -3)).rstrip()


def _is_unsupported(error: BaseException | None) -> bool:
    lacks_kernel = isinstance(error, BackendError) and "has no kernel" in error.cause
    return lacks_kernel or isinstance(error, NotImplementedError)


def _obstacle(name: str, error: BackendError) -> dict[str, str]:
    reason = error.cause.rpartition("cannot run: ")[2]
    return {"name": name, "reason": reason, "fix": error.fix or ""}


@dataclasses.dataclass(frozen=True)
class _FatalEntry:
    """Stands in for an entry point whose import has killed another worker."""

    name: str
    reason: str

    def load(self) -> None:
        raise BackendError(self.reason)


class Handler:
    """What the runner may ask for. Arguments and results are plain data."""

    def __init__(self) -> None:
        found = metadata.entry_points(group=plugins.ENTRY_POINT_GROUP)
        self._entries = sorted(found, key=lambda entry: entry.name)
        self._configurations: dict[str, suite.Configuration] = {}
        self._checks: dict[str, suite.Check] = {}
        suite.checks()  # here, so that importing them counts against no check's time

    def entry_names(self) -> list[str]:
        return [entry.name for entry in self._entries]

    def import_plugin(self, name: str) -> None:
        for entry in self._entries:
            if entry.name == name:
                with contextlib.suppress(Exception, SystemExit):  # `install` keeps the reason
                    entry.load()

    def install(self, fatal: dict[str, str]) -> dict[str, list[str]]:
        """Register the plugins. Those in `fatal` are recorded as broken, with the given reason."""
        installed = plugins.Plugins(
            _FatalEntry(entry.name, fatal[entry.name]) if entry.name in fatal else entry
            for entry in self._entries
        )
        plugins.install(installed)
        return {"working": list(installed.infos), "broken": list(installed.broken)}

    def stories(self) -> list[dict[str, Any]]:
        return [
            {
                "name": each.name,
                "is_founding": each.name in scenario_checks.FOUNDING,
                "paragraphs": each.story,
                "code": each.code,
            }
            for each in scenario_checks.found()
        ]

    def open(self, name: str, sample: bool) -> dict[str, Any]:
        """Open a backend. Returns its device, its configurations' checks, and any obstacles."""
        broken = plugins.installed().broken
        were_broken = set(broken)
        try:
            found = suite.configurations(name)
        except BackendError as error:
            return {"device": "", "configurations": {}, "obstacles": [_obstacle(name, error)]}
        os.environ["LODFLOW_BACKEND"] = name  # for the processes that a scenario starts
        self._configurations = {each.name: each for each in found}
        self._checks = {check.name: check for each in found for check in each.checks()}
        backend = found[-1].backend
        obstacles = [
            _obstacle(plugin, BackendError(f"its hook lodflow_kernel_sets failed: {reason}"))
            for plugin, reason in broken.items()
            if plugin not in were_broken
        ]
        for each in plugins.installed().kernel_sets(backend.name):
            if each.name not in (*backend.kernel_sets, *plugins.disabled_sets()):
                try:
                    plugins.open_backend(name, [each.name])
                except BackendError as error:
                    obstacles.append(_obstacle(f"{name}:{each.name}", error))
        configurations = {
            each.name: {
                "checks": {check.name: each.takes(check, sample) for check in each.checks()},
                "known_failures": dict(each.known_failures),
            }
            for each in found
            if any(each.takes(check, sample) for check in each.checks())
        }
        device = str(backend.device.description)
        return {"device": device, "configurations": configurations, "obstacles": obstacles}

    def run(self, configuration: str, check: str) -> dict[str, Any]:
        chosen, status, message = self._configurations[configuration], Status.PASSED, ""
        plugins.set_backend(chosen.backend)  # for the threads that a scenario starts
        with expectations.listening() as shown:
            try:
                chosen.run(self._checks[check])
            except BaseException as error:
                is_unsupported = _is_unsupported(error) or _is_unsupported(error.__cause__)
                status = Status.UNSUPPORTED if is_unsupported else Status.FAILED
                message = _describe(error)
        return {"status": status, "message": message, "errors_shown": list(dict.fromkeys(shown))}

    def is_sound(self) -> bool:
        """Whether the device still works. After an illegal access, a GPU refuses all work."""
        device = plugins.current_backend().device
        try:
            with device.session():
                return device.to_host(device.copy(device.from_host(np.ones(1)))).tolist() == [1]
        except Exception:
            return False


def main() -> None:
    # The pipes get descriptors of their own, out of reach of what a backend prints or reads.
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        faulthandler.enable()
        servant = Handler()
        for line in requests:
            method, arguments, seconds = json.loads(line)
            # This watchdog needs no GIL, prints where the hang is, and works if the runner is
            # killed.
            faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)
            answer = getattr(servant, method)(*arguments)
            faulthandler.cancel_dump_traceback_later()
            replies.write(b"\n" + REPLY + json.dumps(answer).encode() + b"\n")
            replies.flush()
