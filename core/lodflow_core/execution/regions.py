"""Cutting a lowered block into regions, for a backend that compiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_core.debug import nan_check
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import Kind, runtime
from lodflow_core.ir.values import Value
from lodflow_core.plugins.kernels import Backend, Region
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import CONSTANT, STOP_GRADIENT, VIEW


def _region_runner(op: Op, backend: Backend) -> Any:
    prepare = backend.compile_region(op.attrs["region"])

    def run(*arguments: Any) -> Sequence[Any]:
        results, error = prepare(*arguments)()
        if error is not None:
            raise error
        return results

    return run


REGION = runtime("region", _region_runner, many=True)


def is_compilable(op: Op, backend: Backend) -> bool:
    """Whether the op can be part of a region. Otherwise the host runs it."""
    if op.definition.kind is not Kind.RUNTIME:
        return op.definition.kind is not Kind.HOST
    if op.definition in (VIEW, STOP_GRADIENT, CONSTANT):
        return isinstance(op.outputs[0], Tensor)  # not a TensorArray, which lives on the host
    return any(True for _ in op.blocks()) and backend.device.can_compile(op)


def partition(block: Block, backend: Backend) -> tuple[list[Op], list[Op]]:
    """Group the block's ops into regions. Returns (the ops before the last region, its ops).

    Host ops move ahead of the region that surrounds them, so a region ends only where the host
    needs one of its values. NaN checks move to that end, or they would cut a region at every op.
    """
    groups: list[Op | list[Op]] = []
    waiting: list[Op] = []
    produced: set[Value] = set()
    checks: list[Op] = []
    for op in block.ops:
        if op.definition is nan_check.CHECK and waiting:
            checks.append(op)
            continue
        if is_compilable(op, backend):
            waiting.append(op)
            produced.update(op.outputs)
            continue
        if any(value in produced for value in op.reads()):
            groups += [waiting, *checks]
            waiting, produced, checks = [], set(), []
        groups.append(op)
    if checks:  # state is written only after them
        groups, waiting = [*groups, waiting, *checks], []
    needed = {x for x in block.results if isinstance(x, Value)}
    needed.update(value for op in waiting for value in op.reads())
    ops = []
    for group in reversed(groups):
        op = group if isinstance(group, Op) else wrapped(region_block(group, needed))
        needed.update(op.reads())
        ops.append(op)
    return ops[::-1], waiting


def region_block(ops: Sequence[Op], needed: Any) -> Block:
    """`ops` as a block that takes all it uses, and returns what is `needed` of its values."""
    block = Block((), ops, (output for op in ops for output in op.outputs if output in needed))
    block.params = block.outer_values()
    return block


def wrapped(block: Block) -> Op:
    """One op that runs `block` as a compiled region."""
    return Op(REGION, block.params, {"region": Region(block)}, block.results, None)
