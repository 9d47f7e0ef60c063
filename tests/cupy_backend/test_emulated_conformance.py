"""The conformance suite on the CUDA source under emulation, which is not a pass on a GPU."""

import pytest

from lodflow_conformance import suite


def _parameters():
    for check in suite.checks():
        # A case's eager and compiled checks launch the same kernels, so one mode is enough.
        is_repeat = "-compiled-float" in check.name and not check.in_sample
        marks = pytest.mark.full if is_repeat else ()
        yield pytest.param(None, check, id=f"emulated-{check.name}", marks=marks)
        marks = () if check.in_sample else pytest.mark.full
        yield pytest.param(
            ["primitives"], check, id=f"emulated:primitives-{check.name}", marks=marks
        )


@pytest.mark.parametrize(("kernels", "check"), list(_parameters()))
def test_emulated(emulation, kernels, check):
    suite.Configuration("emulated", emulation.open(kernels=kernels)).run(check)
