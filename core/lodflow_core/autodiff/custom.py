"""`custom_vjp`: a function whose gradient is the user's own.

In a program it is an op that hands on its first inputs, with the backward rule as a block. So it is
plain data, which a loop's gradient can replay and a file can hold, and no backend ever sees it.

    inputs:  *results, *arguments, *what `backward` captures
    backward: takes one cotangent for each result, and gives one gradient or None for each argument
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import MethodType
from typing import Any

from lodflow_core.autodiff.backward import typed_like
from lodflow_core.autodiff.pullbacks import gradient_for
from lodflow_core.base import trees
from lodflow_core.base.arguments import require_callable
from lodflow_core.base.thread_state import context, guard, override
from lodflow_core.dispatch.ops import record
from lodflow_core.errors import GradientError, TraceError, api, plural
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import Kind, OpDef, compound
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import BlockBuilder, carries_gradient, keep, leaf
from lodflow_core.tracing.rewrite import replay

Rule = Callable[[Sequence[Tensor]], Sequence[Any]]

# The functions whose rules are running. A rule that calls its own function gets the plain one.
_running: ContextVar[tuple[CustomVJP, ...]] = ContextVar("running", default=())


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and carries_gradient(x)


def _gradients(op: Op, cotangents: Sequence[Any], needs: Sequence[bool], rule: Rule) -> list[Any]:
    count = len(op.outputs)
    if any(needs[:count]):
        raise GradientError(
            "custom_vjp: the function uses a tensor that needs a gradient and is not among its "
            "positional arguments, so the backward rule gives it none.",
            fix="pass that tensor or parameter as a positional argument, or .detach() it.",
            site=op.site,
        )
    found = [None] * count + list(rule(list(map(typed_like, cotangents, op.outputs))))
    return found + [None] * (len(needs) - len(found))


def _traced_vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    block = op.attrs["backward"]
    captured = op.inputs[len(op.inputs) - len(block.captured) :]
    return _gradients(op, cotangents, needs, lambda given: replay(block, [*given, *captured]))


@compound("custom_vjp", vjp=_traced_vjp, many=True)
def _with_rule(*inputs: Any, backward: Block) -> tuple[Tensor, ...]:
    return tuple(y.clone(keep) for y in inputs[: len(backward.params)])


_with_rule.decomposition(lambda *inputs, backward: inputs[: len(backward.params)])


def _attach(name: str, results: list[Tensor], arguments: list[Tensor], rule: Rule) -> Sequence[Any]:
    """New tensors with the values of `results`, whose gradients `rule` takes to `arguments`."""
    if context.builder is None:
        if not any(x.needs_grad for x in (*results, *arguments)):
            return results
        vjp = functools.partial(_gradients, rule=rule)
        outputs = [leaf(y) for y in results]
        record(OpDef("custom_vjp", Kind.RUNTIME, vjp, vjp), [*results, *arguments], {}, outputs)
        return outputs
    # Even if nothing needs a gradient yet: it may when a loop's gradient replays this op.
    with BlockBuilder(context.builder) as builder, override(grad_enabled=False):
        cotangents = [y.clone(keep) for y in results]
        builder.add_params(cotangents)
        block = builder.close(rule(cotangents))
    if builder.writes:
        raise TraceError(
            f"The backward rule of {name} draws random numbers or assigns a variable, which it "
            "cannot in a compiled function.",
            fix="do that in the forward rule, and hand the values on among the residuals.",
        )
    return _with_rule(*results, *arguments, *block.captured, backward=block)


class CustomVJP:
    """A function with a gradient of its own. See `custom_vjp`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, getattr(function, "__name__", "the function")
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    @api
    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """Set the rules: `forward(*args)` and `backward(residuals, cotangents)`."""
        require_callable("defvjp", forward=forward, backward=backward)
        self._rules = forward, backward

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _run(self, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = _running.set((*_running.get(), self))
        try:
            return rule(*args, **kwargs)
        finally:
            _running.reset(token)

    @api
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        guard(self, "_rules")
        if self._rules is None:
            raise GradientError(
                f"{self._name} has no gradient rule yet.",
                fix=f"call {self._name}.defvjp(forward, backward) first.",
            )
        if not context.grad_enabled or self in _running.get():
            return self._function(*args, **kwargs)
        (leaves, tree), (forward, backward) = trees.flatten(args), self._rules
        constants = trees.unflatten(tree, [leaf(x) if _is_float(x) else x for x in leaves])
        pair = self._run(forward, *constants, **kwargs)
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise GradientError(
                f"The forward rule of {self._name} does not return a pair.",
                fix="return (result, residuals); the residuals may be None.",
            )
        (results, result_tree), residuals = trees.flatten(pair[0]), pair[1]
        floats = list(map(_is_float, results))

        def rule(cotangents: Sequence[Tensor]) -> list[Any]:
            given = iter(cotangents)
            nested = trees.unflatten(result_tree, [next(given) if x else None for x in floats])
            return self._checked(self._run(backward, residuals, nested), leaves, tree)

        ys, xs = (list(filter(_is_float, each)) for each in (results, leaves))
        outputs = iter(_attach(self._name, ys, xs, rule) if ys else ())
        return trees.unflatten(result_tree, [next(outputs) if _is_float(y) else y for y in results])

    def _checked(self, returned: Any, arguments: list[Any], tree: trees.Tree) -> list[Any]:
        """The gradient of each float tensor among `arguments`, from what the rule returned."""
        caller, count = f"The backward rule of {self._name}", len(tree[2])
        found = None if returned is None else trees.entries_for(tree, returned)
        if found is None and count == 1 and returned is not None:
            found = trees.entries_for(tree, (returned,))
        if found is None:
            raise GradientError(
                f"{caller} does not return one gradient for each of {plural(count, 'argument')}.",
                fix=f"return a tuple like {trees.sketch(tree)}, with None where there is none.",
            )
        return [
            gradient_for(caller, f"the gradient of input {at}", g, x)
            for at, (g, x) in enumerate(zip(found, arguments, strict=True))
            if _is_float(x)
        ]


@api
def custom_vjp(function: Callable[..., Any]) -> CustomVJP:
    """Give `function` a gradient of your own, which `.defvjp(forward, backward)` then sets.

    `forward` takes the function's arguments and returns `(result, residuals)`. It runs in the
    function's place except under `no_grad`. `backward(residuals, cotangents)` gets one
    cotangent for each float result, zeros if it was not used, and returns a tuple with the gradient
    of each positional argument, or None. Keyword arguments are constants. Both rules are written in
    ops, so they run on every backend, and in compiled and saved programs.

    >>> import lodflow as lf
    >>> @lf.custom_vjp
    ... def reverse_gradient(x, scale):
    ...     return x
    >>> reverse_gradient.defvjp(lambda x, scale: (x, scale), lambda scale, g: (-scale * g, None))
    >>> x = lf.tensor([1.0, 2.0], requires_grad=True)
    >>> lf.grad(reverse_gradient(x, 0.5).sum(), x).tolist()
    [-0.5, -0.5]
    """
    require_callable("custom_vjp", function=function)
    return CustomVJP(function)
