"""From a function or a Program to the contents of a file."""

from __future__ import annotations

import contextlib
import inspect
from collections import namedtuple
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lodflow._compile.arguments import LoDArgument, positional_names
from lodflow._compile.compiled import Compiled, widest_trace_for, widest_traces
from lodflow._compile.traced import Traced
from lodflow._programs.contents import Contents, Slot
from lodflow.nn.module import Module, Parameter, members, uncompiled
from lodflow.nn.serving import serving
from lodflow_core.base import trees
from lodflow_core.errors import ArgumentError, ArgumentTypeError
from lodflow_core.execution import pruned
from lodflow_core.ir import Block, SymbolicLoD, Value
from lodflow_core.lod import LoD
from lodflow_core.primitives import random_state
from lodflow_core.program import Program
from lodflow_core.tensor import Variable


def _plain_tree(tree: trees.Tree) -> trees.Tree:
    """`tree` without the user's classes: a dataclass becomes a named tuple."""
    if not isinstance(tree, tuple):
        return tree
    kind, keys, children = tree
    fields = getattr(kind, "_fields", None if kind is dict else keys)
    if fields is not None:
        kind, keys = namedtuple("Fields", fields, rename=True), None
    elif keys is None:
        kind = tuple if issubclass(kind, tuple) else list
    return kind, keys, tuple(map(_plain_tree, children))


def _models_of(function: Any) -> Iterator[tuple[str, Any]]:
    """The modules and variables that a function refers to, by the names that it uses for them."""
    function = uncompiled(function)
    owner = getattr(function, "__self__", function)
    if isinstance(owner, Module):
        yield "", owner
    elif isinstance(getattr(owner, "weights", None), dict):  # a program that was loaded
        yield from owner.weights.items()
    with contextlib.suppress(TypeError, ValueError):
        found = inspect.getclosurevars(function)
        yield from sorted({**found.globals, **found.nonlocals}.items())


def _named(variables: Sequence[Variable], function: Any) -> dict[Variable, str]:
    known: dict[Variable, str] = {}
    for prefix, model in _models_of(function):
        if isinstance(model, Variable):
            known.setdefault(model, prefix)
        elif isinstance(model := uncompiled(model), Module):
            for name, member in members(model):
                if isinstance(member, Variable):
                    known.setdefault(member, f"{prefix}.{name}" if prefix else name)
    names, taken = {}, {random_state.STATE.name}
    for at, variable in enumerate(variables):
        name = known.get(variable) or variable.name or f"state#{at}"
        while name in taken and variable is not random_state.STATE:
            name = f"{name}#{at}"
        names[variable] = name
        taken.add(name)
    return names


def _contents(
    program: Program, arguments: dict[str, Any], results: list[Any], tree: trees.Tree, function: Any
) -> Contents:
    builder, inputs = program.builder, list(program.inputs.values())
    values = [x for x in results if isinstance(x, Value)]
    slots = map(Slot, range(len(values)))
    returned = [next(slots) if isinstance(x, Value) else x for x in results]
    parts, reads = [part for each in inputs for part in each.flat_args], builder.trace.reads
    whole = Block([*parts, *reads.values()], builder.block.ops, [*values, *builder.writes.values()])
    block, needed = pruned(whole, whole.params)
    variables = [v for v, x in reads.items() if x in needed or v in builder.writes]
    block.params = [*parts, *(reads[variable] for variable in variables)]
    names = _named(variables, function)
    return Contents(
        arguments,
        trees.unflatten(_plain_tree(tree), returned),
        inputs,
        {name: variable for variable, name in names.items()},
        [names[variable] for variable in builder.writes],
        block,
    )


def _only_trace(function: Any) -> Traced | None:
    """What a compiled function has been called with, if that leaves no doubt."""
    if not isinstance(function, Compiled):
        return None
    traces = widest_traces(function)
    if len(traces) > 1:
        raise ArgumentError(
            f"save_program: the function has been called in {len(traces)} ways, each with a "
            "program of its own.",
            fix="choose one with example arguments: save_program(path, function, *examples).",
        )
    return traces[0] if traces else None


def _require_examples(function: Any, args: Any, kwargs: Any) -> None:
    inner = uncompiled(function)
    try:
        inspect.signature(getattr(inner, "forward", inner)).bind(*args, **kwargs)
    except ValueError:  # it has no signature to look at
        pass
    except TypeError as error:
        raise ArgumentTypeError(
            f"save_program: the function cannot be called with the examples given: {error}.",
            fix="pass one batch, as for a call: save_program(path, function, words).",
        ) from None


def _trains(program: Program) -> bool:
    return any(isinstance(x, Parameter) or x.requires_grad for x in program.builder.writes)


def _for_serving(function: Any, traced: Traced) -> Traced:
    """Trace again, for the same arguments and free sizes, with the modules in evaluation mode."""

    def example(leaf: Any) -> Any:
        if isinstance(leaf, SymbolicLoD):
            return LoDArgument(LoD([[0]] * (leaf.depth or 1)))
        return leaf

    leaves = list(map(example, traced.arguments))
    with serving():
        return Traced(uncompiled(function), leaves, traced.argument_tree, traced.shapes)


def _drops_out(block: Block) -> bool:
    return any(
        op.definition.name == "dropout"
        or op.attrs.get("dropout")
        or any(map(_drops_out, op.blocks()))
        for op in block.ops
    )


def _refuse_training_mode(contents: Contents) -> None:
    """A Program cannot be traced again, as a function is."""
    learns = set(contents.written) - {random_state.STATE.name}
    if _drops_out(contents.block):
        problem = "has dropout on"
    elif learns and any(op.definition.name == "batch_norm" for op in contents.block.ops):
        problem = "normalizes by each batch's own statistics"
    else:
        return
    raise ArgumentError(
        f"save_program: the Program trains nothing, but {problem}.",
        fix="call model.eval() before building the Program, or save the model or a function.",
    )


def from_function(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Contents:
    traced = None if args or kwargs else _only_trace(function)
    if traced is None:
        _require_examples(function, args, kwargs)
        is_compiled = isinstance(function, Compiled)
        compiled = function if is_compiled else Compiled(function)
        traced = widest_trace_for(compiled, args, kwargs)
    if not _trains(traced.program):
        traced = _for_serving(function, traced)
    slots = map(Slot, range(len(traced.program.input_names)))

    def stored(leaf: Any) -> Any:
        if isinstance(leaf, Value) and leaf.block is not None:
            return next(slots)
        leaf = leaf.item() if isinstance(leaf, np.generic) else leaf
        return leaf if type(leaf) in (bool, int, float, str) else ...

    positional, keyword = trees.unflatten(
        _plain_tree(traced.argument_tree), map(stored, traced.arguments)
    )
    names = positional_names(uncompiled(function), len(positional))
    arguments = {**dict(zip(names, positional, strict=True)), **keyword}
    # A module or a function among the arguments has become part of the program.
    arguments = {name: nest for name, nest in arguments.items() if nest is not ...}
    return _contents(traced.program, arguments, traced.results, traced.result_tree, function)


def from_program(program: Program, args: Sequence[Any], kwargs: dict[str, Any]) -> Contents:
    leaves, tree = trees.flatten(args[0] if len(args) == 1 else args or kwargs.get("fetch"))
    is_one_way = not kwargs or (not args and len(kwargs) == 1)
    if not leaves or not is_one_way or not all(isinstance(leaf, Value) for leaf in leaves):
        raise ArgumentTypeError(
            "save_program: a Program is saved with the tensors that it is to return.",
            fix="call save_program(path, program, fetch), with fetch as for Executor.run.",
        )
    with program.builder:
        results = [program.builder.lift(leaf) for leaf in leaves]
    arguments = {name: Slot(at) for at, name in enumerate(program.input_names)}
    contents = _contents(program, arguments, results, tree, None)
    if not _trains(program):
        _refuse_training_mode(contents)
    return _without_unused_inputs(contents)


def _without_unused_inputs(contents: Contents) -> Contents:
    """A Program may have inputs, such as labels, that only other fetches need."""
    block = contents.block
    state = block.params[len(block.params) - len(contents.variables) :]
    needed = pruned(block, state)[1]
    contents.inputs = [x for x in contents.inputs if any(part in needed for part in x.flat_args)]
    contents.arguments = {str(x.tensor.name): Slot(at) for at, x in enumerate(contents.inputs)}
    params = [*(part for each in contents.inputs for part in each.flat_args), *state]
    contents.block = pruned(Block(params, block.ops, block.results), params)[0]
    return contents
