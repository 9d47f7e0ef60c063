"""The `backward` marker, which stands for all of Fluid's gradient ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_core.autodiff import backpropagate, typed_like
from lodflow_core.base import context, override
from lodflow_core.primitives import SparseRows, require_shape
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import leaf
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.lowering.frames import Frame
from lodflow_fluid.op_table import control_operator
from lodflow_ops import functional as ops


def _seed(target: Tensor, given: Any) -> Tensor:
    if given is None:
        return ops.ones_like(target)
    fix = "give each target a gradient of its own shape."
    require_shape("gradients", "a target's gradient", given, target.shape, fix)
    return ops.cast(leaf(given), target.dtype)


@control_operator(dataflow.BACKWARD)
def _backward(
    op: Operator, frame: Frame, *, seeded: Sequence[int] = (), no_grad_names: Sequence[str] = ()
) -> None:
    """`seeded` lists the targets that have an entry in TargetGradients; the others get ones."""
    targets = [frame.read(each) for each in op.input_vars("Targets")]
    given = dict(zip(seeded, map(frame.read, op.input_vars("TargetGradients")), strict=True))
    pairs, stops = frame.walk.sources(op), set(no_grad_names)
    sources = [value for source, _ in pairs for value in frame.history.get(source, ())]
    stopped = [x for each, values in frame.history.items() if each.name in stops for x in values]
    with override(grad_enabled=False):
        seeds = [_seed(target, given.get(at)) for at, target in enumerate(targets)]
        if context.builder is not None:
            targets = list(map(context.builder.lift, targets))
        try:
            for value in stopped:
                value.needs_grad = False
            found = iter(backpropagate(targets, seeds, sources))
        finally:
            for value in stopped:
                value.needs_grad = True
        for source, gradient in pairs:
            # A variable that was written several times has the gradient of its earliest use.
            arrived = [next(found) for _ in frame.history.get(source, ())]
            first = next((each for each in arrived if each is not None), None)
            if first is None and source in frame.values:
                first = ops.zeros_like(frame.read(source))
            if isinstance(first, SparseRows) and frame.history[source][0].lod is not None:
                first = typed_like(first, frame.history[source][0])
            if first is not None:
                frame.values[gradient] = first
