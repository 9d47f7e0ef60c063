"""The suite itself, on every backend. tests/cupy_backend runs it on emulated CUDA."""

import pytest

from lodflow_conformance import suite
from lodflow_core.plugins import discovery as plugins


def _parameters():
    runnable = [status.name for status in plugins.installed().statuses() if not status.problem]
    for configuration in (each for name in runnable for each in suite.configurations(name)):
        if not configuration.backend.device.compiles:
            yield from suite.parameters([configuration])
            continue
        sample = suite.parameters([configuration], sample=True)
        sampled = {each.id for each in sample}
        rest = suite.parameters([configuration], marks=pytest.mark.full)
        yield from (*sample, *(each for each in rest if each.id not in sampled))


@pytest.mark.parametrize(("configuration", "check"), list(_parameters()))
def test_conformance(configuration, check):
    configuration.run(check)


@pytest.mark.parametrize("name", ["numpy", "jax"])
def test_the_backend_opens(name):
    """Otherwise the test above would leave it out. The `cuda` fixture does the same for a GPU."""
    assert plugins.open_backend(name).name == name


def test_the_tuned_kernels_are_in_use():
    assert "numba" in plugins.open_backend("numpy").kernel_sets
