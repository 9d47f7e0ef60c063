"""Passes over a lowered block: CSE, constant folding, fusion, and copies against aliasing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lodflow_core.execution.lowering import live_ops
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import Kind, OpDef, primitive
from lodflow_core.ir.values import Value
from lodflow_core.plugins.kernels import Backend, Kernel, bind
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import CONSTANT, STOP_GRADIENT, VIEW, keep

_MAX_FOLDED_ELEMENTS = 1 << 16


@primitive("copy")
def COPY(x: Tensor) -> Tensor:
    """The same values in memory of their own."""
    return x.clone(keep)


def count_uses(block: Block) -> Counter[Value]:
    """How often each value is an op's input or a result of the block."""
    used = (*(value for op in block.ops for value in op.inputs), *block.results)
    return Counter(value for value in used if isinstance(value, Value))


def eliminate_common_subexpressions(block: Block) -> None:
    """Compute a primitive only once for the same inputs, and merge consecutive reshapes."""
    firsts: dict[Any, Op] = {}
    same: dict[Value, Value] = {}
    reshaped: dict[Value, Value] = {}
    results, ops = {x for x in block.results if isinstance(x, Value)}, []
    for op in block.ops:
        op.inputs = tuple(same.get(x, x) if isinstance(x, Value) else x for x in op.inputs)
        if op.definition.name == "reshape":
            source = reshaped[op.outputs[0]] = reshaped.get(op.inputs[0], op.inputs[0])
            op.inputs = (source, *op.inputs[1:])
        is_plain = op.definition.kind is Kind.PRIMITIVE and len(op.outputs) == 1 and not op.attrs
        if is_plain and op.outputs[0] not in results:
            key = op.definition, *(x if type(x) is int else (id(x),) for x in op.inputs)
            if (first := firsts.setdefault(key, op)) is not op:
                same[op.outputs[0]] = first.outputs[0]
                continue
        ops.append(op)
    block.ops = live_ops(ops, block.results, {op for op in ops if not op.outputs})[0]


def _is_foldable(op: Op, constants: dict[Value, Any]) -> bool:
    if len(op.outputs) != 1 or not isinstance(output := op.outputs[0], Tensor):
        return False
    if op.definition.kind is not Kind.PRIMITIVE and op.definition not in (VIEW, STOP_GRADIENT):
        return False
    is_small = (
        not any(True for _ in output.symbols()) and math.prod(output.shape) <= _MAX_FOLDED_ELEMENTS
    )
    return is_small and all(value in constants for value in op.inputs if isinstance(value, Value))


def fold_constants(block: Block, backend: Backend, callable_of: Callable[[Op], Any]) -> None:
    """Run small ops whose inputs are all constants now, once."""
    constants: dict[Value, Any] = {}
    uses, ops = count_uses(block), {}  # an op is found by its first output, if it has one
    for op in block.ops:
        key = op.outputs[0] if op.outputs else op
        ops[key] = op
        if op.definition is CONSTANT:
            constants[op.outputs[0]] = backend.device.from_host(op.attrs["value"])
        elif _is_foldable(op, constants):
            arguments = [constants[x] if isinstance(x, Value) else x for x in op.inputs]
            data = constants[op.outputs[0]] = callable_of(op)(*arguments)
            value = np.asarray(backend.device.to_host(data), order="C")
            ops[key] = Op(CONSTANT, (), {"value": value}, op.outputs, op.site)
            for x in op.reads():
                uses[x] -= 1
                if not uses[x]:  # or a long chain would keep every step's array
                    del constants[x], ops[x]
    block.ops = list(ops.values())


def _fused(first: Op, second: Op, backend: Backend, at: int = 0) -> Op | None:
    inputs = *second.inputs[:at], *first.inputs, *second.inputs[at + 1 :]
    attrs, key = first.attrs | second.attrs, (first.definition.name, second.definition.name, at)
    for fusion in backend.fusions:
        if (fusion.first, fusion.second, fusion.at) != key:
            continue
        if fusion.kernel.accepts is None or fusion.kernel.accepts(*inputs, **attrs):
            definition = _fusion_op(f"{fusion.first}+{fusion.second}", fusion.kernel)
            return Op(definition, inputs, attrs, second.outputs, second.site)
    return None


class _FusedOp(OpDef):
    kernel: Kernel


def _fusion_op(name: str, kernel: Kernel) -> OpDef:
    def runner(op: Op, backend: Backend) -> Any:
        return bind(kernel, op.definition, op.attrs, False)

    definition = _FusedOp(name, Kind.RUNTIME, runner, runner=runner)
    definition.kernel = kernel
    return definition


def kernel_of(op: Op, backend: Backend) -> Kernel | None:
    """The kernel whose `run` is called for an op of a plan, if there is one."""
    definition = op.definition
    if isinstance(definition, _FusedOp):
        return definition.kernel
    if definition.kind not in (Kind.PRIMITIVE, Kind.COMPOUND) or definition.forward_op:
        return None
    return backend.find(definition, op.inputs, op.attrs)


def steady_positions(op: Op, backend: Backend) -> Sequence[int]:
    """Which of the op's inputs its kernel can take as `Steady`."""
    return kernel.steady if (kernel := kernel_of(op, backend)) else ()


def _fused_across_reshape(first: Op, reshape: Op, second: Op, backend: Backend) -> list[Op]:
    """The fusion and then the reshape, if `second` works on each element alone."""
    formula, name = backend.formula, second.definition.name
    is_unary = len(second.inputs) == len(second.outputs) == 1
    if not (formula and is_unary and reshape.definition.name == "reshape"):
        return []
    fused = formula.accepts(name, *second.outputs, *second.inputs) and _fused(
        first, second, backend
    )
    if not fused:
        return []
    fused.outputs = (first.outputs[0].clone(keep),)
    inputs = (*fused.outputs, *reshape.inputs[1:])
    return [fused, Op(reshape.definition, inputs, reshape.attrs, second.outputs, reshape.site)]


def fuse(block: Block, backend: Backend, uses: Counter[Value]) -> None:
    """Replace pairs of ops by the fusions that the backend's kernel sets offer."""
    producers: dict[Value, Op] = {}
    absorbed: set[Op] = set()
    ops: list[Op] = []

    def feeding(op: Op) -> Op | None:
        head = op.inputs[0] if op.inputs else None
        return producers.get(head) if isinstance(head, Value) and uses[head] == 1 else None

    for op in block.ops:
        new, before = [op], feeding(op)
        if before and (fused := _fused(before, op, backend)):
            new = [fused]
            absorbed.add(before)
        elif before and (first := feeding(before)):
            both = _fused_across_reshape(first, before, op, backend)
            if both:
                new = both
                absorbed.update((first, before))
        ops += new
        if len(op.outputs) == 1:
            producers[op.outputs[0]] = new[-1]
    block.ops = [op for op in ops if op not in absorbed]


def fuse_updates(block: Block, updates: Iterable[Op], backend: Backend) -> Iterator[Op]:
    """The updates, each fused with an op of `block` that computes an input, where possible."""
    uses = count_uses(block)
    producers = {op.outputs[0]: op for op in block.ops if len(op.outputs) == 1}
    for op in updates:
        for at, x in list(enumerate(op.inputs))[op.definition.updates :]:
            while isinstance(x, Value) and uses[x] == 1 and (first := producers.get(x)):
                if fused := _fused(first, op, backend, at):
                    fused.definition.updates, op = op.definition.updates, fused
                x = first.inputs[0] if first.definition is VIEW else None
        yield op


def aliases_of(block: Block, sources: Iterable[Value]) -> set[Value]:
    """`sources`, and the later values that may share memory with one of them."""
    found = set(sources)
    for op in block.ops:
        if op.definition.aliases and any(isinstance(x, Value) and x in found for x in op.inputs):
            found.update(op.outputs)
    return found


def _aliased_by(block: Block, values: Iterable[Value]) -> set[Value]:
    """`values`, and the earlier values whose memory one of them may share."""
    found = set(values)
    for op in reversed(block.ops):
        if op.definition.aliases and not found.isdisjoint(op.outputs):
            found.update(x for x in op.inputs if isinstance(x, Value))
    return found


def copied(block: Block, value: Tensor) -> Tensor:
    """Append a copy of `value` to `block`, and return it."""
    output = value.clone(keep)
    output.block = block
    block.ops.append(Op(COPY, (value,), {}, (output,), None))
    return output


def separate_results(block: Block, writes: Sequence[int]) -> None:
    """Copy results where need be, so that no later write to state or to a feed changes one.

    `writes` are the positions of the results that become state. Each gets memory of its own.
    """
    shared = aliases_of(block, (x for x in block.inputs if isinstance(x, Tensor)))
    fresh = {output for op in block.ops if not op.definition.aliases for output in op.outputs}
    fetched = []
    for at, value in enumerate(block.results):
        if at not in writes and isinstance(value, Tensor):
            if value in shared:
                block.results[at] = copied(block, value)
            else:
                fetched.append(value)
    taken = _aliased_by(block, fetched)
    for at in writes:
        value = block.results[at]
        if value not in fresh or value in taken:
            block.results[at] = copied(block, value)
        taken.add(value)
