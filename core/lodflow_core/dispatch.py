"""The one entry point of every op, and the writing of state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import lodflow_core as core
from lodflow_core import nan_check
from lodflow_core.backend import Backend, Kernel, bind
from lodflow_core.context import context, current_site, override, uninterrupted, updates
from lodflow_core.errors import ShapeError
from lodflow_core.host import require
from lodflow_core.plugins import current_backend
from lodflow_core.profiling import clock, timed
from lodflow_core.program import Op
from lodflow_core.registry import OpDef
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import as_tuple, is_recorded, link, snapshot, symbolic_misuse, view
from lodflow_core.values import Opaque, Value, shapes_match


def apply(definition: OpDef, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """Check an op's inputs, then run it or add it to the program being traced."""
    if nan_check.is_on and not context.inside_op:
        return nan_check.applied(definition, inputs, attrs)
    scope = context.scope
    if scope is not None:
        inputs = [scope.lift(value) for value in inputs]
    else:
        for value in inputs:
            if isinstance(value, Value) and value.block is not None:
                raise symbolic_misuse(value)
    result = definition.rule(*inputs, **attrs)
    outputs = as_tuple(result)
    if definition.gradient_op is not None:
        outputs = (*outputs, Opaque())
    if scope is not None:
        scope.append(definition, inputs, attrs, outputs)
        return result
    backend = current_backend()
    kernel = backend.find(definition, inputs, attrs)
    if kernel is None and definition.gradient_op is not None:
        parts = decompose(definition, inputs, attrs, outputs)  # records its own gradient
        return tuple(parts) if isinstance(result, tuple) else parts[0]
    recorded = is_recorded(definition, inputs)
    if kernel is None:
        with override(grad_enabled=False):
            parts = decompose(definition, inputs, attrs, outputs)
        data: Sequence[Any] = [part.data_on(backend.device) for part in parts]
    else:
        data = _run(backend, kernel, definition, inputs, attrs, outputs, recorded)
    for output, array in zip(outputs, data, strict=True):
        output.storage = array
        if isinstance(output, Tensor):
            output.device = backend.device
        else:
            output.backend = backend
    if recorded:
        record(definition, inputs, attrs, outputs)
    return result


def record(
    definition: OpDef, inputs: Sequence[Any], attrs: dict[str, Any], outputs: Sequence[Any]
) -> None:
    """Remember an eager op for gradients."""
    # The record holds twins of the outputs: a cycle would keep large arrays alive.
    twins = [
        Tensor.wrap(each.storage, each.lod, each.device) if isinstance(each, Tensor) else each
        for each in outputs
    ]
    # State that is not trained may be assigned before the gradient is taken, so its value is kept.
    kept = [
        Tensor.wrap(x.storage, None, x.device) if isinstance(x, Variable) and not x.tracked else x
        for x in inputs
    ]
    op = Op(definition, kept, attrs, twins, current_site())
    op.versions = [(value, value.version) for value in inputs if isinstance(value, Variable)]
    link(op, outputs)


def _raw(value: Any, backend: Backend) -> Any:
    if isinstance(value, Tensor):
        return value.data_on(backend.device)
    return value.storage if isinstance(value, Opaque) else value


def _watched(run: Callable[..., Any], definition: OpDef, backend: Backend) -> Callable[..., Any]:
    return timed(run, definition.name, current_site(), backend.device) if clock.recordings else run


def _run(
    backend: Backend,
    kernel: Kernel,
    definition: OpDef,
    inputs: Sequence[Any],
    attrs: dict[str, Any],
    outputs: Sequence[Any],
    save: bool,
) -> Sequence[Any]:
    device = backend.device
    arguments = [_raw(value, backend) for value in inputs]
    with device.session():
        if device.compiles:
            op = Op(definition, inputs, attrs, outputs, None)
            run = _watched(lambda *raw: device.run_op(backend, op, raw), definition, backend)
            return run(*arguments)
        if kernel.in_place:
            arguments[: definition.updates] = map(device.copy, arguments[: definition.updates])
        run = _watched(bind(kernel, definition, attrs, save), definition, backend)
        data = as_tuple(run(*arguments))
    if definition.aliases and any(isinstance(value, Variable) for value in inputs):
        return [device.copy(array) for array in data]  # a later update must not change them
    return data


def decompose(
    definition: OpDef, inputs: Sequence[Any], attrs: dict[str, Any], outputs: Sequence[Any]
) -> list[Tensor]:
    """Compute a compound through its decomposition, giving results the types of `outputs`."""
    assert definition.decompose is not None
    bare = [view(x, x.shape, None) if isinstance(x, Tensor) else x for x in inputs]
    parts = as_tuple(definition.decompose(*bare, **attrs))
    return [view(part, like.shape, like.lod) for part, like in zip(parts, outputs, strict=False)]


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


def _when_committed(commit: Callable[[], None]) -> None:
    if context.pending is not None:
        context.pending.append(commit)
    else:
        with updates.lock, uninterrupted():
            commit()


def assign(variable: Variable, value: Any) -> None:
    """Replace a variable's value."""
    value = core.ops.operand("assign", value, variable.dtype)
    require(
        shapes_match(value.shape, variable.shape),
        lambda: ShapeError(
            f"assign: the value has the shape {value.shape}, but the variable {variable.shape}.",
            fix="a variable keeps its shape; make a new one for another.",
        ),
    )
    if context.scope is not None:
        value = view(context.scope.lift(value), variable.shape, None)
        _when_committed(partial(context.scope.write, variable, value))
    else:
        data = value.numpy() if value.device is None else value.device.copy(value.storage)
        _when_committed(partial(variable.adopt, data, value.device, changed=variable.tracked))


def assign_all(pairs: Iterable[tuple[Variable, Any]]) -> None:
    """Replace each variable's value, or none of them."""
    transaction(lambda: [variable.assign(value) for variable, value in pairs])


def update(definition: OpDef, *inputs: Any, **attrs: Any) -> None:
    """Apply an update op to the variables that are its first inputs, in place where possible."""
    variables, scope = inputs[: definition.updates], context.scope
    backend = current_backend() if scope is None else None
    kernel = backend and backend.find(definition, inputs, attrs)
    with override(grad_enabled=False):
        if backend and kernel and kernel.in_place and not nan_check.is_on:
            # Other variables are read now, in case the same transaction changes them.
            inputs = (*variables, *map(snapshot, inputs[len(variables) :]))
            _when_committed(partial(_update_in_place, backend, kernel, definition, inputs, attrs))
            return
        for variable, new in zip(variables, as_tuple(definition(*inputs, **attrs)), strict=True):
            if scope is None:
                _when_committed(partial(variable.adopt, new.storage, new.device))
            else:
                _when_committed(partial(scope.write, variable, new))


def _update_in_place(
    backend: Backend, kernel: Kernel, definition: OpDef, inputs: Sequence[Any], attrs: Any
) -> None:
    with backend.device.session():
        run = _watched(partial(kernel.run, **attrs), definition, backend)
        results = run(*(_raw(value, backend) for value in inputs))
    updates.latest = object()
    for variable, data in zip(inputs, as_tuple(results), strict=False):
        variable.adopt(data, backend.device)
