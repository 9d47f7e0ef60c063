"""A run as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from lodflow_conformance.reports.terminal import counts
from lodflow_conformance.results import Result, Run, Status, Story

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class _Markup(str):
    """HTML that was made here. Any other string is text."""


def _tag(name: str, *content: str | Iterable[str], **attributes: str) -> _Markup:
    parts = [part for each in content for part in ([each] if isinstance(each, str) else each)]
    inner = "".join(part if isinstance(part, _Markup) else html.escape(part) for part in parts)
    listed = "".join(f' {key.rstrip("_")}="{html.escape(x)}"' for key, x in attributes.items())
    return _Markup(f"<{name}{listed}>{inner}</{name}>" + "\n" * (name in ("tr", "section")))


def _badge(status: Status, text: str = "") -> _Markup:
    kinds = {Status.PASSED: "good", Status.KNOWN_FAILURE: "known"}
    kind = "bad" if status.is_failure else kinds.get(status, "none")
    return _tag("span", text or status.value, class_=f"badge {kind}")


def _table(headings: Sequence[str], rows: Iterable[str], kind: str) -> _Markup:
    head = _tag("tr", (_tag("th", each, scope="col") for each in headings))
    table = _tag("table", _tag("thead", head), _tag("tbody", rows), class_=kind)
    return _tag("div", table, class_="scroll")


def _matrix(run: Run, heading: str, rows: Iterable[str]) -> _Markup:
    return _table([heading, *(backend.name for backend in run.backends)], rows, "matrix")


def _row(label: str, statuses: Sequence[Status]) -> _Markup:
    return _tag("tr", _tag("th", label, scope="row"), (_tag("td", _badge(x)) for x in statuses))


def _prose(words: str) -> list[str]:
    if words.startswith("https://") and " " not in words:
        return [_tag("a", words, href=words, rel="noreferrer")]
    return [_tag("code", part) if at % 2 else part for at, part in enumerate(words.split("`"))]


def _scenario_rows(run: Run, story: Story, statuses: Sequence[Status]) -> Iterator[_Markup]:
    """A scenario's row of statuses, then a full-width row that is shown when it is expanded."""
    name = [part for word in re.split("(?<=_)", story.name) for part in (word, _Markup("<wbr>"))]
    yield _row(_tag("details", _tag("summary", _tag("code", name))), statuses)
    parts = [_tag("p", _tag("b", f"{key}: "), _prose(x)) for key, x in story.paragraphs.items()]
    parts += [_tag("pre", message, class_="message") for message in run.errors_shown(story)]
    parts.append(_tag("details", _tag("summary", "Its code"), _tag("pre", story.code)))
    yield _tag("tr", _tag("td", parts, colspan=str(1 + len(statuses))), class_="story")


def _scenarios(run: Run) -> Iterator[_Markup]:
    for heading, is_founding in (("Founding scenario", True), ("Scenario", False)):
        found = [each for each in run.scenario_rows() if each[0].is_founding == is_founding]
        if rows := [row for each in found for row in _scenario_rows(run, *each)]:
            yield _matrix(run, heading, rows)


def _backend_rows(run: Run) -> Iterator[_Markup]:
    def row(name: str, device: str, *outcome: str) -> _Markup:
        label = _tag("th", _tag("code", name), scope="row")
        return _tag("tr", label, _tag("td", device), _tag("td", *outcome))

    for backend in run.backends:
        for name, results in backend.by_configuration().items():
            seconds = sum(result.seconds for result in results)
            yield row(name, backend.device, f"{counts(results)} in {seconds:.1f} s")
        for each in backend.obstacles:
            badge = _badge(Status.FAILED if each.fails_the_run else Status.NOT_RUN, "not run")
            yield row(each.name, "", badge, f" {each.reason}", f" Fix: {each.fix}" * bool(each.fix))


def _problem(result: Result, is_open: bool) -> _Markup:
    summary = _tag("summary", _badge(result.status), " ", _tag("code", result.id))
    state = {"open": ""} if is_open else {}
    return _tag("details", summary, _tag("pre", result.message), class_="problem", **state)


def _sections(run: Run) -> Iterator[_Markup]:
    def section(title: str, *content: str | Iterable[str]) -> _Markup:
        return _tag("section", _tag("h2", title), *content, id=title.lower().replace(" ", "-"))

    headings = ["Configuration", "Device", "Result"]
    yield section("Backends", _table(headings, _backend_rows(run), "backends"))
    if scenarios := list(_scenarios(run)):
        hint = "A user's mistake and its corrected twin. Open one for its story and its message."
        yield section("Scenarios", _tag("p", hint, class_="note"), scenarios)
    failures = [each for each in run.results if each.status.is_failure]
    known = [each for each in run.results if each.status is Status.KNOWN_FAILURE]
    for title, results in (("Failures", failures), ("Known failures", known)):
        if results:
            yield section(title, (_problem(each, at < 10) for at, each in enumerate(results)))
    scenario_groups = {story.group for story in run.stories}
    rows = [
        _row(_tag("code", group), statuses)
        for group, statuses in run.matrix().items()
        if group not in scenario_groups
    ]
    if rows:
        hint = "Each cell is the worst of its checks; partly run means that some were left out."
        yield section("Ops", _tag("p", hint, class_="note"), _matrix(run, "Op or kind", rows))


def as_html(run: Run) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    verdict = Status.PASSED if run.is_success else Status.FAILED
    totals: str = counts(run.results)
    if any(each.status.is_failure for each in run.results):
        totals = _tag("a", totals, href="#failures")
    header = _tag(
        "header",
        _tag("h1", "lodflow conformance"),
        _tag("p", _badge(verdict), " ", totals, class_="verdict"),
        _tag("p", " · ".join(f"{key} {x}" for key, x in run.about.items()), class_="note"),
    )
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"{_tag('title', f'lodflow conformance: {counts(run.results)}')}\n"
        f"<style>\n{style}</style>\n</head>\n"
        f"{_tag('body', header, _tag('main', _sections(run)))}\n</html>\n"
    )
