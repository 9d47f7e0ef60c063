"""What a run found. Every report is made from these records."""

from __future__ import annotations

import enum
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

# Characters that terminals interpret, that XML forbids, or that UTF-8 cannot encode.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_MAX_CHARACTERS = 8000


def printable(text: str) -> str:
    """A backend's text, shortened and with its control characters spelt out."""
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]}\n[...]\n{text[-_MAX_CHARACTERS // 2 :]}"
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


class Status(enum.StrEnum):
    """How a check ended, from the worst to the best."""

    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"
    STALE = "stale"  # it passed, but is listed as a known failure
    KNOWN_FAILURE = "known failure"
    NOT_RUN = "not run"
    PARTLY_RUN = "partly run"  # only of a group of checks
    PASSED = "passed"

    @property
    def is_failure(self) -> bool:
        return _ORDER.index(self) < _ORDER.index(Status.KNOWN_FAILURE)


_ORDER = list(Status)


def worst(statuses: Iterable[Status]) -> Status:
    """The status of a group of checks. It has passed only if each of them has."""
    found = set(statuses)
    if found == {Status.PASSED, Status.NOT_RUN}:
        return Status.PARTLY_RUN
    return min(found, key=_ORDER.index, default=Status.NOT_RUN)


@dataclass
class Result:
    """One check on one configuration."""

    configuration: str
    check: str
    status: Status = Status.NOT_RUN
    seconds: float = 0.0
    message: str = ""  # why it did not pass
    errors_shown: list[str] = field(default_factory=list)  # to the user, in a scenario

    @property
    def id(self) -> str:
        return f"{self.configuration}-{self.check}"

    @property
    def group(self) -> str:
        """The scenario or the op that it is about, or its kind, such as "error"."""
        if self.check.startswith("scenario/"):
            return self.check.rpartition("-")[0]
        return re.split("[/-]", self.check)[0]


@dataclass(frozen=True)
class Obstacle:
    """Why a backend, or one of its kernel sets, was not run."""

    name: str
    reason: str
    fix: str = ""
    fails_the_run: bool = True


@dataclass
class BackendResults:
    """One backend's selected checks, and those that the selection left out."""

    name: str
    device: str = ""
    obstacles: list[Obstacle] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    left_out: list[Result] = field(default_factory=list)

    def by_configuration(self) -> dict[str, list[Result]]:
        found: dict[str, list[Result]] = {}
        for result in self.results:
            found.setdefault(result.configuration, []).append(result)
        return found

    def by_group(self) -> dict[str, Status]:
        found: dict[str, list[Status]] = {}
        for result in (*self.results, *self.left_out):
            found.setdefault(result.group, []).append(result.status)
        return {group: worst(statuses) for group, statuses in found.items()}


@dataclass(frozen=True)
class Story:
    """A scenario's description and source code."""

    name: str
    is_founding: bool
    paragraphs: dict[str, str]
    code: str

    @property
    def group(self) -> str:
        return f"scenario/{self.name}"


@dataclass
class Run:
    """A whole run. `about` has the versions, the platform, the time and the selection."""

    about: dict[str, str]
    stories: list[Story]
    backends: list[BackendResults]

    @property
    def results(self) -> list[Result]:
        return [result for backend in self.backends for result in backend.results]

    @property
    def obstacles(self) -> list[Obstacle]:
        return [obstacle for backend in self.backends for obstacle in backend.obstacles]

    @property
    def is_success(self) -> bool:
        counts = Counter(result.status for result in self.results)
        is_clean = counts.keys() <= {Status.PASSED, Status.KNOWN_FAILURE} and bool(counts)
        return is_clean and not any(obstacle.fails_the_run for obstacle in self.obstacles)

    def matrix(self) -> dict[str, list[Status]]:
        """For each group with a selected check, its status on each backend. Scenarios are first."""
        selected = dict.fromkeys(result.group for result in self.results)
        scenarios = [story.group for story in self.stories if story.group in selected]
        columns = [backend.by_group() for backend in self.backends]
        return {
            group: [column.get(group, Status.NOT_RUN) for column in columns]
            for group in dict.fromkeys([*scenarios, *sorted(selected)])
        }

    def scenario_rows(self) -> list[tuple[Story, list[Status]]]:
        matrix = self.matrix()
        return [(story, matrix[story.group]) for story in self.stories if story.group in matrix]

    def errors_shown(self, story: Story) -> list[str]:
        """What the scenario's mistake showed the user, on the first backend that ran it."""
        found = (each.errors_shown for each in self.results if each.group == story.group)
        return next(filter(None, found), [])


def tally(results: Iterable[Result]) -> dict[str, int]:
    """The counts of a summary. Every kind of failure is among the failed."""
    counts = Counter(Status.FAILED if each.status.is_failure else each.status for each in results)
    kinds = (Status.PASSED, Status.FAILED, Status.KNOWN_FAILURE, Status.NOT_RUN)
    return {kind.value: counts[kind] for kind in kinds}
