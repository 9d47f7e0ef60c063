"""Writing state: all updates of a step, or none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from lodflow_core.base.thread_state import context, interceptors, override, uninterrupted, updates
from lodflow_core.dispatch.ops import kernel_argument, profiled
from lodflow_core.ir.registry import OpDef
from lodflow_core.plugins.discovery import current_backend
from lodflow_core.plugins.kernels import Backend, Kernel
from lodflow_core.tensor import Variable
from lodflow_core.tracing.builder import as_tuple, leaf


def transaction(work: Callable[[], object]) -> None:
    """Write the updates that `work()` makes together, and only if it ends without an error.

    Variables keep their old values until then, so update each only once. No other thread writes
    state meanwhile.
    """
    if context.pending is not None:
        work()
        return
    pending: list[Callable[[], None]] = []
    with updates.lock:
        with override(pending=pending):
            work()
        with uninterrupted():
            for commit in pending:
                commit()


def when_committed(commit: Callable[[], None]) -> None:
    """Call `commit` at the end of the open transaction, or now if there is none."""
    if context.pending is not None:
        context.pending.append(commit)
    else:
        with updates.lock, uninterrupted():
            commit()


def assign_all(pairs: Iterable[tuple[Variable, Any]]) -> None:
    """Replace each variable's value, or none of them."""

    def work() -> None:
        for variable, value in pairs:
            variable.assign(value)

    transaction(work)


def update(definition: OpDef, *inputs: Any, **attrs: Any) -> None:
    """Apply an update op to the variables that are its first inputs, in place where possible."""
    variables, builder = inputs[: definition.updates], context.builder
    backend = current_backend() if builder is None else None
    kernel = backend and backend.find(definition, inputs, attrs)
    if backend and kernel and kernel.in_place and interceptors.op is None:
        # Other variables are read now, in case the same transaction changes them.
        others = [leaf(x) if isinstance(x, Variable) else x for x in inputs[len(variables) :]]
        when_committed(
            partial(_update_in_place, backend, kernel, definition, (*variables, *others), attrs)
        )
        return
    with override(grad_enabled=False):
        for variable, new in zip(variables, as_tuple(definition(*inputs, **attrs)), strict=True):
            if builder is None:
                when_committed(partial(variable.adopt, new.storage, new.device))
            else:
                when_committed(partial(builder.write, variable, new))


def _update_in_place(
    backend: Backend,
    kernel: Kernel,
    definition: OpDef,
    inputs: Sequence[Any],
    attrs: dict[str, Any],
) -> None:
    device = backend.device
    run = profiled(partial(kernel.run, **attrs), definition, backend)
    results = device.scope().run(run, *[kernel_argument(value, backend) for value in inputs])
    updates.latest = object()
    for variable, data in zip(inputs, as_tuple(results), strict=False):
        variable.adopt(data, device)
