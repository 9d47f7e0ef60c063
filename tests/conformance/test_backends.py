"""The suite itself, on every backend. tests/cupy_backend runs it on emulated CUDA."""

import zlib

import pytest

from lodflow_conformance import suite
from lodflow_core.plugins import discovery as plugins

# Each takes seconds to compile, and is a scan as `gru` is.
SLOW_TO_COMPILE = (
    "update_first_gru",
    "classic_gru",
    "candidate_first_lstm",
    "peephole_lstm",
    "lstm",
)


def _runs_always(configuration, check):
    """The default CPU configuration gets every check, and XLA a fixed half of the sample."""
    if configuration.backend.device.compiles:
        is_chosen = zlib.crc32(check.name.encode()) % 2 and not check.name.startswith(
            SLOW_TO_COMPILE
        )
        return is_chosen and configuration.takes(check, sample=True)
    return configuration.is_default or check.in_sample or "-eager" in check.name


def _parameters():
    runnable = [status.name for status in plugins.installed().statuses() if not status.problem]
    for configuration in (each for name in runnable for each in suite.configurations(name)):
        every, full = (suite.parameters([configuration], marks=x) for x in ((), pytest.mark.full))
        for plain, marked in zip(every, full, strict=True):
            yield plain if _runs_always(*plain.values) else marked


@pytest.mark.parametrize(("configuration", "check"), list(_parameters()))
def test_conformance(configuration, check):
    configuration.run(check)


@pytest.mark.parametrize("name", ["numpy", "jax"])
def test_the_backend_opens(name):
    """Otherwise the test above would leave it out. The `cuda` fixture does the same for a GPU."""
    assert plugins.open_backend(name).name == name


def test_the_tuned_kernels_are_in_use():
    assert "numba" in plugins.open_backend("numpy").kernel_sets
