"""Running, listing or showing the chosen checks on the chosen backends."""

from __future__ import annotations

import difflib
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from lodflow_conformance import reports, selection
from lodflow_conformance.reports import terminal
from lodflow_conformance.results import Run, Story
from lodflow_conformance.sessions import Installation, Session
from lodflow_core.errors import ArgumentError

_INTERRUPTED = 130


@dataclass(frozen=True)
class Choice:
    """Which checks to take. `part` is (n, count), for the nth of so many shares."""

    backends: Sequence[str]  # none stands for all
    pattern: str
    sample: bool
    part: tuple[int, int]

    def __str__(self) -> str:
        words = [f"-k {self.pattern!r}"] * bool(self.pattern) + ["--sample"] * self.sample
        words += ["--part {}/{}".format(*self.part)] * (self.part[1] > 1)
        return " ".join(words) or "every check"


def _open(installation: Installation, names: Sequence[str], sample: bool) -> list[Session]:
    for name in names:
        installation.require_known(name)
    chosen = dict.fromkeys(names or (*installation.working, *installation.broken))
    return [Session(installation, name, sample=sample, asked=bool(names)) for name in chosen]


def _keep(sessions: Sequence[Session], ids: set[str]) -> None:
    for found in (session.found for session in sessions):
        found.left_out += [result for result in found.results if result.id not in ids]
        found.results = [result for result in found.results if result.id in ids]


def _select(installation: Installation, choice: Choice) -> tuple[list[Session], Run]:
    matches = selection.matcher(choice.pattern)
    sessions = _open(installation, choice.backends, choice.sample)
    about = {
        "lodflow": metadata.version("lodflow"),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "selection": str(choice),
    }
    run = Run(about, installation.stories, [session.found for session in sessions])
    if offered := [result.id for result in run.results]:
        (number, count), matching = choice.part, list(filter(matches, offered))
        if not matching:
            raise selection.no_match(choice.pattern)
        if number > len(matching):
            raise ArgumentError(
                f"Part {number} of {count} is empty, with only {len(matching)} selected.",
                fix="use fewer parts.",
            )
        _keep(sessions, set(matching[number - 1 :: count]))
    return sessions, run


def list_checks(choice: Choice, seconds: float) -> int:
    """Print the ids of the chosen checks, and return the exit status."""
    with Installation(seconds) as installation:
        _, run = _select(installation, choice)
    terminal.show(*(result.id for result in run.results))
    faults = [obstacle for obstacle in run.obstacles if obstacle.fails_the_run]
    terminal.show(*terminal.obstacle_lines(faults))
    return int(bool(faults) or not run.results)


def run_checks(choice: Choice, seconds: float, files: Mapping[str, Path]) -> int:
    """Run the chosen checks, write a report of each kind in `files`, and return the exit status.

    `seconds` limits each check. After Ctrl-C, the reports tell what was found until then.
    """
    write_reports, was_interrupted = reports.writer(files), False
    with Installation(seconds) as installation:
        sessions, run = _select(installation, choice)
        try:
            with terminal.Progress(len(run.results)) as progress:
                for session in sessions:
                    for result in session.found.results:
                        progress.begin(result)
                        session.run(result)
                        progress.end(result)
                    session.close()
        except KeyboardInterrupt:
            was_interrupted = True
    try:
        write_reports(run)
    finally:
        terminal.show(*terminal.summary(run))
    return _INTERRUPTED if was_interrupted else int(not run.is_success)


def _story_named(name: str, stories: Sequence[Story]) -> Story:
    by_name = {story.name: story for story in stories}
    bare = name.rpartition("/")[2].removesuffix(".py").partition("-")[0]
    if bare in by_name:
        return by_name[bare]
    close = [each for each in by_name if bare and bare in each]
    close = close[:3] or difflib.get_close_matches(bare, by_name, n=1)
    raise ArgumentError(
        f"There is no scenario named {name!r:.200}.",
        fix=f"did you mean {' or '.join(map(repr, close))}?"
        if close
        else "`lodflow conformance --list -k scenario` names them.",
    )


def show_scenario(name: str, backends: Sequence[str], seconds: float) -> int:
    """Print a scenario and the message that it gives on each backend; return the exit status."""
    with Installation(seconds) as installation:
        story = _story_named(name, installation.stories)
        sessions = _open(installation, backends, sample=False)
        terminal.show(*terminal.story_lines(story))
        for session in sessions:
            results = [each for each in session.found.results if each.group == story.group]
            _keep([session], {each.id for each in results[-2:]})  # the default configuration's
            for result in session.found.results:
                session.run(result)
                terminal.show(*terminal.outcome_lines(result))
            terminal.show(*terminal.obstacle_lines(session.found.obstacles))
    return int(not Run({}, [story], [session.found for session in sessions]).is_success)
