"""Program: named inputs, the state that is read and written, and a block of ops between them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from lodflow_core import display, dtypes, prototypes
from lodflow_core.backend import Backend, Device
from lodflow_core.context import current_site, override
from lodflow_core.control import TensorArray
from lodflow_core.errors import ArgumentError, FeedError, Site, api
from lodflow_core.execution.lowering import pruned
from lodflow_core.execution.plans import Plan
from lodflow_core.lod import MAX_DEPTH
from lodflow_core.ops.inputs import whole_number
from lodflow_core.program import Block
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import Scope


class Input:
    """A program's input: the tensor that stands for it, and the host values that come with it."""

    def __init__(self, name: str, known: Tensor, site: Site | None) -> None:
        (self.tensor,), self.parts = prototypes.instantiate([known])
        self.tensor.name, self.known, self.site = name, known, site


class Program:
    """Ops recorded once, to run on any backend and for any lengths.

    Inside `with program:`, ops are added to it instead of run. `Executor.run` runs it. Variables
    that it uses are its state. `str(program)` lists it.
    """

    def __init__(self) -> None:
        self._scope = Scope()
        self._inputs: dict[str, Input] = {}
        self._runners: dict[Any, Runner] = {}

    def __enter__(self) -> Program:
        self._scope.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        closers = self._scope.trace.closers
        try:
            while closers:
                closers.pop(next(iter(closers)))()
        finally:
            self._scope.__exit__()
            self._runners.clear()

    @api
    def input(
        self, name: str, shape: Sequence[int | None], dtype: Any = "float32", lod_depth: int = 0
    ) -> Tensor:
        """Declare an input. None (or -1) in `shape` is a size that may vary.

        With a `lod_depth`, `shape` is that of the packed rows, so it starts with None.
        """
        if not isinstance(name, str) or name in self._inputs:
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
        return self._declare(
            name, prototypes.tensor_prototype(dtypes.as_dtype(dtype), sizes, lod_depth)
        )

    def _declare(self, name: str, known: Tensor) -> Tensor:
        declared = self._inputs[name] = Input(name, known, current_site())
        self._scope.add_params(declared.parts)
        return declared.tensor

    @property
    def input_names(self) -> list[str]:
        return list(self._inputs)

    def __str__(self) -> str:
        inputs = {name: each.tensor for name, each in self._inputs.items()}
        return display.show_program(
            self._scope.block, inputs, self._scope.trace.reads, self._scope.writes
        )

    def __repr__(self) -> str:
        return f"<Program of {len(self._scope.block.ops)} ops with the inputs {self.input_names}>"


class Runner:
    """A program pruned to some fetches and planned for one backend."""

    def __init__(
        self, program: Program, fed: Collection[str], fetches: Sequence[Any], backend: Backend
    ) -> None:
        scope, self._asked = program._scope, fetches  # the executor finds runners by their ids
        with override(scope=None, pending=None, grad_enabled=True), scope:
            self.fetches = [scope.lift(value) for value in fetches]
        results = [
            part for x in self.fetches for part in ((x, x.lod) if isinstance(x, Tensor) else (x,))
        ]
        whole = Block(scope.block.params, scope.block.ops, [*results, *scope.writes.values()])
        reads = scope.trace.reads
        self.inputs = [program._inputs[name] for name in fed]
        parts = [part for each in self.inputs for part in each.parts]
        self.block, needed = pruned(whole, [*parts, *reads.values()])
        missing = [
            each
            for name, each in program._inputs.items()
            if name not in fed and any(part in needed for part in each.parts)
        ]
        if missing:
            names = ", ".join(repr(each.tensor.name) for each in missing)
            raise FeedError(
                f"The input{'s' if missing[1:] else ''} {names} {'were' if missing[1:] else 'was'} "
                "not fed, but what is fetched or updated cannot be computed without.",
                f"{missing[0].tensor.name!r} was declared at {missing[0].site}",
                fix=f"add {names} to feed=.",
            )
        self.written = dict.fromkeys(scope.writes).keys()  # ordered, and searched by identity
        self.variables: list[Variable] = [
            v for v, x in reads.items() if x in needed or v in scope.writes
        ]
        self.block.params = [*parts, *(reads[variable] for variable in self.variables)]
        places = {variable: len(parts) + at for at, variable in enumerate(self.variables)}
        old = [places[variable] for variable in self.written]
        self.plan = Plan(self.block, backend, list(self.written), old, places.values())

    def arguments(self, feeds: Sequence[Tensor]) -> list[Any]:
        """The raw inputs of the plan."""
        device, arguments = self.plan.backend.device, []
        with override(scope=None):
            for declared, x in zip(self.inputs, feeds, strict=True):
                arguments += prototypes.parts(declared.known, x)
                arguments[-1] = x.data_on(device)
            return arguments + [variable.data_on(device) for variable in self.variables]

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        device, raw = self.plan.backend.device, iter(self.plan(arguments))
        return [_fetched(value, raw, device) for value in self.fetches]


def _fetched(value: Any, raw: Any, device: Device) -> Any:
    if isinstance(value, Tensor):
        return Tensor.wrap(next(raw), next(raw), device)
    if isinstance(value, TensorArray):
        with device.session():  # copies, since an item may be state
            items = {
                at: Tensor.wrap(device.copy(x), lod, device) for at, (x, lod) in next(raw).items()
            }
        return TensorArray.of_items(items)
    return next(raw)
