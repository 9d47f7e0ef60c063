"""What the layers that own a sub-block share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from lodflow.fluid._arguments import require_variable
from lodflow_core.errors import (
    DTypeError,
    ShapeError,
    TraceError,
    UnsupportedError,
    api,
    user_site,
)
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.default_programs import default_main_program, in_dygraph_mode
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarType

Complete = Callable[[Block, Block], Any]


class sub_block:
    """Adds layers to a new block; `complete(parent, block)` then appends the op that owns it."""

    def __init__(self, op_name: str, complete: Complete) -> None:
        if in_dygraph_mode():
            raise UnsupportedError(
                f"{op_name} works only in a static program.", fix="use Python's own `if` and `for`."
            )
        self._complete, self._site = complete, user_site()

    def __enter__(self) -> None:
        self._program = default_main_program()
        self._parent = self._program.current_block()
        self._block = self._program._create_block()

    @api
    def __exit__(self, kind: Any, *exception: object) -> None:
        self._program.current_block_idx = self._parent.idx
        if kind is None:
            self._complete(self._parent, self._block).site = self._site


class _Entered:
    def __init__(self, manager: Any) -> None:
        self._manager = manager

    @api
    def __enter__(self) -> Any:
        return self._manager.__enter__()

    @api
    def __exit__(self, *exception: Any) -> Any:
        return self._manager.__exit__(*exception)


def users_block(function: Callable[..., Iterator[Any]]) -> Callable[..., Any]:
    """`contextmanager`, where an error on entering or leaving shows the user's frames only."""
    manager = contextmanager(function)
    return wraps(function)(lambda *args, **kwargs: _Entered(manager(*args, **kwargs)))


@contextmanager
def in_block(block: Block) -> Iterator[None]:
    """Add layers to `block`, though another is being built."""
    old, block.program.current_block_idx = block.program.current_block_idx, block.idx
    try:
        yield
    finally:
        block.program.current_block_idx = old


def step_scopes(parent: Block) -> Variable:
    """The output in which Fluid keeps what a block's gradient needs. Saved models list it."""
    return parent.create_var(type=VarType.STEP_SCOPES)


def append_conditional(parent: Block, block: Block, condition: Variable, is_scalar: bool) -> Any:
    return parent.append_op(
        type="conditional_block",
        inputs={"Cond": condition, "Input": list(dataflow.outer_reads(block))},
        outputs={"Out": list(dataflow.outer_writes(block)), "Scope": step_scopes(parent)},
        attrs={"sub_block": block, "is_scalar_condition": is_scalar},
    )


def require_condition(op_name: str, value: Any, is_scalar: bool = True) -> Variable:
    if require_variable(op_name, "the condition", value).dtype != VarType.BOOL:
        raise DTypeError(
            f"{op_name}: the condition {value.name!r} is {value.dtype}, not bool.",
            fix="make it with a comparison, such as layers.less_than.",
        )
    if is_scalar and any(size > 1 for size in value.shape):
        raise ShapeError(
            f"{op_name}: the condition {value.name!r} has the shape {tuple(value.shape)}, but it "
            "must be one truth value.",
            fix="reduce it with layers.reduce_all or layers.reduce_any.",
        )
    return value


def require_inside(is_inside: bool, call: str, block: str) -> None:
    if not is_inside:
        raise TraceError(f"{call} was called outside its block.", fix=f"call it under `{block}`.")
