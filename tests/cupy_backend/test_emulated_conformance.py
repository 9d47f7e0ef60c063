"""The conformance suite on the CUDA source under emulation, which is not a pass on a GPU."""

import pytest

from lodflow_conformance import suite


def _parameters():
    for check in suite.checks():
        yield pytest.param(None, check, id=f"emulated-{check.name}")
        marks = () if check.in_sample else pytest.mark.full
        yield pytest.param(
            ["primitives"], check, id=f"emulated:primitives-{check.name}", marks=marks
        )


@pytest.mark.parametrize(("kernels", "check"), list(_parameters()))
def test_emulated(emulation, kernels, check):
    suite.Configuration("emulated", emulation.open(kernels=kernels)).run(check)
