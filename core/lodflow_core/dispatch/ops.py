"""`apply`, the entry point of every op: it runs the op eagerly or adds it to the trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow_core.base.thread_state import context, current_site, interceptors, override
from lodflow_core.errors import BackendError
from lodflow_core.ir.graph import Op
from lodflow_core.ir.registry import OpDef
from lodflow_core.ir.values import Residuals, Value, symbolic_misuse
from lodflow_core.plugins.discovery import current_backend
from lodflow_core.plugins.kernels import Backend, Kernel, bind
from lodflow_core.plugins.profiler import clock, timed
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing.builder import as_tuple, is_recorded, link, view


def apply(definition: OpDef, /, *given: Any, **attrs: Any) -> Any:
    """Check an op's inputs, then run it or add it to the program being traced."""
    inputs: Sequence[Any] = given
    if definition.defaults:
        attrs = definition.defaults | attrs
    if interceptors.op is not None and not context.inside_op:
        return interceptors.op(definition, inputs, attrs)
    builder = context.builder
    if builder is not None:
        inputs = [builder.lift(value) for value in inputs]
    else:
        for value in inputs:
            if isinstance(value, Value) and value.block is not None:
                raise symbolic_misuse(value)
    result = definition.rule(*inputs, **attrs)
    outputs = as_tuple(result)
    if definition.gradient_op is not None:
        outputs = (*outputs, Residuals())
    if builder is not None:
        builder.append(definition, inputs, attrs, outputs)
        return result
    backend = current_backend()
    kernel = backend.find(definition, inputs, attrs)
    if kernel is None and definition.gradient_op is not None:
        results = decompose(definition, inputs, attrs, outputs)  # records its own gradient
        return tuple(results) if isinstance(result, tuple) else results[0]
    recorded = is_recorded(definition, inputs)
    if kernel is None:
        with override(grad_enabled=False):
            results = decompose(definition, inputs, attrs, outputs)
        data: Sequence[Any] = [each.data_on(backend.device) for each in results]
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


OpDef.__call__ = apply


def record(
    definition: OpDef, inputs: Sequence[Any], attrs: dict[str, Any], outputs: Sequence[Any]
) -> None:
    """Record an eager op for the backward pass."""
    # The op holds new wrappers of the outputs, since a reference cycle would keep arrays alive.
    wrappers = [
        Tensor.wrap(each.storage, each.lod, each.device) if isinstance(each, Tensor) else each
        for each in outputs
    ]
    # State that is not trained may be assigned before the gradient is taken, so its value is kept.
    kept = [
        Tensor.wrap(x.storage, None, x.device)
        if isinstance(x, Variable) and not x.needs_grad
        else x
        for x in inputs
    ]
    op = Op(definition, kept, attrs, wrappers, current_site())
    op.versions = [(value, value.version) for value in inputs if isinstance(value, Variable)]
    link(op, outputs)


def kernel_argument(value: Any, backend: Backend) -> Any:
    """What a kernel takes for `value`: the backend's array, saved residuals, or a host value."""
    if isinstance(value, Tensor):
        return value.data_on(backend.device)
    return value.storage if isinstance(value, Residuals) else value


def profiled(run: Callable[..., Any], definition: OpDef, backend: Backend) -> Callable[..., Any]:
    """`run`, timed if a profile is being recorded."""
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
    arguments = [kernel_argument(value, backend) for value in inputs]
    with device.session():
        if device.compiles:
            op = Op(definition, inputs, attrs, outputs, None)
            run = profiled(lambda *raw: device.run_op(backend, op, raw), definition, backend)
            return run(*arguments)
        if kernel.in_place:
            arguments[: definition.updates] = map(device.copy, arguments[: definition.updates])
        run = profiled(bind(kernel, definition, attrs, save), definition, backend)
        data = as_tuple(run(*arguments))
    if definition.aliases and any(isinstance(value, Variable) for value in inputs):
        return [device.copy(array) for array in data]  # a later update must not change them
    return data


def decompose(
    definition: OpDef, inputs: Sequence[Any], attrs: dict[str, Any], outputs: Sequence[Any]
) -> list[Tensor]:
    """Compute a compound through its decomposition, giving results the types of `outputs`."""
    if definition.decompose is None:
        raise BackendError(
            f"The op {definition.name} has no decomposition, and no kernel takes this call.",
            fix="define it in other ops, under @op.decomposition.",
        )
    bare = [view(x, x.shape, None) if isinstance(x, Tensor) else x for x in inputs]
    results = as_tuple(definition.decompose(*bare, **attrs))
    return [view(each, like.shape, like.lod) for each, like in zip(results, outputs, strict=False)]
