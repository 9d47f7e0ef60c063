"""The ops through which a started reader feeds a program."""

from __future__ import annotations

from typing import Any

from lodflow_core.errors import FeedError
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.op_table import host_operator
from lodflow_fluid.scope import Scope


@host_operator("read")
def _read(op: Operator, scope: Scope) -> dict[str, Any]:
    source, names = getattr(op.input_var("Reader"), "source", None), op.outputs["Out"]
    if source is None:
        raise FeedError(
            "The program reads from a reader that was not made in this process.",
            fix=f"feed its outputs instead: {', '.join(map(repr, names))}.",
        )
    return dict(zip(names, source.read(), strict=True))


@host_operator("create_py_reader")
@host_operator("create_double_buffer_reader")
def _create_reader(op: Operator, scope: Scope) -> None:
    """Do nothing: these occur in programs that Fluid saved, but a reader here needs no set-up."""
