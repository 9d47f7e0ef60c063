"""`append_backward` and `gradients`: one marker op, and a `NAME@GRAD` variable for each source."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    GradientError,
    UnsupportedError,
    api,
)
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.operator import Operator, as_list
from lodflow_fluid.graph.variable import Variable, name_of
from lodflow_fluid.var_types import FLOAT_TYPES, OpRole, VarType

__all__ = ["append_backward", "gradients"]

_LOOKUPS = ("lookup_table", "lookup_table_v2")


def _variables(op_name: str, given: Any) -> list[Variable]:
    if in_dygraph_mode():
        raise GradientError(
            f"{op_name} belongs to static programs.", fix="in dygraph, call loss.backward()."
        )
    for each in as_list(given):
        if not isinstance(each, Variable):
            raise ArgumentTypeError(
                f"{op_name} takes variables, not a {type(each).__name__}.",
                fix="pass what a layer returned, not a fetched value.",
            )
    return as_list(given)


def _names(op_name: str, given: Any) -> list[str]:
    if isinstance(given, str | Variable) or not isinstance(given, Iterable | None):
        raise ArgumentTypeError(
            f"{op_name} is a {type(given).__name__}.", fix="give a list of variables or names."
        )
    return [name_of(f"An item of {op_name}", each) for each in given or ()]


def _earlier_ops(block: Block | None) -> Iterator[Operator]:
    """The ops that run before one that is appended to `block`, the latest first."""
    while block is not None:
        yield from reversed(block.ops)
        block = block.parent


def _reached(block: Block, targets: Sequence[Variable], stopped: set[str]) -> dataflow.Variables:
    """The variables to which a gradient can flow from `targets`."""

    def passes(variable: Variable) -> bool:
        is_float = variable.dtype in FLOAT_TYPES or variable.type == VarType.LOD_TENSOR_ARRAY
        return is_float and variable.name not in stopped

    reached = dict.fromkeys(filter(passes, targets))
    for op in _earlier_ops(block):
        if not op.has_role(OpRole.Optimize) and any(
            each in reached for each in dataflow.writes(op)
        ):
            if op.type == dataflow.BACKWARD:
                raise UnsupportedError(
                    "lodflow does not provide gradients of gradients.",
                    f"The first gradient was taken at {op.site}" if op.site else "",
                    fix="set stop_gradient = True on that gradient to use it as a constant.",
                )
            reached |= dict.fromkeys(filter(passes, dataflow.reads(op)))
    return reached


def _sparse_tables(block: Block) -> set[str]:
    """The tables that only sparse lookups use."""
    sparse, others = set(), set()
    for op in dataflow.nested(list(_earlier_ops(block))):
        if op.type in _LOOKUPS and op.attrs.get("is_sparse"):
            sparse.update(op.input("W"))
        elif not any(op.sub_blocks()) and not op.has_role(OpRole.Optimize | OpRole.Backward):
            others.update(op.input_arg_names)
    return sparse - others


def _append_marker(
    targets: list[Variable], seeds: Sequence[Variable | None], no_grad_set: Any
) -> dict[Variable, Variable]:
    """Returns each source's gradient."""
    program = targets[0].block.program
    block = program.current_block()
    stopped = {each.name for each in program.list_vars() if each.stop_gradient}
    stopped.update(_names("no_grad_set", no_grad_set))
    # A target is where the gradient starts, whatever its flag says.
    stopped -= {each.name for each in targets}
    sparse, found = _sparse_tables(block), {}
    for source in _reached(block, targets, stopped):
        if source.type == VarType.LOD_TENSOR:
            name = source.grad_name
            while block._find_var_recursive(name) is not None:
                name = f"grad/{name}"
            found[source] = gradient = block.create_var(
                name=name,
                shape=source._shape,
                dtype=source.dtype,
                lod_level=source.lod_level,
                type=VarType.SELECTED_ROWS if source.name in sparse else VarType.LOD_TENSOR,
            )
            gradient._trust = source._trust
    seeded = [at for at, seed in enumerate(seeds) if seed is not None]
    block.append_op(
        type=dataflow.BACKWARD,
        inputs={
            "Targets": targets,
            "TargetGradients": [seeds[at] for at in seeded],
            "X": list(found),
        },
        outputs={"Out": list(found.values())},
        attrs={"seeded": seeded, "no_grad_names": sorted(stopped), "op_role": OpRole.Backward},
    )
    program._appending_grad_times += 1
    return found


@api
def append_backward(
    loss: Variable,
    parameter_list: Any = None,
    no_grad_set: Any = None,
    callbacks: Any = None,
    checkpoints: Any = None,
) -> list[tuple[Variable, Variable]]:
    """Add the gradients of `loss` [1], and return `(parameter, gradient)` pairs.

    Every variable on the way gets a `NAME@GRAD` that can be fetched. Each callback is called once,
    with the block and a dict from gradient names to variable names. `checkpoints` is a hint about
    memory, without effect.
    """
    (loss,) = _variables("append_backward", [loss])
    if any(size > 1 for size in loss.shape) and loss._trust:
        raise GradientError(
            f"The loss {loss.name!r} has the shape {loss.shape}, but it must be one number.",
            fix="reduce it with layers.mean or layers.reduce_sum.",
        )
    home = loss.block.program.global_block()
    if parameter_list is None:
        parameters: list[Variable] = [each for each in home.all_parameters() if each.trainable]
    else:
        parameters = [home.var(name) for name in _names("parameter_list", parameter_list)]
    if loss.op is not None:
        loss.op._set_attr("op_role", loss.op.attr("op_role") | OpRole.Loss)
    found = _append_marker([loss], [None], no_grad_set)
    for callback in as_list(callbacks):
        names = {gradient.name: source.name for source, gradient in found.items()}
        callback(block=home.program.current_block(), context=names)
    return [(each, found[each]) for each in parameters if each in found]


@api
def gradients(
    targets: Any, inputs: Any, target_gradients: Any = None, no_grad_set: Any = None
) -> list[Variable | None]:
    """The gradient of the sum of `targets` at each of `inputs`; None where none arrives.

    `target_gradients` weigh the targets' elements; None stands for ones.
    """
    targets, inputs = _variables("gradients", targets), _variables("gradients", inputs)
    seeds = [None] * len(targets) if target_gradients is None else as_list(target_gradients)
    if not targets or len(seeds) != len(targets):
        raise ArgumentError(
            f"gradients: there are {len(targets)} targets and {len(seeds)} target_gradients.",
            fix="give at least one target, and a gradient or None for each.",
        )
    if any(each.block.program is not targets[0].block.program for each in (*targets, *inputs)):
        raise ArgumentError(
            "gradients: the variables are from different programs.",
            fix="build them under one program_guard.",
        )
    found = _append_marker(targets, seeds, no_grad_set)
    return [found.get(each) for each in inputs]


@api
def calc_gradient(
    targets: Any, inputs: Any, target_gradients: Any = None, no_grad_set: Any = None
) -> Any:
    """As `gradients`, but one input gives its gradient without a list."""
    found = gradients(targets, inputs, target_gradients, no_grad_set)
    return found[0] if len(found) == 1 else found
