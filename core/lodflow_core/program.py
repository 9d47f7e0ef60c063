"""Program: named inputs, the state that is read and written, and a block of ops between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow_core import dtypes
from lodflow_core.base.arguments import whole_number
from lodflow_core.base.thread_state import current_site
from lodflow_core.debug.display import show_program
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import ArgumentError, Site, api
from lodflow_core.execution.runner import Runner
from lodflow_core.lod import MAX_DEPTH
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import abstract
from lodflow_core.tracing.builder import BlockBuilder


class Input:
    """A program's input.

    `tensor` stands for it in the program, and `spec` is its abstract value. `flat_args` are the
    block's params for it: its symbolic sizes and LoD, then `tensor`.
    """

    def __init__(self, name: str, spec: Tensor, site: Site | None) -> None:
        (self.tensor,), self.flat_args = abstract.instantiate([spec])
        self.tensor.name, self.spec, self.site = name, spec, site


class Program:
    """Ops recorded once, to run on any backend and for any lengths.

    Inside `with program:`, ops are added to it instead of run. `Executor.run` runs it. Variables
    that it uses are its state. `str(program)` lists it.

    >>> with Program() as program:
    ...     doubled = program.input("words", [None, 8], lod_depth=1) * 2
    >>> program.input_names, doubled.shape
    (['words'], (?, 8))
    """

    def __init__(self) -> None:
        # Front ends build on these two and on `declare`.
        self.builder = BlockBuilder()
        self.inputs: dict[str, Input] = {}
        self._runners: dict[Any, Runner] = {}

    def __enter__(self) -> Program:
        self.builder.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        closers = self.builder.trace.closers
        try:
            while closers:
                closers.pop(next(iter(closers)))()
        finally:
            self.builder.__exit__()
            self._runners.clear()

    @api
    def input(
        self,
        name: str,
        shape: Sequence[int | None],
        dtype: DTypeLike = "float32",
        lod_depth: int = 0,
    ) -> Tensor:
        """Declare an input. None (or -1) in `shape` is a size that may vary.

        With a `lod_depth`, `shape` is that of the packed rows, so it starts with None.
        """
        if not isinstance(name, str) or name in self.inputs:
            raise ArgumentError(
                f"Program.input: the name {name!r} is taken, or is not a string.",
                fix="give each input a name of its own.",
            )
        if not isinstance(shape, Sequence):
            raise ArgumentError(
                f"Program.input: the shape is {shape!r}.", fix="give a list: [None, 8]."
            )
        sizes = [
            None if size in (None, -1) else whole_number("input", "a size", size) for size in shape
        ]
        if whole_number("input", "lod_depth", lod_depth) > MAX_DEPTH or (
            lod_depth and sizes[:1] != [None]
        ):
            raise ArgumentError(
                f"Program.input: {name!r} cannot be {list(shape)} with lod_depth={lod_depth}.",
                fix=f"start the shape with None, for the rows; use at most {MAX_DEPTH} levels.",
            )
        return self.declare(
            name, abstract.abstract_tensor(dtypes.as_dtype(dtype), sizes, lod_depth)
        )

    def declare(self, name: str, spec: Tensor) -> Tensor:
        """`input` for front ends: `spec` is an abstract tensor, and nothing is checked."""
        declared = self.inputs[name] = Input(name, spec, current_site())
        self.builder.add_params(declared.flat_args)
        return declared.tensor

    @property
    def input_names(self) -> list[str]:
        """The names of the inputs, in the order of their declaration."""
        return list(self.inputs)

    def __str__(self) -> str:
        inputs = {name: each.tensor for name, each in self.inputs.items()}
        return show_program(
            self.builder.block, inputs, self.builder.trace.reads, self.builder.writes
        )

    def __repr__(self) -> str:
        return f"<Program of {len(self.builder.block.ops)} ops with the inputs {self.input_names}>"
