"""The global state of graph building: the default programs, and dygraph's tracer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lodflow_fluid.guards import guard_function

if TYPE_CHECKING:
    from lodflow_fluid.graph.program import Program


class _Building:
    main: Program
    startup: Program

    def __init__(self) -> None:
        self.tracer: Any = None
        self.name_scope, self.device = "/", ""
        self.name_scope_uses: Counter[str] = Counter()


building = _Building()


@guard_function
def switched(owner: Any, **fields: Any) -> Iterator[None]:
    """Set attributes of `owner` inside a `with` block."""
    old = {name: getattr(owner, name) for name in fields}
    try:
        for name, value in fields.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in old.items():
            setattr(owner, name, value)
