"""Progress on standard error; failures, the matrix and the totals on standard output."""

from __future__ import annotations

import sys
import textwrap
import time
from collections.abc import Iterator, Sequence

from rich import progress
from rich.console import Console

from lodflow_conformance.results import Obstacle, Result, Run, Status, Story, tally
from lodflow_core.errors import plural

_WIDTH = 100
_SECONDS_BETWEEN_LINES = 30.0  # of progress, where there is no terminal to redraw


def show(*lines: str) -> None:
    """Print the lines, even where the console lacks one of their characters."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "".join(f"{line}\n" for line in lines)
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")


class Progress:
    """A bar on a terminal, or else a line now and then. Failures are printed as they happen."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._failed = total, 0, 0
        self._configuration, self._last_line = "", 0.0
        self._bar = progress.Progress(
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=total)
        self._is_live = sys.stderr.isatty() and self._bar.console.is_interactive

    def __enter__(self) -> Progress:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_live:
            self._bar.stop()

    def begin(self, result: Result) -> None:
        failed = f"{self._failed} failed, " * bool(self._failed)
        self._bar.update(self._task, completed=self._done, description=failed + result.id)
        is_due = time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES
        if not self._is_live and (is_due or result.configuration != self._configuration):
            print(f"[{self._done}/{self._total}] {result.configuration}", file=sys.stderr)
            self._configuration, self._last_line = result.configuration, time.monotonic()

    def end(self, result: Result) -> None:
        self._done += 1
        if result.status.is_failure:
            self._failed += 1
            self.__exit__()
            kind = "" if result.status is Status.FAILED else f" ({result.status})"
            show(f"FAILED {result.id}{kind}", _indented(result.message))
            self.__enter__()


def _cell(status: Status) -> str:
    return status.upper() if status.is_failure else status


def _matrix(run: Run) -> Iterator[str]:
    found = run.scenario_rows()
    rows = [["scenario", *(backend.name for backend in run.backends)]]
    rows += [[story.name, *map(_cell, statuses)] for story, statuses in found]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    founding = sum(story.is_founding for story, _ in found)
    for at, row in enumerate(rows if found else ()):
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
        if at and at in (founding, len(found)):
            yield ""


def obstacle_lines(obstacles: Sequence[Obstacle], width: int = 0) -> Iterator[str]:
    for each in obstacles:
        yield f"{each.name:<{width}}  not run: {' '.join(each.reason.split())}"
        if each.fix:
            yield f"{'':<{max(width, len(each.name))}}  Fix: {' '.join(each.fix.split())}"


def counts(results: Sequence[Result]) -> str:
    """As in "3 passed, 0 failed, 1 known failure"."""
    found = tally(results)
    known, not_run = found[Status.KNOWN_FAILURE], found[Status.NOT_RUN]
    words = [f"{found[kind]} {kind}" for kind in (Status.PASSED, Status.FAILED)]
    words += [plural(known, Status.KNOWN_FAILURE)] * bool(known)
    return ", ".join(words + [f"{not_run} not run"] * bool(not_run))


def summary(run: Run) -> Iterator[str]:
    yield from _matrix(run)
    for result in run.results:
        if result.status is Status.KNOWN_FAILURE:
            yield f"Known failure {result.id}: {result.message.splitlines()[0]}"
    rows = {name: each for found in run.backends for name, each in found.by_configuration().items()}
    width = max(map(len, rows), default=0)
    for name, results in rows.items():
        yield f"{name:<{width}}  {counts(results)} in {sum(x.seconds for x in results):.1f} s"
    yield from obstacle_lines(run.obstacles, width)
    found = tally(run.results)
    if found[Status.NOT_RUN]:
        yield f"Stopped early: {found[Status.NOT_RUN]} did not run."
    yield f"{found[Status.PASSED]} passed, {found[Status.FAILED]} failed"


def story_lines(story: Story) -> Iterator[str]:
    yield from (story.name, "")
    for label, words in story.paragraphs.items():
        wrap = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
        yield from (wrap.fill(f"{label}: {words}"), "")
    yield from (_indented(story.code), "")


def outcome_lines(result: Result) -> Iterator[str]:
    twin = result.check.rpartition("-")[2]
    seen = "It gives:" if result.errors_shown else "It gives no error."
    is_passed = result.status is Status.PASSED
    yield f"{twin} on {result.configuration}: {_cell(result.status)}. {seen * is_passed}".rstrip()
    yield from map(_indented, result.errors_shown if is_passed else [result.message])
