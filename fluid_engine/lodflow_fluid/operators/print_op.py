"""`print`."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lodflow_core.base import context
from lodflow_core.host import size_op
from lodflow_core.lod import LoD
from lodflow_core.primitives import dense, to_host
from lodflow_core.tensor import Tensor
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.lowering.frames import EFFECTS, Frame
from lodflow_fluid.lowering.gradient_hooks import with_gradient_hook
from lodflow_fluid.op_table import control_operator
from lodflow_fluid.operators.arrays import declared_like

# An op may be in several plans, and `first_n` counts its prints in all of them.
_counts: weakref.WeakKeyDictionary[Operator, dict[str, Iterator[int]]] = weakref.WeakKeyDictionary()


class _Report(NamedTuple):
    heading: tuple[str, ...]
    facts: tuple[str, ...]
    summarize: int
    first_n: int
    counter: Iterator[int]


@size_op("print_tensor")
def _print_tensor(done: int, array: np.ndarray, lod: LoD | None, report: _Report) -> int:
    if report.first_n <= 0 or next(report.counter) < report.first_n:
        shown = array.reshape(-1)[: None if report.summarize < 0 else report.summarize]
        known = {
            "shape": list(array.shape),
            "dtype": array.dtype,
            "LoD": lod.tolist() if lod else [],
        }
        lines = [f"\t{fact}: {known[fact]}" for fact in report.facts]
        numbers = (f"{x:g}" if isinstance(x, float) else str(x) for x in shown.tolist())
        print(*report.heading, *lines, f"\tdata: {','.join(numbers)}", sep="\n", flush=True)
    return done + 1


@control_operator("print", declare=declared_like("In"), has_effect=True)
def _print(
    op: Operator,
    frame: Frame,
    *,
    first_n: int = -1,
    message: str = "",
    summarize: int = 20,
    print_tensor_name: bool = True,
    print_tensor_type: bool = True,
    print_tensor_shape: bool = True,
    print_tensor_lod: bool = True,
    print_phase: str = "BOTH",
    is_forward: bool = True,
) -> None:
    wanted = {"shape": print_tensor_shape, "dtype": print_tensor_type, "LoD": print_tensor_lod}

    def show(done: Any, value: Tensor, name: str) -> Any:
        heading = filter(None, (message, f"Tensor[{name}]" if print_tensor_name else ""))
        count = _counts.setdefault(op, {}).setdefault(name, itertools.count())
        report = _Report(
            tuple(heading), tuple(filter(wanted.get, wanted)), summarize, first_n, count
        )
        value = value if context.builder is None else context.builder.lift(value)
        return _print_tensor(done, to_host(value), value.lod, report)

    x, out = dense(frame.input(op, "In")), op.output_var("Out")
    if print_phase != "BACKWARD":
        frame.values[EFFECTS] = show(frame.values[EFFECTS], x, op.input_var("In").name)
    if print_phase != "FORWARD" and x.dtype.kind == "f":
        # The print gives 1, and multiplying by it keeps the print in the plan.
        x = with_gradient_hook(x, lambda g: g * show(0, g, out.grad_name))
    frame.write(out, x)
