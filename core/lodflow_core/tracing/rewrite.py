"""Adding the ops of one block to another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow_core.base.thread_state import context, override
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import Kind
from lodflow_core.ir.values import Symbol, SymbolicLoD, Value
from lodflow_core.tracing.builder import as_tuple, call_host


def _mention_order(value: Value) -> int:
    """A sort key that puts each value after the symbols in its type: sizes, LoDs, the rest."""
    return 1 if isinstance(value, SymbolicLoD) else 0 if isinstance(value, Symbol) else 2


class Renaming(dict[Value, Any]):
    """Maps one block's values to another's. Literals and unknown values map to themselves."""

    def __call__(self, value: Any) -> Any:
        return self.get(value, value) if isinstance(value, Value) else value

    def clone(self, values: Sequence[Any]) -> list[Any]:
        """Make and map new values of the same types. These types may mention each other."""
        for value in sorted(values, key=_mention_order):
            self[value] = value.clone(self)
        return [self[value] for value in values]


Rewrite = Callable[[Op, list[Any], list[Any]], Sequence[Any] | None]


def replay(block: Block, arguments: Sequence[Any], rewrite: Rewrite | None = None) -> list[Any]:
    """Add `block`'s ops to the current builder, and return its results there.

    `rewrite(op, inputs, unbound outputs)` may build something else and return its outputs.
    """
    builder = context.builder
    assert builder is not None
    names = Renaming(zip(block.inputs, arguments, strict=True))
    for op in block.ops:
        inputs = [names(value) for value in op.inputs]
        with override(site=op.site, grad_enabled=context.grad_enabled and op.differentiable):
            outputs: Sequence[Any] | None
            if op.definition.kind is Kind.HOST:
                result = call_host(op.definition, inputs)
                outputs = (result,) if len(op.outputs) == 1 else as_tuple(result)
            else:
                fresh = names.clone(op.outputs)
                outputs = rewrite(op, inputs, fresh) if rewrite else None
                if outputs is None:
                    outputs = builder.append(op.definition, inputs, op.attrs, fresh).outputs
        names.update(zip(op.outputs, outputs, strict=True))
    return [names(result) for result in block.results]
