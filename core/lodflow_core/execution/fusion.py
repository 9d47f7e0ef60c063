"""Elementwise fusion: joining elementwise ops into formulas that run as one kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import Kind, OpDef
from lodflow_core.ir.values import Value, same_shape
from lodflow_core.plugins.kernels import Backend, Formula, Term

_MAX_OPS = 32  # in one formula


def _operands(ops: list[Op]) -> list[Any]:
    inner = {op.outputs[0] for op in ops}
    return list(dict.fromkeys(x for op in ops for x in op.inputs if x not in inner))


def _formula_op(ops: list[Op], formula: Formula, callable_of: Callable[[Op], Any]) -> Op:
    operands = _operands(ops)
    places = {x: at for at, x in enumerate([*operands, *(op.outputs[0] for op in ops)])}
    terms = [
        Term(op.definition.name, tuple(places[x] for x in op.inputs), callable_of(op)) for op in ops
    ]

    def runner(op: Op, backend: Backend) -> Any:
        return formula.build(terms, op.outputs[0].dtype)

    name = "+".join(term.op for term in terms)
    definition = OpDef(name, Kind.RUNTIME, runner, runner=runner)
    return Op(definition, operands, {}, ops[-1].outputs, ops[-1].site)


def join(
    block: Block, formula: Formula, uses: Counter[Value], callable_of: Callable[[Op], Any]
) -> None:
    """Replace each tree of elementwise ops by one formula op.

    The ops of a tree have one shape, and its intermediate values have no other use.
    """
    trees: dict[Value, list[Op]] = {}  # by their results, each in topological order
    for op in block.ops:
        is_kernel = op.definition.kind in (Kind.PRIMITIVE, Kind.COMPOUND)
        if not is_kernel or len(op.outputs) != 1 or op.attrs:
            continue
        if not formula.accepts(op.definition.name, op.outputs[0], *op.inputs):
            continue
        tree = [op]
        for x, count in Counter(op.inputs).items():
            # A smaller value that is broadcast would be computed many times over.
            if x in trees and uses[x] == count and same_shape(x.shape, op.outputs[0].shape):
                larger = [*trees[x], *tree]
                if len(larger) <= _MAX_OPS and len(_operands(larger)) <= formula.most_operands:
                    tree = larger
                    del trees[x]
        trees[op.outputs[0]] = tree
    joined = {op for tree in trees.values() for op in tree}
    block.ops = [
        _formula_op(trees[op.outputs[0]], formula, callable_of) if op in joined else op
        for op in block.ops
        if op not in joined or op.outputs[0] in trees
    ]
