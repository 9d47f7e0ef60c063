"""`While` and `while_loop`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers import tensor
from lodflow.fluid.layers.control_flow import _blocks
from lodflow_core.base import require_callable, trees
from lodflow_core.control import matching_leaves
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarType

__all__ = ["While", "while_loop"]


def append_while(parent: Block, block: Block, condition: Variable, is_test: bool) -> Any:
    written = dataflow.outer_writes(block)
    if condition not in written:
        raise ArgumentError(
            f"While: nothing in the block changes the condition {condition.name!r}, so the loop "
            "would never end.",
            fix="update it in place, as in layers.less_than(i, limit, cond=condition).",
        )
    return parent.append_op(
        type="while",
        inputs={"X": list(dataflow.outer_reads(block)), "Condition": condition},
        outputs={"Out": list(written), "StepScopes": _blocks.step_scopes(parent)},
        attrs={"sub_block": block, "is_test": is_test},
    )


class While:
    """Repeats the layers under `with loop.block():` while `cond`, a bool [1], holds.

    The block passes values on by writing to variables that were made before it.
    """

    @api
    def __init__(self, cond: Variable, is_test: bool = False, name: str | None = None) -> None:
        self.helper = LayerHelper("while", name=name)
        self.cond_var, self.is_test = _blocks.require_condition("While", cond), is_test

    @api
    def block(self) -> Any:
        return _blocks.sub_block(
            "While", lambda parent, block: append_while(parent, block, self.cond_var, self.is_test)
        )


def _next_values(tree: trees.Tree, result: Any) -> list[Any]:
    listed = list(result) if isinstance(result, list | tuple) else [result]
    fix = "return one value for each of loop_vars, nested as they are."
    return matching_leaves("while_loop", "the body's result", tree, listed, fix)


def _next_eager_values(old: Any, result: Any) -> Any:
    """Only their number must stay: a tensor array is a list in dygraph, and it grows."""
    listed = list(result) if isinstance(result, list | tuple) else [result]
    if len(listed) != len(old):
        _next_values(trees.flatten(old)[1], listed)  # raises, and shows both structures
    return tuple(listed) if isinstance(old, tuple) else listed


def _assign_all(sources: list[Any], targets: list[Variable]) -> None:
    """Assign all loop variables in parallel, since one's new value may be another of them."""
    places = {target: at for at, target in enumerate(targets)}
    for at, source in enumerate(sources):
        if isinstance(source, Variable) and places.get(source, at) < at:
            sources[at] = tensor.assign(source)
    for source, target in zip(sources, targets, strict=True):
        if isinstance(source, int | float):
            source = tensor.fill_constant([1], target.dtype, source)
        if source is not target or target.type != VarType.LOD_TENSOR_ARRAY:
            tensor.assign(source, target)


@api
def while_loop(
    cond: Callable[..., Variable],
    body: Callable[..., Any],
    loop_vars: Any,
    is_test: bool = False,
    name: str | None = None,
) -> Any:
    """Repeat `loop_vars = body(*loop_vars)` while `cond(*loop_vars)`, and return them.

    In a static program the variables in `loop_vars` are themselves overwritten, as in Fluid.
    """
    require_callable("while_loop", cond=cond, body=body)
    if not isinstance(loop_vars, list | tuple) or not loop_vars:
        raise ArgumentTypeError(
            "while_loop: loop_vars is not a list with something in it.", fix="give [i, total]."
        )
    LayerHelper("while_loop", name=name)
    leaves, tree = trees.flatten(loop_vars)
    going = _blocks.require_condition("while_loop", cond(*loop_vars))
    if in_dygraph_mode():
        while going.numpy().item():
            loop_vars = _next_eager_values(loop_vars, body(*loop_vars))
            going = cond(*loop_vars)
        return loop_vars
    targets = [_blocks.require_variable("while_loop", "a loop variable", x) for x in leaves]
    with While(going, is_test, name).block():
        # The body gets containers of its own, as it may change them.
        following = _next_values(tree, body(*trees.unflatten(tree, targets)))
        again = cond(*trees.unflatten(tree, following))
        _assign_all([*following, again], [*targets, going])
    return loop_vars
