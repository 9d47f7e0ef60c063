"""Selecting checks, summing results up, and writing reports."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lodflow.errors import ArgumentError
from lodflow_conformance import reports, selection
from lodflow_conformance.reports import documents, page, terminal
from lodflow_conformance.results import BackendResults, Obstacle, Result, Run, Status, Story

FIXTURE = Path(__file__).parents[1] / "fixtures" / "conformance-report-v1.json"


def example(status=Status.CRASHED):
    stories = [
        Story("zebra", True, {"The mistake": "stripes.", "Source": "javascript:alert(1)"}, "pass"),
        Story("ant", False, {"The mistake": "size.", "Source": "https://example.org/1"}, "pass"),
    ]
    results = [
        Result("mine:base", "scenario/ant-mistake", Status.PASSED, 0.5, "", ["LoDError: none."]),
        Result("mine:base", "scenario/zebra-mistake", Status.PASSED, 0.25),
        Result("mine:base", "scenario/zebra-corrected", status, 1.0, "why"),
    ]
    left_out = [Result("mine:base", "scenario/ant-corrected")]
    absent = BackendResults("gpu", obstacles=[Obstacle("gpu", "no driver.", "install one.", False)])
    backends = [BackendResults("mine", "CPU", [], results, left_out), absent]
    return Run({"lodflow": "0.1.0"}, stories, backends)


def test_the_json_report_keeps_its_format():
    assert json.loads(documents.as_json(example())) == json.loads(FIXTURE.read_text("utf-8"))


@pytest.mark.parametrize("status", [each for each in Status if each is not Status.PARTLY_RUN])
def test_only_a_pass_is_a_pass_in_any_report(status):
    run, is_pass = example(status), status is Status.PASSED
    assert run.is_success == (is_pass or status is Status.KNOWN_FAILURE)
    assert (run.matrix()["scenario/zebra"][0] is Status.PASSED) == is_pass
    assert list(terminal.summary(run))[-1].startswith(f"{2 + is_pass} passed")
    cases = ElementTree.fromstring(documents.as_junit(run)).iter("testcase")
    assert sum(len(case) == 0 for case in cases) == 2 + is_pass


def test_a_run_of_nothing_is_no_success():
    assert not Run({}, [], []).is_success


def test_the_page_needs_nothing_else_and_links_only_to_web_addresses():
    text = page.as_html(example())
    assert text.index("zebra") < text.index("ant<wbr>")
    assert 'href="https://example.org/1"' in text and 'href="javascript' not in text
    assert not any(each in text for each in ("<script", "<link", "src=", "url(", "@import"))


def test_a_failed_write_leaves_every_earlier_report(tmp_path, monkeypatch):
    files = {kind: tmp_path / kind for kind in ("json", "html")}
    for path in files.values():
        path.write_text("earlier")
    write = reports.writer(files)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setitem(reports._RENDERERS, "html", lambda run: 1 / 0)
        write(example())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"] * 2
    write(example())
    assert json.loads(files["json"].read_text())["version"] == 1


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        (" ", "abc"),
        ("GRU", "ab"),
        ("gru and not float32", "b"),
        ("not (lstm or float32)", "b"),
        ("lstm or gru and float32", "ac"),
        ("x:base+fast-lstm/it's", "c"),
    ],
)
def test_patterns_read_as_in_pytest(pattern, wanted):
    names = {"a": "gru-float32", "b": "classic_gru-float64", "c": "x:base+fast-LSTM/it's"}
    matches = selection.matcher(pattern)
    assert "".join(key for key, name in names.items() if matches(name)) == wanted


@pytest.mark.parametrize("pattern", ["gru lstm", "and", "()", "a not b", "(a", "(" * 201])
def test_a_malformed_pattern_is_refused(pattern):
    with pytest.raises(ArgumentError):
        selection.matcher(pattern)
