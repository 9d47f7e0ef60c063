"""Ops and blocks: the plain data of which programs are made."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lodflow_core.errors import Site
from lodflow_core.ir.registry import Kind, OpDef
from lodflow_core.ir.values import Value

# Spaced so that an op's serial plus the index of an output identifies that output.
_serials = itertools.count(0, 1 << 24)


class Op:
    """One application of an op: in a block, or on the tape of eager code.

    An input that is not a `Value` is a literal: a number, a LoD, a string or None.
    """

    __slots__ = (
        "attrs",
        "definition",
        "differentiable",
        "inputs",
        "origin",
        "outputs",
        "serial",
        "site",
        "versions",
    )

    def __init__(
        self,
        definition: OpDef,
        inputs: Sequence[Any],
        attrs: dict[str, Any],
        outputs: Sequence[Any],
        site: Site | None,
        differentiable: bool = True,
    ) -> None:
        self.definition = definition
        self.inputs = tuple(inputs)
        self.attrs = attrs
        self.outputs = tuple(outputs)
        self.site = site
        self.differentiable = differentiable  # False if it was built under no_grad
        self.serial = next(_serials)
        self.versions: Sequence[tuple[Any, int]] = ()  # of the variables an eager op read
        self.origin: Any = None  # set if a recipe recorded it

    def blocks(self) -> Iterator[Block]:
        """The sub-blocks among its attributes."""
        return (attr for attr in self.attrs.values() if isinstance(attr, Block))

    def reads(self) -> Iterator[Value]:
        """The values it needs: its inputs, and the symbols in its outputs' types."""
        for value in self.inputs:
            if isinstance(value, Value):
                yield value
        for output in self.outputs:
            yield from output.symbols()


class Cut(Op):
    """A node of the gradient graph that cannot be differentiated, such as a gradient itself.

    It is never part of a block. A gradient for one of its `inputs` that reaches it raises
    `attrs["error"]()`.
    """

    __slots__ = ()

    def __init__(self, sources: Iterable[Value], error: Callable[[], Exception]) -> None:
        super().__init__(_CUT, tuple(sources), {"error": error}, (None,), None)


_CUT = OpDef("cut", Kind.RUNTIME, Cut)


class Block:
    """A function: ops over values that are assigned once.

    It is called with values for `params` and then for `captured`, the outer values that it uses.
    The op that owns a sub-block lists the captured values last among its own inputs.
    """

    __slots__ = ("captured", "ops", "params", "results")

    def __init__(
        self, params: Iterable[Any] = (), ops: Iterable[Op] = (), results: Iterable[Any] = ()
    ) -> None:
        self.params: list[Any] = list(params)
        self.captured: list[Any] = []
        self.ops: list[Op] = list(ops)
        self.results: list[Any] = list(results)

    @property
    def inputs(self) -> list[Any]:
        """All that it is called with: `params`, then `captured`."""
        return [*self.params, *self.captured]

    def outer_values(self) -> list[Value]:
        """What the block uses but does not define, together with the symbols in their types."""
        defined = {*self.params, *(output for op in self.ops for output in op.outputs)}
        used = [symbol for param in self.params for symbol in param.symbols()]
        used += [value for op in self.ops for value in op.reads()]
        used += [result for result in self.results if isinstance(result, Value)]
        found = dict.fromkeys(part for value in used for part in (*value.symbols(), value))
        return [value for value in found if value not in defined]
