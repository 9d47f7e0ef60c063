"""Passes over a lowered block: constant folding, fusion, and copies that keep values apart."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import Backend, Kernel, bind
from lodflow_core.program import Block, Op
from lodflow_core.registry import Kind, OpDef, primitive
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import CONSTANT, STOP_GRADIENT, VIEW, keep
from lodflow_core.values import Value

_MOST_FOLDED_ELEMENTS = 1 << 16


@primitive("copy")
def COPY(x: Tensor) -> Tensor:
    """The same values in memory of their own."""
    return x.clone(keep)


def count_uses(block: Block) -> Counter[Value]:
    used = (*(value for op in block.ops for value in op.inputs), *block.results)
    return Counter(value for value in used if isinstance(value, Value))


def _is_foldable(op: Op, known: dict[Value, Any]) -> bool:
    if len(op.outputs) != 1 or not isinstance(output := op.outputs[0], Tensor):
        return False
    if op.definition.kind is not Kind.PRIMITIVE and op.definition not in (VIEW, STOP_GRADIENT):
        return False
    is_small = (
        not any(True for _ in output.symbols()) and math.prod(output.shape) <= _MOST_FOLDED_ELEMENTS
    )
    return is_small and all(value in known for value in op.inputs if isinstance(value, Value))


def fold_constants(block: Block, backend: Backend, callable_of: Callable[[Op], Any]) -> None:
    """Run small ops whose inputs are all constants now, once."""
    known: dict[Value, Any] = {}
    for at, op in enumerate(block.ops):
        if op.definition is CONSTANT:
            known[op.outputs[0]] = backend.device.from_host(op.attrs["value"])
        elif _is_foldable(op, known):
            arguments = [known[x] if isinstance(x, Value) else x for x in op.inputs]
            data = known[op.outputs[0]] = callable_of(op)(*arguments)
            value = np.asarray(backend.device.to_host(data))
            block.ops[at] = Op(CONSTANT, (), {"value": value}, op.outputs, op.site)


def _fused(first: Op, second: Op, backend: Backend) -> Op | None:
    inputs, attrs = (*first.inputs, *second.inputs[1:]), {**first.attrs, **second.attrs}
    for fusion in backend.fusions:
        if (fusion.first, fusion.second) != (first.definition.name, second.definition.name):
            continue
        if fusion.kernel.accepts is None or fusion.kernel.accepts(*inputs, **attrs):
            definition = _fusion_op(f"{fusion.first}+{fusion.second}", fusion.kernel)
            return Op(definition, inputs, attrs, second.outputs, second.site)
    return None


def _fusion_op(name: str, kernel: Kernel) -> OpDef:
    def runner(op: Op, backend: Backend) -> Any:
        return bind(kernel, op.definition, op.attrs, False)

    return OpDef(name, Kind.RUNTIME, runner, runner=runner)


def fuse(block: Block, backend: Backend, uses: Counter[Value]) -> None:
    """Replace pairs of ops by the fusions that the backend's kernel sets offer."""
    producers: dict[Value, Op] = {}
    absorbed = set()
    for at, op in enumerate(block.ops):
        head = op.inputs[0] if op.inputs else None
        if isinstance(head, Value) and head in producers and uses[head] == 1:
            fused = _fused(producers[head], op, backend)
            if fused is not None:
                absorbed.add(producers[head])
                op = block.ops[at] = fused
        if len(op.outputs) == 1:
            producers[op.outputs[0]] = op
    block.ops = [op for op in block.ops if op not in absorbed]


def memory_roots(block: Block) -> dict[Value, set[Value]]:
    """For each value, itself and all the values with which it may share memory."""
    roots: dict[Value, set[Value]] = {value: {value} for value in block.inputs}
    for op in block.ops:
        shared: set[Value] = set()
        if op.definition.aliases:
            shared.update(*(roots[x] for x in op.inputs if isinstance(x, Value)))
        roots.update({output: {output, *shared} for output in op.outputs})
    return roots


def copied(block: Block, value: Tensor) -> Tensor:
    output = value.clone(keep)
    output.block = block
    block.ops.append(Op(COPY, (value,), {}, (output,), None))
    return output


def separate_results(block: Block, writes: Sequence[int]) -> None:
    """Copy results where need be, so that no later write to state or to a feed changes one.

    `writes` are the positions of the results that become state. Each gets memory of its own.
    """
    roots, inputs = memory_roots(block), {x for x in block.inputs if isinstance(x, Tensor)}
    fresh = {output for op in block.ops if not op.definition.aliases for output in op.outputs}
    taken: set[Value] = set()
    for at, value in enumerate(block.results):
        if at not in writes and isinstance(value, Tensor):
            if roots[value] & inputs:
                block.results[at] = copied(block, value)
            else:
                taken |= roots[value]
    for at in writes:
        value = block.results[at]
        if value not in fresh or value in taken:
            block.results[at] = copied(block, value)
        taken.add(value)
