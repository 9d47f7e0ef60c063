"""Variables and fetched values: what a compiled step may reuse, and what it must leave alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import lodflow as lf
from lodflow import ops
from lodflow.errors import IndexRangeError
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.records import Check

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]  # `lodflow.compile`, or nothing


def _written_in_control_flow(wrap: Wrap) -> None:
    digits = lf.Variable(0)

    def note(digit: Any) -> None:
        digits.assign(digits * 10 + digit)

    def scan_step(state: None, item: lf.Tensor) -> Any:
        note(item.sum())
        return None, None

    def loop_step(step: Any) -> Any:
        ops.cond(step == 1, lambda: note(9), lambda: None)
        return step + 1

    @wrap
    def run(ids: lf.Tensor) -> None:
        ops.scan(scan_step, ids, None)
        ops.while_loop(lambda step: step < ids.lod.longest(), loop_step, 0)

    for batch, expected in (([[1, 2, 3], [], [4]], 5239), ([[], []], 5239), ([[7]], 52397)):
        run(lf.tensor(batch))
        expect_equal(digits.item(), expected)


def _results_are_never_overwritten(wrap: Wrap) -> None:
    first, second = lf.Variable([1.0, 2.0]), lf.Variable([3.0, 4.0])

    @wrap
    def swap_and_add(x: lf.Tensor) -> Any:
        old = first.detach()
        first.assign(second)
        second.assign(old + x)
        return old, second.detach(), x

    given = lf.tensor([10.0, 10.0])
    results = [swap_and_add(given) for _ in range(3)]
    expect_equal(
        [[x.tolist()[0] for x in result] for result in results],
        [[1, 11, 10], [3, 13, 10], [11, 21, 10]],
    )
    expect_equal((first.tolist(), second.tolist()), ([13, 14], [21, 22]))


def _one_value_in_two_variables(wrap: Wrap) -> None:
    first, second = lf.Variable([0.0]), lf.Variable([0.0])
    given = lf.tensor([5.0])
    wrap(lambda x: (first.assign(x), second.assign(x)))(given)
    wrap(lambda: (first.assign(first + 1), second.assign(second + 2)))()
    expect_equal([x.item() for x in (given, first, second)], [5, 6, 7])


def _gradient_through_a_call(wrap: Wrap) -> None:
    """The call's dropout mask must be the same when the gradient is taken after it."""
    weight = lf.Variable(np.ones(19, np.float32), requires_grad=True)
    x = lf.tensor(np.ones((5, 19), np.float32), lengths=[2, 0, 3], requires_grad=True)
    dropped = wrap(lambda x: ops.dropout(x * weight))(x)
    for_x, for_weight = lf.grad(dropped.sum(), [x, weight])
    expect_equal(for_x.tolist(), dropped.tolist())
    expect_equal(for_weight.numpy(), dropped.numpy().sum(0))


def _kept_if_a_later_region_fails() -> None:
    total = lf.Variable(0.0)

    @lf.compile
    def run(ids: lf.Tensor) -> lf.Tensor:
        total.assign(total + 1)
        # The filter's result has a size that depends on values, so the device is waited for.
        return ops.one_hot(ops.sequence_filter(ids, ids > total), 4)

    with refused(IndexRangeError, "id 4 is outside the 4 classes"):
        run(lf.tensor([[1, 4], [2]]))
    expect_equal(total.item(), 0)
    expect_equal(run(lf.tensor([[1, 3], [2]])).lod.lengths().tolist(), [1, 1])
    expect_equal(total.item(), 1)


_MODES: dict[str, Wrap] = {"eager": lambda function: function, "compiled": lf.compile}

CASES = [
    *(
        Check(f"state/{check.__name__[1:]}-{mode}", functools.partial(check, wrap), mode != "eager")
        for check in (
            _written_in_control_flow,
            _results_are_never_overwritten,
            _one_value_in_two_variables,
            _gradient_through_a_call,
        )
        for mode, wrap in _MODES.items()
    ),
    Check("state/kept_if_a_later_region_fails-compiled", _kept_if_a_later_region_fails),
]
