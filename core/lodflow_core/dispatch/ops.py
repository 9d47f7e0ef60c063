"""`apply`, the entry point of every op: it runs the op eagerly or adds it to the trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow_core.base.thread_state import context, current_site, interceptors, override
from lodflow_core.errors import BackendError, user_site
from lodflow_core.ir.graph import Op
from lodflow_core.ir.registry import OpDef
from lodflow_core.ir.values import Residuals, Value, symbolic_misuse
from lodflow_core.plugins.discovery import current_backend
from lodflow_core.plugins.kernels import Backend, bind
from lodflow_core.plugins.profiler import clock, timed
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing.builder import BlockBuilder, as_tuple, link, view


def apply(definition: OpDef, /, *inputs: Any, **attrs: Any) -> Any:
    """Check an op's inputs, then run it or add it to the program being traced.

    Eager code spends most of its time here, so the usual case makes as few calls as it can.
    """
    if definition.defaults:
        attrs = definition.defaults | attrs
    if interceptors.op is not None and not context.inside_op:
        return interceptors.op(definition, inputs, attrs)
    if context.builder is not None:
        return _trace(context.builder, definition, inputs, attrs)
    backend = current_backend()
    device = backend.device
    arguments, recorded, reads_state = [], False, False
    for value in inputs:
        if isinstance(value, Value):
            if value.block is not None:
                raise symbolic_misuse(value)
            if value.needs_grad:
                recorded = True
            if type(value) is Tensor and value.device is device:
                value = value.storage
            else:
                reads_state = reads_state or isinstance(value, Variable)
                value = kernel_argument(value, backend)
        arguments.append(value)
    result = definition.rule(*inputs, **attrs)
    kernel = backend.find(definition, inputs, attrs)
    recorded = recorded and context.grad_enabled and bool(definition.vjp or definition.decompose)
    if (
        kernel is not None
        and type(result) is Tensor
        and kernel.gradient is None
        and not (kernel.in_place or device.compiles or clock.recordings)
    ):
        data = device.scope().run(kernel.run, *arguments, **attrs)
        if type(data) is tuple:
            (data,) = data
        # A later update of the state must not change the result.
        result.storage = device.copy(data) if reads_state and definition.aliases else data
        result.device = device
        if recorded:
            record(definition, inputs, attrs, (result,))
        return result

    outputs = _outputs(definition, result)
    if kernel is None and definition.gradient_op is not None:
        results = decompose(definition, inputs, attrs, outputs)  # records its own gradient
        return tuple(results) if isinstance(result, tuple) else results[0]
    if kernel is None:
        with override(grad_enabled=False):
            results = decompose(definition, inputs, attrs, outputs)
        data = [each.data_on(device) for each in results]
    elif device.compiles:
        op = Op(definition, inputs, attrs, outputs, None)
        run = profiled(lambda *raw: device.run_op(backend, op, raw), definition, backend)
        data = device.scope().run(run, *arguments)
    else:
        if kernel.in_place:
            state = arguments[: definition.updates]
            arguments[: definition.updates] = device.scope().run(list, map(device.copy, state))
        run = profiled(bind(kernel, definition, attrs, recorded), definition, backend)
        data = as_tuple(device.scope().run(run, *arguments))
        if reads_state and definition.aliases:
            data = [device.copy(array) for array in data]
    for output, array in zip(outputs, data, strict=True):
        output.storage = array
        if isinstance(output, Tensor):
            output.device = device
        else:
            output.backend = backend
    if recorded:
        record(definition, inputs, attrs, outputs)
    return result


def _outputs(definition: OpDef, result: Any) -> tuple[Any, ...]:
    """The op's outputs: what its rule gave, and the residuals of a fused compound."""
    outputs = as_tuple(result)
    return outputs if definition.gradient_op is None else (*outputs, Residuals())


def _trace(
    builder: BlockBuilder, definition: OpDef, given: Sequence[Any], attrs: dict[str, Any]
) -> Any:
    inputs = [builder.lift(value) for value in given]
    result = definition.rule(*inputs, **attrs)
    builder.append(definition, inputs, attrs, _outputs(definition, result))
    return result


OpDef.__call__ = apply


def record(
    definition: OpDef, inputs: Sequence[Any], attrs: dict[str, Any], outputs: Sequence[Any]
) -> None:
    """Record an eager op for the backward pass."""
    # The op holds new wrappers of the outputs, since a reference cycle would keep arrays alive.
    wrappers = []
    for x in outputs:
        wrappers.append(Tensor.wrap(x.storage, x.lod, x.device) if isinstance(x, Tensor) else x)
    op = Op(definition, inputs, attrs, wrappers, context.site or user_site())
    for x in inputs:
        if isinstance(x, Variable):
            note_state(op)
            break
    link(op, outputs)


def note_state(op: Op) -> None:
    """Note the versions of the variables that `op` read."""
    kept, versions = [], []
    for x in op.inputs:
        if isinstance(x, Variable):
            versions.append((x, x.version))
            if not x.needs_grad:  # it may be assigned before the gradient is taken
                x = Tensor.wrap(x.storage, None, x.device)
        kept.append(x)
    op.inputs, op.versions = tuple(kept), versions


def kernel_argument(value: Any, backend: Backend) -> Any:
    """What a kernel takes for `value`: the backend's array, saved residuals, or a host value."""
    if isinstance(value, Tensor):
        return value.data_on(backend.device)
    return value.storage if isinstance(value, Residuals) else value


def profiled(run: Callable[..., Any], definition: OpDef, backend: Backend) -> Callable[..., Any]:
    """`run`, timed if a profile is being recorded."""
    return timed(run, definition.name, current_site(), backend.device) if clock.recordings else run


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
