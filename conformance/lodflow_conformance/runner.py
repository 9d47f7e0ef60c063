"""Running the suite under pytest, apart from the user's own settings, with a compact report."""

from __future__ import annotations

import os
import sys
import textwrap
import traceback
from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from lodflow_conformance import suite
from lodflow_conformance.expectations import Mismatch
from lodflow_core import plugins
from lodflow_core.errors import ArgumentError, BackendError

_PACKAGE = Path(__file__).parent
_OPTIONS = (
    *("-c", str(_PACKAGE / "pytest.ini"), "--rootdir", str(_PACKAGE), "--noconftest"),
    *("--import-mode=importlib", "--assert=plain", "--capture=no"),
    *("-p", "no:terminal", "-p", "no:cacheprovider"),
)


def _describe(error: BaseException) -> str:
    if isinstance(error, Mismatch) and error.__cause__ is None:
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    full = os.environ.get("LODFLOW_TRACEBACK") == "full"
    return "".join(traceback.format_exception(error, limit=None if full else -3)).rstrip()


class _Report:
    """A pytest plugin that supplies the checks, and prints failures as they happen."""

    def __init__(self, parameters: list[Any], list_only: bool) -> None:
        self._parameters, self._list_only = parameters, list_only
        self.selected = 0
        self.passed: Counter[str] = Counter()
        self.failed: Counter[str] = Counter()
        self.seconds: dict[str, float] = defaultdict(float)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("configuration, check", self._parameters)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext, file=sys.stderr)

    def pytest_collection_finish(self, session: Any) -> None:
        self.selected = len(session.items)
        if self._list_only:
            print(*(item.callspec.id for item in session.items), sep="\n")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: Any, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        name = item.callspec.params["configuration"].name
        self.seconds[name] += call.duration
        if call.excinfo is not None:  # a skip too: nothing but a pass counts as one
            self.failed[name] += 1
            self.show_progress("")
            print(f"FAILED {item.callspec.id}")
            print(textwrap.indent(_describe(call.excinfo.value), "    "), flush=True)
        elif call.when == "call":
            self.passed[name] += 1
            self.show_progress(f"{self.passed.total() + self.failed.total()}/{self.selected}")
        return (yield)

    def show_progress(self, text: str) -> None:
        if sys.stderr.isatty():
            print(f"{text:<20}", end="\r", file=sys.stderr, flush=True)


def _unavailable(backends: Sequence[str]) -> dict[str, BackendError]:
    """Those of the installed `backends` that cannot run here. An unknown name is an error."""
    found, installed = {}, plugins.installed()
    for name in backends:
        try:
            plugins.open_backend(name)
        except BackendError as error:
            if name.partition(":")[0] not in (*installed.infos, *installed.broken):
                raise
            found[name] = error
    return found


def _show_not_run(unavailable: dict[str, BackendError], width: int = 0) -> None:
    for name, error in unavailable.items():
        print(f"{name:<{width}}  not run: {error.cause.rpartition('cannot run: ')[2]}")
        if error.fix:
            print(f"{'':<{max(width, len(name))}}  Fix: {error.fix}")


def run(
    backends: Sequence[str],
    pattern: str,
    *,
    sample: bool,
    list_only: bool,
    others: Sequence[str] = (),
    part: tuple[int, int] = (1, 1),
) -> int:
    """Run or list the checks whose names match `pattern`, and return the exit status.

    It is a failure if one of `backends` cannot run; of `others`, that is only shown. `part` is
    (n, count), for the nth of so many shares of the checks.
    """
    unavailable = _unavailable(backends)
    runnable = [name for name in dict.fromkeys(backends) if name not in unavailable]
    if not runnable:
        _show_not_run(unavailable)
        print("0 passed, 0 failed")
        return 1
    chosen = [each for name in runnable for each in suite.configurations(name)]
    parameters = suite.parameters(chosen, sample=sample)[part[0] - 1 :: part[1]]
    report = _Report(parameters, list_only)
    arguments = [str(_PACKAGE / "collected.py"), *_OPTIONS, f"-k={pattern}"]
    isolation = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    with mock.patch.dict(os.environ, isolation):
        status = pytest.main([*arguments, *["--collect-only"] * list_only], plugins=[report])
    report.show_progress("")
    if status in (pytest.ExitCode.NO_TESTS_COLLECTED, pytest.ExitCode.USAGE_ERROR):
        raise ArgumentError(
            f"No case matches -k {pattern!r}.",
            fix="give parts of the names that --list shows, joined by and, or, not.",
        )
    if list_only:
        _show_not_run(unavailable)
        return int(status) or int(bool(unavailable))
    width = max(len(each.name) for each in chosen)
    for name, seconds in report.seconds.items():
        counts = f"{report.passed[name]} passed, {report.failed[name]} failed"
        print(f"{name:<{width}}  {counts} in {seconds:.1f} s")
    _show_not_run({**unavailable, **_unavailable(others)}, width)
    passed, failed = report.passed.total(), report.failed.total()
    if passed + failed < report.selected:
        print(f"Stopped early: {report.selected - passed - failed} did not run.")
    print(f"{passed} passed, {failed} failed")
    return int(status) or int(passed != report.selected or bool(unavailable))
