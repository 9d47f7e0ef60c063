"""The emulation is worth something only if a wrong kernel fails under it."""

import pytest
from agreement import Inputs, agree

from lodflow import ops
from lodflow_conformance import suite


def pool(backend):
    agree(backend, lambda x: ops.sequence_pool(x, "sum"), Inputs()([300, 2, 40], 3))


def total(backend):
    agree(backend, lambda x: x.sum(1), Inputs()(3, 40))


def gru(backend):
    floats = Inputs()
    agree(backend, ops.gru, floats([4, 3], 60), floats(20, 60, scale=0.2))


def large_scores(backend):
    floats = Inputs()
    query, key = (floats([20], 32, scale=1e4) for _ in "qk")
    agree(backend, ops.attention, query, key, floats([20], 32))


def conformance(name):
    def run(backend):
        (check,) = (each for each in suite.checks() if each.name == name)
        suite.Configuration("emulated", backend).run(check)

    return run


BUGS = {
    "barrier-missing-after-a-write": (
        "cells[threadIdx.x] = value;\n        __syncthreads();",
        "cells[threadIdx.x] = value;",
        pool,
    ),
    "barrier-that-some-skip": (
        "value;\n        __syncthreads();",
        "value; if (member) __syncthreads();",
        pool,
    ),
    "short-shuffle-loop": (
        "gap = team / 2; gap; gap /= 2",
        "gap = team / 2; gap > 1; gap /= 2",
        total,
    ),
    "write-past-the-end": ("leads = output < outputs &&", "leads = output <= outputs &&", total),
    "read-past-the-end": ("end = bottom * inner,", "end = bottom * inner + (bottom > top),", total),
    "output-never-written": (
        "if (tiling.leads) out[tiling.output] = div",
        "if (0) out[0] = div",
        total,
    ),
    "no-barrier-between-blocks": ("if (rounds) group_barrier(", "if (0) group_barrier(", gru),
    "score-fused-with-its-maximum": (
        "exp(score(dot, head, query, key) - saved",
        "exp(dot * scale - saved",
        large_scores,
    ),
    "wrong-gradient": (
        "arrived * in.old * reset * (1 - reset)",
        "arrived * in.old * reset",
        conformance("classic_gru-eager-float64"),
    ),
}
# A bug in the common header is dearer, since every file must then be compiled again.
ALWAYS_RUN = ("no-barrier-between-blocks", "score-fused-with-its-maximum")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ALWAYS_RUN else pytest.mark.full) for name in BUGS],
)
def test_a_planted_bug_is_caught(emulate, name):
    right, wrong, check = BUGS[name]
    check(emulate().open())
    backend = emulate(planted=(right, wrong)).open()
    with pytest.raises(AssertionError) as caught:
        check(backend)
    assert "error:" not in str(caught.value), "the bug must compile"
