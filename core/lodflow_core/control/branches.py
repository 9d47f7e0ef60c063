"""`cond`. The op's inputs are the condition, then what each branch captures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow_core.autodiff.backward import block_vjp, typed_like
from lodflow_core.base import trees
from lodflow_core.base.arguments import require_callable
from lodflow_core.base.thread_state import context
from lodflow_core.control.carried import as_carried, as_condition, matching_leaves, truth_reader
from lodflow_core.errors import api
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import runtime
from lodflow_core.plugins.kernels import Backend
from lodflow_core.primitives.inputs import is_number, operand
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_core.tracing import abstract
from lodflow_core.tracing.builder import BlockBuilder


def _runner(
    op: Op, backend: Backend, if_true: Callable[..., Any], if_false: Callable[..., Any]
) -> Callable[..., Any]:
    count, is_true = len(op.attrs["if_true"].inputs), truth_reader(backend)
    return lambda flag, *rest: if_true(*rest[:count]) if is_true(flag) else if_false(*rest[count:])


def _vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    wanted = list(dict.fromkeys(x for x, needed in zip(op.inputs, needs, strict=True) if needed))

    def backward(block: Block, start: int) -> Callable[[], list[Any]]:
        span = slice(start, start + len(block.inputs))

        def branch() -> list[Any]:
            found = block_vjp(block, op.inputs[span], needs[span], cotangents)
            by_value = {id(x): each for x, each in zip(op.inputs[span], found, strict=True)}
            return [typed_like(by_value.get(id(x)), x) for x in wanted]

        return branch

    if_true, if_false = op.blocks()
    results = cond(op.inputs[0], backward(if_true, 1), backward(if_false, 1 + len(if_true.inputs)))
    # A value that both branches capture is listed twice, but gets its gradient once.
    gradients = {id(x): gradient for x, gradient in zip(wanted, results, strict=True)}
    return [gradients.pop(id(x), None) for x in op.inputs]


COND = runtime("cond", _runner, vjp=_vjp, many=True, aliases=True)


@api
def cond(condition: TensorLike, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Return `if_true()` or `if_false()`. Only the chosen one runs, and gradients follow it.

    Both return the same nesting of tensors, arrays and numbers, alike in type and rank but not
    necessarily in size or LoD.
    """
    require_callable("cond", if_true=if_true, if_false=if_false)
    condition, outer = as_condition("cond", condition), context.builder
    if isinstance(condition, bool) or outer is None:
        leaves, tree = trees.flatten(if_true() if condition else if_false())
        return trees.unflatten(tree, [as_carried("cond", value) for value in leaves])
    builders = BlockBuilder(outer), BlockBuilder(outer)
    with builders[0]:
        first, tree = trees.flatten(if_true())
        first = [as_carried("cond", value) for value in first]
    with builders[1]:
        fix = "return the same nesting from both branches."
        second = matching_leaves("cond", "the result of if_false", tree, if_false(), fix)
        second = [as_carried("cond", value) for value in second]
    variables = list({**builders[0].writes, **builders[1].writes})
    for builder, ours, theirs in ((builders[0], first, second), (builders[1], second, first)):
        with builder:
            for at, (value, other) in enumerate(zip(ours, theirs, strict=False)):
                if is_number(value) and isinstance(other, Tensor):
                    ours[at] = builder.lift(operand("cond", value, other.dtype))
            ours += [builder.current(variable) for variable in variables]
    specs = [
        abstract.join(f"cond: result {at}", abstract.abstract_value(ours), theirs)
        for at, (ours, theirs) in enumerate(zip(first, second, strict=True))
    ]
    blocks = [
        builder.close(abstract.flatten_all(specs, values))
        for builder, values in zip(builders, (first, second), strict=True)
    ]
    results, flat = abstract.instantiate(specs)
    inputs = [outer.lift(condition), *blocks[0].captured, *blocks[1].captured]
    outer.append(COND, inputs, {"if_true": blocks[0], "if_false": blocks[1]}, flat)
    for variable, value in zip(variables, results[len(results) - len(variables) :], strict=True):
        outer.write(variable, value)
    return trees.unflatten(tree, results)
