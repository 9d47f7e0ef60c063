"""Hooks that transform the gradient flowing through a value."""

from __future__ import annotations

from collections.abc import Callable

from lodflow_core.base import context, current_site
from lodflow_core.ir import Op, runtime
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import keep, link

_HOOK = runtime("fluid_gradient_hook", lambda op, backend: lambda x: x, aliases=True)
_HOOK.gradient(lambda g, y, x, hook: lambda: hook(g))


def with_gradient_hook(x: Tensor, hook: Callable[[Tensor], Tensor]) -> Tensor:
    """`x` again. The gradient that arrives at the result goes on to `x` as `hook(gradient)`."""
    if not context.grad_enabled or (context.builder is None and not x.needs_grad):
        return x
    y = x.clone(keep)
    if context.builder is not None:
        context.builder.append(_HOOK, (context.builder.lift(x),), {"hook": hook}, (y,))
    else:
        y.storage, y.device = x.storage, x.device
        link(Op(_HOOK, (x,), {"hook": hook}, (y.clone(keep),), current_site()), (y,))
    return y
