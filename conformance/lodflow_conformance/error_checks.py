"""Running an `ErrorCase`: one good error, eagerly and compiled, and no change of state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import lodflow as lf
from lodflow import ops
from lodflow_conformance.comparison import as_tensor
from lodflow_conformance.expectations import Mismatch, expect, expect_good_error
from lodflow_conformance.records import Check, ErrorCase
from lodflow_core.primitives import random_state


def _check(case: ErrorCase, compiled: bool) -> None:
    noise = lf.Variable([1.0, 2.0])

    def write_state_then_fail(*inputs: lf.Tensor) -> Any:
        noise.assign(noise + ops.random_uniform(2))
        return case.call(*inputs)

    run = lf.compile(write_state_then_fail) if compiled else case.call
    inputs = [as_tensor(x) for x in case.inputs]
    before = random_state.STATE.tolist()
    try:
        run(*inputs)
    except Exception as error:
        expect_good_error(error, case.error, case.message, case.call.__code__)
    else:
        raise Mismatch(f"nothing was raised, expected {case.error.__name__}: {case.message}")
    expect(noise.tolist() == [1, 2], "the failed call changed a variable")
    expect(random_state.STATE.tolist() == before, "the failed call changed the random state")


def checks_of(case: ErrorCase) -> Iterator[Check]:
    # Range checks are the ones that a backend makes itself.
    in_sample = case.error is lf.errors.IndexRangeError
    yield Check(f"error/{case.name}-eager", lambda: _check(case, False), False)
    yield Check(f"error/{case.name}-compiled", lambda: _check(case, True), in_sample)
