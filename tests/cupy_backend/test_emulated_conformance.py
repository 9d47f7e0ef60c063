"""The conformance suite on the CUDA source under emulation, which is not a pass on a GPU."""

import zlib

import pytest

from lodflow_conformance import suite


def _parameters():
    """By default, the suite's sample; and one in eight of that without the fused kernels."""
    for check in suite.checks():
        marks = () if check.in_sample else pytest.mark.full
        yield pytest.param(None, check, id=f"emulated-{check.name}", marks=marks)
        marks = pytest.mark.full if zlib.crc32(check.name.encode()) % 8 else marks
        yield pytest.param(
            ["primitives"], check, id=f"emulated:primitives-{check.name}", marks=marks
        )


@pytest.mark.parametrize(("kernels", "check"), list(_parameters()))
def test_emulated(emulation, kernels, check):
    suite.Configuration("emulated", emulation.open(kernels=kernels)).run(check)
