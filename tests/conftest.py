import os
import signal

import pytest

import lodflow as lf
from lodflow_core.debug import nan_check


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
