"""A run as JSON and as JUnit XML."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from xml.etree import ElementTree

from lodflow_conformance.results import Obstacle, Result, Run, Status, tally

_FORMAT, _VERSION = "lodflow.conformance", 1
_JUNIT_TAGS = {
    Status.CRASHED: "error",
    Status.TIMED_OUT: "error",
    Status.NOT_RUN: "error",
    Status.KNOWN_FAILURE: "skipped",
}


def as_json(run: Run) -> str:
    names = [backend.name for backend in run.backends]
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "about": run.about,
        "success": run.is_success,
        "counts": tally(run.results),
        "scenarios": [
            {
                "name": story.name,
                "founding": story.is_founding,
                "story": story.paragraphs,
                "status": dict(zip(names, statuses, strict=True)),
            }
            for story, statuses in run.scenario_rows()
        ],
        "backends": [
            {
                "name": backend.name,
                "device": backend.device,
                "not_run": [asdict(obstacle) for obstacle in backend.obstacles],
                "counts": tally(backend.results),
                "results": [
                    {**asdict(result), "seconds": round(result.seconds, 3)}
                    for result in backend.results
                ],
            }
            for backend in run.backends
        ],
    }
    return json.dumps(document, indent=1) + "\n"


def _case(suite: str, name: str, seconds: float = 0.0) -> ElementTree.Element:
    return ElementTree.Element("testcase", classname=suite, name=name, time=f"{seconds:.3f}")


def _result_case(result: Result) -> ElementTree.Element:
    case = _case(result.configuration, result.check, result.seconds)
    if result.status is not Status.PASSED:
        tag, headline = _JUNIT_TAGS.get(result.status, "failure"), result.message.partition("\n")[0]
        message = f"{result.status}: {headline}".removesuffix(": ")
        ElementTree.SubElement(case, tag, type=result.status, message=message).text = result.message
    return case


def _obstacle_case(obstacle: Obstacle) -> ElementTree.Element:
    case, tag = _case(obstacle.name, "open"), "error" if obstacle.fails_the_run else "skipped"
    message = f"{Status.NOT_RUN}: {obstacle.reason}"
    ElementTree.SubElement(case, tag, type=Status.NOT_RUN, message=message).text = obstacle.fix
    return case


def _counted(tag: str, name: str, children: Sequence[ElementTree.Element]) -> ElementTree.Element:
    element = ElementTree.Element(tag, name=name)
    element.extend(children)
    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for attribute, inner in counted.items():
        element.set(attribute, str(len(list(element.iter(inner)))))
    seconds = sum(float(case.attrib["time"]) for case in element.iter("testcase"))
    element.set("time", f"{seconds:.3f}")
    return element


def as_junit(run: Run) -> str:
    """One test suite for each configuration, and one for each thing that could not run."""
    suites = [
        _counted("testsuite", name, list(map(_result_case, results)))
        for backend in run.backends
        for name, results in backend.by_configuration().items()
    ]
    suites += [_counted("testsuite", each.name, [_obstacle_case(each)]) for each in run.obstacles]
    root = _counted("testsuites", "lodflow conformance", suites)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
