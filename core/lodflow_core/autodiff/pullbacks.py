"""`vjp`: a function's results, and the map from their cotangents to its arguments' gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow_core.autodiff.backward import backpropagate, leaves_of
from lodflow_core.autodiff.public import published
from lodflow_core.base import trees
from lodflow_core.base.arguments import require_callable
from lodflow_core.base.thread_state import context, override
from lodflow_core.errors import DTypeError, GradientError, TraceError, api
from lodflow_core.host.sizes import check_same_lod
from lodflow_core.ir.graph import Op
from lodflow_core.primitives.inputs import as_tensor, is_number, operand, require_shape
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import VIEW, alias, carries_gradient, keep


def _is_data(node: Any) -> bool:
    """Whether this is a list of numbers, and so one tensor and not a container."""
    leaves = trees.flatten(node)[0]
    return isinstance(node, list) and bool(leaves) and all(map(is_number, leaves))


def _tracked(x: Tensor) -> Tensor:
    """`x` with a node of its own in the gradient graph, whether or not it had a gradient."""
    x = x if context.builder is None else context.builder.lift(x)
    own = alias(x)
    own.needs_grad, own.index = True, 0
    own.node = Op(VIEW, (x,), {}, (own.clone(keep),), None)
    return own


def _untracked(y: Tensor) -> Tensor:
    """`y` without its history. Unlike `detach`, a loop's gradient still passes when it replays."""
    own = alias(y)
    own.needs_grad, own.node, own.index = False, None, 0
    return own


def gradient_for(caller: str, role: str, given: Any, like: Any) -> Tensor | None:
    """`given`, checked to have the type, shape and LoD of `like`. None stands for zeros."""
    if given is None:
        return None
    if not carries_gradient(like):
        raise DTypeError(
            f"{caller}: {role} belongs to a value that holds no floats, and so has no gradient.",
            fix="give None in its place.",
        )
    if isinstance(given, Tensor) and given.dtype != like.dtype:
        raise DTypeError(
            f"{caller}: {role} is {given.dtype}, but {like.dtype} is needed.",
            fix=f"convert it with .astype('{like.dtype}').",
        )
    if isinstance(given, list) and like.lod is not None:  # its nesting gives the sequences
        given = as_tensor(caller, given).astype(like.dtype)
    given = operand(caller, given, like.dtype)
    require_shape(caller, role, given, like.shape, "give it the shape of the value it belongs to.")
    check_same_lod(caller, like.lod, given.lod)
    return given


def _pullback(
    outputs: Sequence[Any], output_tree: trees.Tree, inputs: Sequence[Any], input_tree: trees.Tree
) -> Callable[[Any], Any]:
    was_traced, sources = context.builder is not None, list(filter(carries_gradient, inputs))

    @api
    def pullback(cotangents: Any) -> Any:
        if was_traced != (context.builder is not None):
            raise TraceError(
                "vjp: a pullback cannot enter or leave a compiled function.",
                fix="call lodflow.vjp and its pullback in the same function.",
            )
        given = trees.entries_for(output_tree, cotangents)
        if given is None:
            raise GradientError(
                f"vjp: the cotangents are not nested like the result, {trees.sketch(output_tree)}.",
                fix="give one cotangent for each result, or None for zeros.",
            )
        sent = [
            gradient_for("vjp", f"the cotangent of result {at}", g, y)
            for at, (g, y) in enumerate(zip(given, outputs, strict=True))
        ]
        found = backpropagate(outputs, sent, sources)
        gradients = iter(published((*outputs, *sent), found, sources))
        return trees.unflatten(
            input_tree, [next(gradients) if carries_gradient(x) else None for x in inputs]
        )

    return pullback


@api
def vjp(
    function: Callable[..., Any], *primals: Any, parameters: Any = None
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Return `function(*primals)`, and its pullback: the vector-Jacobian product at `primals`.

    Arguments and results are tensors, alone or in tuples, lists and dicts. `pullback(cotangents)`
    takes one cotangent for each result, with its nesting and shape, or None for zeros. It returns
    a tuple with the gradient of each primal, None where that holds no floats, and may be called
    many times. If `parameters` are given, such as `model.parameters()`, their gradients come last.

    >>> import lodflow as lf
    >>> y, pullback = lf.vjp(lambda x: x * x, [[1.0, 2.0], [3.0]])
    >>> pullback([[1.0, 0.0], [10.0]])[0].tolist()
    [[2.0, 0.0], [60.0]]
    """
    require_callable("vjp", function=function)
    leaves, tree = trees.flatten(primals, _is_data)
    inputs = [
        as_tensor("vjp", x) if isinstance(x, list | float) or hasattr(x, "__array__") else x
        for x in leaves
    ]
    inputs = [_tracked(x) if isinstance(x, Tensor) and carries_gradient(x) else x for x in inputs]
    arguments = trees.unflatten(tree, inputs)
    for position, source in enumerate(trees.flatten(parameters)[0]):
        if not isinstance(source, Tensor) or not source.requires_grad:
            raise GradientError(
                f"vjp: parameter {position} is not a tensor that tracks gradients.",
                fix="pass a list of parameters, without those that are frozen.",
            )
    sources = trees.flatten(arguments if parameters is None else (*arguments, parameters))
    with override(grad_enabled=True):
        outputs, output_tree = trees.flatten(function(*arguments))
        outputs = [alias(y) if isinstance(y, Tensor) else y for y in outputs]
    results = outputs
    if not (context.grad_enabled and leaves_of(outputs)):
        results = [_untracked(y) if isinstance(y, Tensor) else y for y in outputs]
    return trees.unflatten(output_tree, results), _pullback(outputs, output_tree, *sources)
