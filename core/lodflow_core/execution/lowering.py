"""Fitting a block to a backend: pruning, and decomposing compounds that it has no kernel for."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lodflow_core.autodiff.backward import backpropagate, typed_like
from lodflow_core.base.thread_state import override
from lodflow_core.dispatch.ops import decompose
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import Kind
from lodflow_core.ir.values import Value
from lodflow_core.plugins.kernels import Backend, split_gradient_inputs
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import CONSTANT, BlockBuilder, leaf
from lodflow_core.tracing.rewrite import Renaming, replay


def live_ops(
    ops: Sequence[Op], results: Iterable[Any], kept: Collection[Op] = ()
) -> tuple[list[Op], set[Value]]:
    """The ops in `kept` or needed for `results`, in order, and all the values that they read."""
    needed = {result for result in results if isinstance(result, Value)}
    found = []
    for op in reversed(ops):
        if op in kept or any(output in needed for output in op.outputs):
            found.append(op)
            needed.update(op.reads())
    return found[::-1], needed


def pruned(block: Block, available: Iterable[Value]) -> tuple[Block, set[Value]]:
    """`block` without the ops that its results do not need, and the values that remain in use.

    A check stays if what it examines is `available` or computed anyway. A range check also stays
    if its ids can be computed, since the eager call would fail whether or not they are used.
    """
    live = set(live_ops(block.ops, block.results)[0])
    at_hand, checks = set(available), set()
    computable = set(at_hand)
    for op in block.ops:
        if op in live or computable.issuperset(op.reads()):
            computable.update(op.outputs)
            if op.definition.name == "check_range":
                checks.add(op)
        is_possible = all(value in at_hand for value in op.inputs if isinstance(value, Value))
        is_free = op.definition.kind is Kind.HOST or op.definition is CONSTANT or not op.outputs
        if op in live or (is_possible and is_free):
            at_hand.update(op.outputs)
            if not op.outputs:
                checks.add(op)
    ops, needed = live_ops(block.ops, block.results, checks)
    return Block(block.inputs, ops, block.results), needed


@dataclass
class _Decomposed:
    """The residuals of a fused op that was decomposed: the values to differentiate instead."""

    inputs: list[Any]
    outputs: list[Any]


def _lacks_kernel(op: Op, backend: Backend) -> bool:
    if op.definition.kind is not Kind.COMPOUND:
        return False
    return backend.find(op.definition, op.inputs, op.attrs) is None


def _decompose_once(block: Block, backend: Backend) -> Block:
    needs = {
        op.inputs[0]: [False] * len(op.attrs["needs"])
        for op in block.ops
        if op.definition.forward_op
    }
    for op in block.ops:
        if op.definition.forward_op:
            needs[op.inputs[0]] = [*map(max, needs[op.inputs[0]], op.attrs["needs"])]

    def rewrite(op: Op, inputs: list[Any], outputs: list[Any]) -> Sequence[Any] | None:
        if op.definition.forward_op is not None:
            saved, *_, cotangents = split_gradient_inputs(inputs, len(op.attrs["needs"]))
            if not isinstance(saved, _Decomposed):
                return None
            sources = [
                x for x, needed in zip(saved.inputs, op.attrs["needs"], strict=True) if needed
            ]
            found = backpropagate(saved.outputs, cotangents, sources)
            return [typed_like(g, like) for g, like in zip(found, outputs, strict=True)]
        if not _lacks_kernel(op, backend):
            return None
        if op.definition.gradient_op is None:
            return decompose(op.definition, inputs, op.attrs, outputs)
        wanted = needs.get(op.outputs[-1], [False] * len(inputs))
        with override(grad_enabled=any(wanted)):
            inputs = [leaf(x, True) if w else x for x, w in zip(inputs, wanted, strict=True)]
            results = decompose(op.definition, inputs, op.attrs, outputs)
        return [*(leaf(x) if x.needs_grad else x for x in results), _Decomposed(inputs, results)]

    with BlockBuilder() as builder, override(grad_enabled=False, inside_op=True):
        builder.add_params(Renaming().clone(block.inputs))
        for old, new in zip(block.inputs, builder.block.params, strict=True):
            if isinstance(new, Tensor):
                new.name = old.name
        return builder.close(replay(block, builder.block.params, rewrite))


def lower(block: Block, backend: Backend) -> Block:
    """A private copy of `block` that captures nothing and has only ops that `backend` can run."""
    while True:
        block = _decompose_once(pruned(block, block.inputs)[0], backend)
        if not any(_lacks_kernel(op, backend) for op in block.ops):
            break
    block, needed = pruned(block, block.inputs)
    for op in block.ops:
        if op.definition.trim is not None:
            op.definition.trim(op, [output in needed for output in op.outputs])
        op.attrs = {
            key: lower(attr, backend) if isinstance(attr, Block) else attr
            for key, attr in op.attrs.items()
        }
    return block
