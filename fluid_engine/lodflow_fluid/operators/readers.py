"""The ops through which a started reader feeds a program."""

from __future__ import annotations

from typing import Any

from lodflow_core.errors import FeedError
from lodflow_fluid.op_table import host_operator


@host_operator("read")
def _read(op: Any, scope: Any) -> dict[str, Any]:
    source, names = getattr(op.input_var("Reader"), "source", None), op.outputs["Out"]
    if source is None:
        raise FeedError(
            "The program reads from a reader that was not made in this process.",
            fix=f"feed its outputs instead: {', '.join(map(repr, names))}.",
        )
    return dict(zip(names, source.read(), strict=True))


@host_operator("create_py_reader")
@host_operator("create_double_buffer_reader")
def _create_reader(op: Any, scope: Any) -> None:
    """These occur in programs that Fluid saved. Here a reader needs no op to set it up."""
