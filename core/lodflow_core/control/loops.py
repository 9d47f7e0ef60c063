"""`while_loop`.

The op takes the first condition, the carried values and what the body captures. The body returns
the next condition and the carried values. The last output is a tape of the carried values at each
step, kept only if a gradient reads it: the gradient is a loop that runs each step again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow_core.autodiff.backward import block_vjp, typed_like
from lodflow_core.base import trees
from lodflow_core.base.arguments import require_callable
from lodflow_core.base.thread_state import context
from lodflow_core.control import weight_gradients
from lodflow_core.control.carried import as_carried, as_condition, matching_leaves, truth_reader
from lodflow_core.control.partial_gradients import RowSum, partial_axis
from lodflow_core.errors import api
from lodflow_core.ir.graph import Op
from lodflow_core.ir.registry import runtime
from lodflow_core.ir.values import Residuals, Scalar
from lodflow_core.plugins.kernels import Backend
from lodflow_core.primitives.inputs import is_number, operand
from lodflow_core.primitives.promotion import cast, is_narrow, widened
from lodflow_core.primitives.rows import accumulate
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import abstract
from lodflow_core.tracing.builder import BlockBuilder, carries_gradient
from lodflow_core.tracing.rewrite import Renaming

_OP_NAME = "while_loop"


def _runner(op: Op, backend: Backend, body: Callable[..., Any]) -> Callable[..., Any]:
    is_true = truth_reader(backend)
    count, records = len(op.outputs) - 1, op.attrs["records"]

    def run(again: Any, *rest: Any) -> Any:
        carried, captured, tape = list(rest[:count]), rest[count:], []
        while is_true(again):
            if records:
                tape.append(carried)
            again, *carried = body(*carried, *captured)
        return *carried, tape

    return run


def _trim(op: Op, used: Sequence[bool]) -> None:
    op.attrs = {**op.attrs, "records": used[-1]}


_TAPE_LENGTH = runtime("tape_length", lambda op, backend: len)
_TAPE_READ = runtime("tape_read", lambda op, backend: list.__getitem__, many=True, aliases=True)


def _vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    body, (*finals, tape) = op.attrs["body"], op.outputs
    captured, captured_needs = op.inputs[1 + len(finals) :], needs[1 + len(finals) :]
    differentiable = [carries_gradient(param) for param in body.params]
    axes: dict[int, int] = {}  # the sliced axis of captured values that steps use in part

    def step_back(state: Any) -> Any:
        step, carry_gradients, totals = state
        assert context.builder is not None
        carried = Renaming(zip(body.captured, captured, strict=True)).clone(body.params)
        context.builder.append(_TAPE_READ, (tape, step - 1), {}, carried)
        found = block_vjp(
            body,
            [*carried, *captured],
            [*differentiable, *captured_needs],
            [None, *carry_gradients],
        )
        step_gradients = [
            g if g is None else typed_like(g, x)
            for g, x in zip(found[len(carried) :], captured, strict=True)
        ]
        totals, producers = list(totals), weight_gradients.producers()
        for at, (total, gradient, x) in enumerate(
            zip(totals, step_gradients, captured, strict=True)
        ):
            if (
                isinstance(gradient, Tensor)
                and (axis := partial_axis(gradient, producers)) is not None
            ):
                axes.setdefault(at, axis)
            if isinstance(total, RowSum):
                assert gradient is not None
                totals[at] = total.plus(gradient, producers, x, axes[at])
            elif total is not None:
                totals[at] = typed_like(accumulate(total, widened(gradient)), x)
        return step - 1, _with_zeros(found, carried, differentiable), totals

    assert context.builder is not None
    (length,) = context.builder.append(_TAPE_LENGTH, (tape,), {}, (Scalar(),)).outputs
    zeros = _with_zeros([None] * len(captured), captured, captured_needs)
    start = length, _with_zeros(cotangents, finals, differentiable)
    wide = list(map(widened, zeros))
    _, carry_gradients, totals = while_loop(lambda state: state[0] > 0, step_back, (*start, wide))
    if axes:  # trace again, carrying `RowSum`s; the first loop is then unused, and is pruned
        sums = [
            RowSum.starting_at(x, axes[at]) if at in axes else wide[at]
            for at, x in enumerate(zeros)
        ]
        _, carry_gradients, totals = while_loop(
            lambda state: state[0] > 0, step_back, (*start, sums)
        )
        totals = [
            total.dense(x, axes[at]) if isinstance(total, RowSum) else total
            for at, (total, x) in enumerate(zip(totals, captured, strict=True))
        ]
    totals = [cast(g, x.dtype) if is_narrow(x) else g for g, x in zip(totals, zeros, strict=True)]
    return [None, *carry_gradients, *totals]


def _with_zeros(
    gradients: Sequence[Any], primals: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    triples = zip(gradients, primals, wanted, strict=False)
    return [typed_like(gradient, x) if is_wanted else None for gradient, x, is_wanted in triples]


WHILE = runtime("while", _runner, vjp=_vjp, trim=_trim, many=True, aliases=True)


def _next_state(tree: trees.Tree, result: Any) -> list[Any]:
    fix = "return the whole state, nested as the initial one is."
    leaves = matching_leaves(_OP_NAME, "the body's result", tree, result, fix)
    return [as_carried(_OP_NAME, value) for value in leaves]


@api
def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], initial: Any) -> Any:
    """Repeat `state = body(state)` while `condition(state)`, from `initial`; return the state.

    The state is any nesting of tensors, `TensorArray`s and numbers. A tensor keeps its type and
    rank, but its sizes and its LoD may change from step to step. Gradients flow through the loop.
    """
    require_callable(_OP_NAME, condition=condition, body=body)
    leaves, tree = trees.flatten(initial)
    leaves = [as_carried(_OP_NAME, value) for value in leaves]
    first = as_condition(_OP_NAME, condition(trees.unflatten(tree, leaves)))
    if context.builder is not None:
        return trees.unflatten(tree, _trace(context.builder, first, condition, body, tree, leaves))
    while first:
        following = _next_state(tree, body(trees.unflatten(tree, leaves)))
        for at, (old, new) in enumerate(zip(leaves, following, strict=True)):
            if isinstance(old, Tensor) and is_number(new):
                new = following[at] = operand(_OP_NAME, new, old.dtype)
            elif is_number(old) and isinstance(new, Tensor):
                old = operand(_OP_NAME, old, new.dtype)
            # Raise for a change of type or rank, as a traced loop would.
            abstract.join(f"{_OP_NAME}: value {at} of the state", abstract.abstract_value(old), new)
        leaves = following
        first = as_condition(_OP_NAME, condition(trees.unflatten(tree, leaves)))
    return trees.unflatten(tree, leaves)


def _trace(
    outer: BlockBuilder,
    first: Any,
    condition: Callable[..., Any],
    body: Callable[..., Any],
    tree: trees.Tree,
    initial: list[Any],
) -> list[Any]:
    """Trace the body again until the abstract values of its state reach a fixed point."""
    count = len(initial)
    variables: list[Variable] = []
    specs = [abstract.abstract_value(value) for value in initial]
    while True:
        with BlockBuilder(outer) as builder:
            carried, flat = abstract.instantiate(specs)
            builder.add_params(flat)
            builder.writes.update(zip(variables, carried[count:], strict=True))
            following = _next_state(tree, body(trees.unflatten(tree, carried)))
            again = as_condition(_OP_NAME, condition(trees.unflatten(tree, following)))
            for at, (old, new) in enumerate(zip(specs, following, strict=False)):
                if isinstance(old, Tensor) and is_number(new):
                    following[at] = builder.lift(operand(_OP_NAME, new, old.dtype))
        before, variables = list(specs), list(builder.writes)
        following += builder.writes.values()
        initial += [outer.current(variable) for variable in variables[len(initial) - count :]]
        specs += [abstract.abstract_value(value) for value in initial[len(specs) :]]
        for at, new in enumerate(following):
            if is_number(initial[at]) and isinstance(new, Tensor):
                initial[at] = outer.lift(operand(_OP_NAME, initial[at], new.dtype))
                specs[at] = abstract.abstract_value(initial[at])
            specs[at] = abstract.join(f"{_OP_NAME}: value {at} of the state", specs[at], new)
        if len(specs) == len(before) and all(a is b for a, b in zip(specs, before, strict=True)):
            break

    with builder:
        block = builder.close([again, *abstract.flatten_all(specs, following)])
    results, flat = abstract.instantiate(specs)
    inputs = [outer.lift(first), *abstract.flatten_all(specs, initial), *block.captured]
    outer.append(WHILE, inputs, {"body": block, "records": True}, [*flat, Residuals()])
    for variable, value in zip(variables, results[count:], strict=True):
        outer.write(variable, value)
    return results[:count]
