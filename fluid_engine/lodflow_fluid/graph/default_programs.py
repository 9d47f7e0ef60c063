"""The default programs, to which layers add their ops."""

from __future__ import annotations

from typing import Any

from lodflow_core.errors import ArgumentTypeError, api
from lodflow_fluid.graph.context import building, switched
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import GRAD_SUFFIX


def grad_var_name(var_name: str) -> str:
    return var_name + GRAD_SUFFIX


def default_main_program() -> Program:
    """The program to which layers add their ops."""
    return building.main


def default_startup_program() -> Program:
    """The program to which layers add the initialisation of their parameters."""
    return building.startup


def require_program(op_name: str, program: Any) -> Program:
    if not isinstance(program, Program):
        raise ArgumentTypeError(
            f"{op_name}: {program!r:.60} is not a Program.",
            fix="give fluid.Program() or fluid.default_main_program(), with the brackets.",
        )
    return program


@api
def program_guard(main_program: Program, startup_program: Program | None = None) -> Any:
    """Add layers to these programs inside a `with` block."""
    programs = {"main": require_program("program_guard", main_program)}
    if startup_program is not None:
        programs["startup"] = require_program("program_guard", startup_program)
        main_program._startup = startup_program
    return switched(building, **programs)


def in_dygraph_mode() -> bool:
    """Whether layers run at once instead of building a program."""
    return building.tracer is not None
