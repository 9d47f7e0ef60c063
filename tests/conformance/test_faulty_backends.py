"""The command catches backends that are wrong on purpose, and each fault fails its case alone."""

import json
import os
import re
import signal
import sys
import time
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

VERDICTS = {
    "tanh-eager-float64": ("failed", "output 0 differs"),
    "gelu-eager-float64": ("failed", "finite differences"),
    "sequence_pool/sum-eager-float64": ("failed", "output 0 differs"),
    "error/embedding/id_too_large-eager": ("failed", "nothing was raised"),
    "floor-eager-float64": ("crashed", r"(?s)last words.*faulty.py.* in crash"),
    "log1p-eager-float64": ("failed", "RuntimeError: illegal address"),
    "sin-eager-float64": ("failed", "SystemExit"),
    "argmax-eager-float64": ("failed", r"(?s)<script>.*It printed:\n0 passed"),
    "cumsum-eager-float64": ("unsupported", "no cumulative sums here"),
    "sqrt-eager-float64": ("known failure", r"(?s)^the <b>root</b> is approximate.*differs"),
    "square-eager-float64": ("stale", "listed as a known failure: it was wrong once"),
    "known_failures/all/no_such-check": ("failed", "no check has that name"),
    "scenario/lengths_given_as_offsets-mistake": ("passed", "^$"),
    "scenario/lengths_given_as_offsets-corrected": ("passed", "^$"),
    "add-eager-float64": ("passed", "^$"),
    "reshape-eager-float64": ("passed", "^$"),
}


def pattern(*names):
    return " or ".join(f"faulty:all-{name}" for name in names)


@pytest.fixture(scope="module")
def faulty(new_command):
    command = new_command().install({"faulty": "faulty"})
    reports = [f"--{kind}=report.{kind}" for kind in ("json", "junit", "html")]
    done = command("--backend=faulty", "-k", pattern(*VERDICTS), *reports)
    return done, {path.suffix: path.read_text("utf-8") for path in command.folder.iterdir()}


@pytest.mark.parametrize("check", VERDICTS)
def test_each_fault_gets_its_own_verdict(faulty, check):
    (backend,) = json.loads(faulty[1][".json"])["backends"]
    (result,) = (each for each in backend["results"] if each["check"] == check)
    assert result["status"] == VERDICTS[check][0], result["message"]
    assert re.search(VERDICTS[check][1], result["message"])


def test_only_passes_count_as_passes(faulty):
    done, reports = faulty
    assert done.returncode == 1
    assert re.findall(r"^\d+ passed, \d+ failed$", done.stdout, re.M) == ["4 passed, 11 failed"]
    assert done.stdout.endswith("\n4 passed, 11 failed\n")
    assert "FAILED faulty:all-floor-eager-float64 (crashed)" in done.stdout
    assert "Known failure faulty:all-sqrt-eager-float64: the <b>root</b>" in done.stdout
    assert "[0/16] faulty:all" in done.stderr
    root = ElementTree.fromstring(reports[".junit"])
    counts = [root.get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == ["16", "10", "1", "1"]


def test_a_backends_text_stays_text(faulty):
    done, reports = faulty
    spelt = "<script>alert(1)</script> & ]]> \\x1b[2J\\x00 \u4e2d \\udc80"
    tags, texts, page = set(), [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, _: tags.add(tag), texts.append
    page.feed(reports[".html"])
    assert not tags & {"script", "i"} and {"table", "pre"} <= tags
    assert "a <i>faulty</i> device" in texts
    xml = "".join(ElementTree.fromstring(reports[".junit"]).itertext())
    assert all(spelt in text for text in (done.stdout, "".join(texts), xml))


@pytest.mark.full
def test_known_failures_alone_do_not_fail_the_run(conformance):
    chosen = pattern("sqrt-eager-float64", "add-eager-float64")
    done = conformance.install({"faulty": "faulty"})("--backend=faulty", "-k", chosen)
    assert done.returncode == 0, done.stdout
    assert "1 passed, 0 failed, 1 known failure in" in done.stdout


@pytest.mark.full
def test_known_failures_under_a_packages_own_pytest(conformance):
    (conformance.folder / "test_mine.py").write_text(
        "import pytest\n"
        "from lodflow_conformance import suite\n"
        "found = suite.parameters(suite.configurations('faulty'))\n"
        "@pytest.mark.parametrize('configuration, check', found)\n"
        "def test(configuration, check):\n"
        "    configuration.run(check)\n"
    )
    chosen = pattern("sqrt-eager-float64", "square-eager-float64", "known_", "add-eager-float64")
    done = conformance.install({"faulty": "faulty"})(
        "-q", "-k", chosen, module=["pytest"], PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    assert re.search(r"2 failed, 1 passed, \d+ deselected, 1 xfailed", done.stdout), done.stdout


@pytest.mark.full
def test_a_hang_fails_its_case_alone(conformance):
    chosen = pattern("sign-eager-float64", "reshape-eager-float64")
    done = conformance.install({"faulty": "faulty"})(
        "--backend=faulty", "--timeout=3", "-k", chosen
    )
    assert re.search(r"sign-eager-float64 \(timed out\)\n.*no answer in 3 s", done.stdout)
    assert " in hang\n" in done.stdout
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "1 passed, 1 failed")


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
@pytest.mark.full
def test_ctrl_c_ends_the_worker_and_reports_the_rest_as_not_run(conformance):
    chosen = pattern("scenario/missing_feed-mistake", "sign-eager-float64", "reshape-eager-float64")
    conformance.install({"faulty": "faulty"})
    sign = conformance.folder / "hanging"
    with conformance.start("--backend=faulty", "-k", chosen, "--json=report.json") as process:
        while process.poll() is None and not (sign.exists() and sign.read_text()):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        output = process.communicate()[0]
    assert process.returncode == 130
    assert output.endswith("Stopped early: 2 did not run.\n1 passed, 0 failed\n")
    report = json.loads((conformance.folder / "report.json").read_text())
    assert (report["success"], report["counts"]["not run"]) == (False, 2)
    with pytest.raises(ProcessLookupError):
        os.kill(int(sign.read_text()), 0)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        pytest.param("raises_on_import", "ImportError: libmissing.so", marks=pytest.mark.full),
        ("aborts_on_import", "the process that imported it (was killed|ended)"),
        pytest.param("aborts_on_open", "that opened it (was killed|ended)", marks=pytest.mark.full),
        pytest.param("raises_in_hook", "kernel_sets failed: KeyError", marks=pytest.mark.full),
        pytest.param("hangs_on_import", "imported it gave no answer", marks=pytest.mark.full),
    ],
)
def test_a_plugin_that_cannot_start_leaves_the_others_working(conformance, module, reason):
    options = ["--backend=numpy", *["--backend=driver"] * ("hook" not in module)]
    options += ["--timeout=5"] * ("hangs" in module)
    done = conformance.install({"driver": module})(*options, "-k", "cos-eager-float32")
    assert re.search(rf"^driver +not run: .*{reason}", done.stdout, re.M), done.stdout + done.stderr
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "1 passed, 0 failed")


def test_a_plugins_kernel_sets_fail_only_their_own_configurations(conformance):
    conformance.install({"wrong": "wrong_cosine"})
    done = conformance("--backend=numpy", "-k", "cos-eager-float32")
    assert re.search(r"^FAILED \S+wrong-cos-eager-float32\n +output 0 differs", done.stdout, re.M)
    assert re.search(r"^numpy:plain +1 passed, 0 failed", done.stdout, re.M)
    assert re.search(r"^numpy:absent +not run: .*no_such_library", done.stdout, re.M)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "1 passed, 1 failed")
