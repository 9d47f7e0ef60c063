"""What all of saving and loading shares: choosing variables, and their values in a scope."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lodflow.fluid.compiler import CompiledProgram
from lodflow.fluid.executor import Executor
from lodflow_core.base import listed, nearest, shorten, uninterrupted
from lodflow_core.errors import ArgumentError, ArgumentTypeError, CheckpointError, api
from lodflow_fluid.formats import models
from lodflow_fluid.formats.programs import VariableRecord
from lodflow_fluid.formats.tensors import StoredTensor
from lodflow_fluid.graph import serialization
from lodflow_fluid.graph.default_programs import default_main_program
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Parameter, Variable
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.scope import Scope, global_scope
from lodflow_fluid.var_types import VarType

_TENSOR_KINDS = (VarType.LOD_TENSOR, VarType.SELECTED_ROWS)
_PLUMBING = (VarType.FEED_MINIBATCH, VarType.FETCH_LIST, VarType.READER)


def is_parameter(var: Variable) -> bool:
    return isinstance(var, Parameter)


def is_persistable(var: Variable) -> bool:
    """Whether the variable keeps a value between runs. Feed lists and readers do not count."""
    return bool(var.persistable) and var.type not in _PLUMBING


def is_belong_to_optimizer(var: Variable) -> bool:
    """Whether `fluid.save` puts the variable in the `.pdopt` file."""
    return is_persistable(var) and not is_parameter(var) and not var.need_check_feed


def as_program(op_name: str, program: Any) -> Program:
    if program is None:
        return default_main_program()
    if isinstance(program, CompiledProgram):
        program = program._program
    if not isinstance(program, Program):
        raise ArgumentTypeError(
            f"{op_name} needs a Program, not {shorten(program)}.",
            fix=f"check the order of the arguments to {op_name}.",
        )
    return program


def check_executor(op_name: str, executor: Any) -> None:
    """Check the argument's type. The executor is not used: files are read and written directly."""
    if executor is not None and not callable(getattr(executor, "run", None)):
        raise ArgumentTypeError(
            f"{op_name}: the executor is {shorten(executor)}.",
            fix=f"check the order of the arguments to {op_name}.",
        )


@api
def get_program_parameter(program: Program) -> list[Variable]:
    return list(filter(is_parameter, as_program("get_program_parameter", program).list_vars()))


@api
def get_program_persistable_vars(program: Program) -> list[Variable]:
    variables = as_program("get_program_persistable_vars", program).list_vars()
    return list(filter(is_persistable, variables))


def tensor_variables(variables: Iterable[Variable]) -> list[Variable]:
    """Those that a file can hold, each name once."""
    found: dict[str, Variable] = {}
    for variable in variables:
        if variable.type in _TENSOR_KINDS:
            found.setdefault(variable.name, variable)
    return list(found.values())


def as_variables(label: str, given: Any, program: Program) -> list[Variable]:
    """Read a variable, a name in `program`, or any number of them."""
    single = isinstance(given, Variable | str) or not isinstance(given, Iterable)
    items = [given] if single else list(given)
    known = program.global_block().vars
    for item in items:
        if not isinstance(item, Variable | str):
            raise ArgumentTypeError(
                f"{label} holds {shorten(item)}, which is not a variable.",
                fix="pass a list of variables, or of their names.",
            )
        if isinstance(item, str) and item not in known:
            raise ArgumentError(
                f"{label}: the program has no variable {shorten(item)}.",
                nearest(item, known),
                fix="pass the program that the variable was made in, as main_program.",
            )
    return [known[item] if isinstance(item, str) else item for item in items]


def expectations(variables: Sequence[Variable]) -> list[VariableRecord]:
    """What the saved values of `variables` must look like."""
    owners = {id(x.block.program): x.block.program for x in variables if not is_parameter(x)}
    blocks = [block for program in owners.values() for block in program.blocks]
    ops = [serialization.op_record(op) for block in blocks for op in block.ops]
    declared = [serialization.variable_record(variable) for variable in variables]
    relaxed = models.expectations(declared, ops)
    rows = zip(variables, declared, relaxed, strict=True)
    return [strict if is_parameter(variable) else loose for variable, strict, loose in rows]


def _holder(name: str) -> LoDTensor:
    found = global_scope().find_var(name)
    return LoDTensor() if found is None else found.get_tensor()


def has_value(name: str) -> bool:
    return _holder(name)._is_initialized()


def current_values(op_name: str, names: Sequence[str]) -> dict[str, StoredTensor]:
    """Copy the variables out of the current scope."""
    if unset := [name for name in names if not has_value(name)]:
        raise CheckpointError(
            f"{op_name}: the current scope has no value for {listed(unset, 4)}.",
            "Nothing was written.",
            fix="run the startup program, or load the weights, before saving and in the same "
            "scope; and save only persistable variables.",
        )
    tensors, scope = {name: _holder(name) for name in names}, global_scope()
    scope._loaded = {loaded for loaded in scope._loaded if loaded.isdisjoint(names)}
    return {name: StoredTensor(np.array(tensor), tensor.lod()) for name, tensor in tensors.items()}


def set_values(
    tensors: Mapping[str, StoredTensor], scope: Scope | None = None, is_model: bool = False
) -> None:
    """Put tensors that have all been read and checked into a scope."""
    scope = global_scope() if scope is None else scope
    with uninterrupted():
        for name, stored in tensors.items():
            tensor = (scope.find_var(name) or scope.var(name)).get_tensor()
            tensor.set(stored.array)
            tensor.set_lod(stored.offsets)
    scope._loaded.add(frozenset(tensors))
    if not is_model:  # weights alone are meant for the programs that have their names
        scope._overwritten = {k: x for k, x in scope._overwritten.items() if x.name not in tensors}


@api
def get_parameter_value(para: Variable, executor: Executor | None) -> np.ndarray:
    """A copy of a parameter's value in the current scope."""
    check_executor("get_parameter_value", executor)
    (variable,) = as_variables("get_parameter_value", para, default_main_program())
    return current_values("get_parameter_value", [variable.name])[variable.name].array


@api
def get_parameter_value_by_name(
    name: str, executor: Executor | None, program: Program | None = None
) -> np.ndarray:
    op_name = "get_parameter_value_by_name"
    return get_parameter_value(
        as_variables(op_name, name, as_program(op_name, program))[0], executor
    )
