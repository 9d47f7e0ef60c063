"""Gradients do not cross `from_torch` and `to_torch`. One that would have to is an error."""

from __future__ import annotations

import functools
from typing import Any

from lodflow_core.autodiff import leaves_of
from lodflow_core.base import context
from lodflow_core.errors import GradientError, api
from lodflow_core.ir import Cut, Op, Value
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import mark_cut


def _crossing() -> GradientError:
    return GradientError(
        "A gradient would have to flow between lodflow and PyTorch, which it cannot.",
        fix="call the lodflow code through lodflow.torch.wrap, or call .detach() on a tensor that "
        "crosses as a constant.",
    )


def is_crossing(op: Op) -> bool:
    """Whether this node of lodflow's gradient graph stands for an imported tensor's history."""
    return op.attrs.get("error") is _crossing


@functools.cache
def _export_function() -> Any:
    import torch

    class Export(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, anchor: Any, values: Any, sources: list[Value]) -> Any:
            ctx.lodflow_sources = sources
            return values.detach()

        @staticmethod
        @api
        def backward(ctx: Any, cotangent: Any) -> Any:
            raise _crossing()

    return lambda *args: Export.apply(torch.zeros((), requires_grad=True), *args)


def mark_export(values: Any, x: Tensor) -> Any:
    """PyTorch's `values` of `x`, with a backward pass that raises if `x` has a gradient."""
    if not (x.needs_grad and context.grad_enabled):
        return values
    marked = _export_function()(values, leaves_of([x]))
    marked.numpy = values.numpy  # reading the values stays possible without .detach()
    return marked


def mark_import(x: Tensor, values: Any) -> None:
    """Make a gradient through `x`, imported from PyTorch's `values`, raise and not get lost."""
    import torch

    if not (context.grad_enabled and torch.is_grad_enabled()):
        return
    sources: list[Value] = []
    waiting, seen = [values.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            sources += getattr(node, "lodflow_sources", ())
            waiting += (earlier for earlier, _ in node.next_functions)
    mark_cut(x, Cut(dict.fromkeys(sources), _crossing))
