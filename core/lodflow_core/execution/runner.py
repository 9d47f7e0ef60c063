"""Running a program's plan on tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from lodflow_core.base.thread_state import override
from lodflow_core.control.arrays import TensorArray
from lodflow_core.errors import FeedError
from lodflow_core.execution.lowering import pruned
from lodflow_core.execution.plans import Plan
from lodflow_core.ir.graph import Block
from lodflow_core.plugins.kernels import Backend, Device
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import abstract

if TYPE_CHECKING:
    from lodflow_core.program import Program


class Runner:
    """A program pruned to some fetches and planned for one backend."""

    def __init__(
        self, program: Program, fed: Collection[str], fetches: Sequence[Any], backend: Backend
    ) -> None:
        builder, self._asked = program._builder, fetches  # the executor finds runners by their ids
        with override(builder=None, pending=None, grad_enabled=True), builder:
            self.fetches = [builder.lift(value) for value in fetches]
        results = [
            part for x in self.fetches for part in ((x, x.lod) if isinstance(x, Tensor) else (x,))
        ]
        whole = Block(builder.block.params, builder.block.ops, [*results, *builder.writes.values()])
        reads = builder.trace.reads
        self.inputs = [program._inputs[name] for name in fed]
        parts = [part for each in self.inputs for part in each.flat_args]
        self.block, needed = pruned(whole, [*parts, *reads.values()])
        missing = [
            each
            for name, each in program._inputs.items()
            if name not in fed and any(part in needed for part in each.flat_args)
        ]
        if missing:
            names = ", ".join(repr(each.tensor.name) for each in missing)
            raise FeedError(
                f"The input{'s' if missing[1:] else ''} {names} {'were' if missing[1:] else 'was'} "
                "not fed, but what is fetched or updated cannot be computed without.",
                f"{missing[0].tensor.name!r} was declared at {missing[0].site}",
                fix=f"add {names} to feed=.",
            )
        self.written = dict.fromkeys(builder.writes).keys()  # ordered, and searched by identity
        self.variables: list[Variable] = [
            v for v, x in reads.items() if x in needed or v in builder.writes
        ]
        self.block.params = [*parts, *(reads[variable] for variable in self.variables)]
        places = {variable: len(parts) + at for at, variable in enumerate(self.variables)}
        old = [places[variable] for variable in self.written]
        self.plan = Plan(self.block, backend, list(self.written), old, places.values())

    def arguments(self, feeds: Sequence[Tensor]) -> list[Any]:
        """The raw inputs of the plan."""
        device, arguments = self.plan.backend.device, []
        with override(builder=None):
            for declared, x in zip(self.inputs, feeds, strict=True):
                arguments += abstract.flatten(declared.spec, x)
                arguments[-1] = x.data_on(device)
            return arguments + [variable.data_on(device) for variable in self.variables]

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        device, raw = self.plan.backend.device, iter(self.plan(arguments))
        return [fetched_value(value, raw, device) for value in self.fetches]


def fetched_value(value: Any, raw: Any, device: Device) -> Any:
    if isinstance(value, Tensor):
        return Tensor.wrap(next(raw), next(raw), device)
    if isinstance(value, TensorArray):
        with device.session():  # copies, since an item may be state
            items = {
                at: Tensor.wrap(device.copy(x), lod, device) for at, (x, lod) in next(raw).items()
            }
        return TensorArray.of_items(items)
    return next(raw)
