import os
import re
import signal

import pytest

import lodflow as lf
from lodflow_core.backend import cold_start
from lodflow_core.debug import nan_check

cold_start.is_given = True  # or what a test prints would depend on the state of the cache

# What CI cannot install. There, a test that skips for any other reason fails.
ALLOWED_SKIPS = re.compile(r"\b(GPU|x86|Paddle)\b")


def _fail_if_skipped(report):
    if os.environ.get("LODFLOW_NO_SKIPS") != "1" or not report.skipped:
        return report
    if not hasattr(report, "wasxfail") and not ALLOWED_SKIPS.search(reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"LODFLOW_NO_SKIPS is set. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def pytest_collection_modifyitems(config, items):
    if os.environ.get("LODFLOW_FULL_TESTS") != "1":
        left_out = [item for item in items if item.get_closest_marker("full")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_heard():
    """A background job starts with the signal ignored, and its subprocesses would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _nan_check_is_off_afterwards():
    yield
    nan_check.switch(False)


@pytest.fixture(autouse=True)
def _same_random_numbers():
    lf.seed(0)


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """A decorator that leaves a function as it is, or compiles it."""
    return lf.compile if request.param == "compiled" else lambda function: function
