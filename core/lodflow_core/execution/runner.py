"""Running a program's plan on tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lodflow_core.base.thread_state import context, override
from lodflow_core.control.arrays import TensorArray
from lodflow_core.errors import FeedError
from lodflow_core.execution.lowering import pruned
from lodflow_core.execution.plans import Plan, State
from lodflow_core.ir.graph import Block
from lodflow_core.plugins.kernels import Backend, Device
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import abstract

if TYPE_CHECKING:
    from lodflow_core.program import Program


class Runner:
    """A program pruned to some fetches and planned for one backend.

    The plan's arguments are the parts of the `fed` inputs, the program's variables, and the parts
    of the inputs in `state`. The last are for state that the caller finds anew for each run, as
    in a Fluid scope. `state` maps such an input's name to its new value, or to None if the run
    only reads it.
    """

    def __init__(
        self,
        program: Program,
        fed: Collection[str],
        fetches: Sequence[Any],
        backend: Backend,
        state: Mapping[str, Tensor | None] | None = None,
    ) -> None:
        builder, self._asked = program.builder, fetches  # the executor finds runners by their ids
        with override(builder=None, pending=None, grad_enabled=True), builder:
            self.fetches = [builder.lift(value) for value in fetches]
        results = [
            part for x in self.fetches for part in ((x, x.lod) if isinstance(x, Tensor) else (x,))
        ]
        reads, state = builder.trace.reads, state or {}
        writes = {reads[variable]: new for variable, new in builder.writes.items()}
        writes |= {program.inputs[name].tensor: x for name, x in state.items() if x is not None}
        whole = Block(builder.block.params, builder.block.ops, [*results, *writes.values()])
        self.inputs = [program.inputs[name] for name in fed]
        parts = [part for each in self.inputs for part in each.flat_args]
        state_parts = [part for name in state for part in program.inputs[name].flat_args]
        self.block, needed = pruned(whole, [*parts, *reads.values(), *state_parts])
        missing = [
            each
            for name, each in program.inputs.items()
            if name not in fed
            and name not in state
            and any(part in needed for part in each.flat_args)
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
        values = [reads[variable] for variable in self.variables]
        self.block.params = [*parts, *values, *state_parts]
        places = {param: at for at, param in enumerate(self.block.params)}
        values += [program.inputs[name].tensor for name in state]
        old, read = [places[x] for x in writes], [places[x] for x in values]
        self.plan = Plan(self.block, backend, old, read)
        self._device = backend.device
        self._layouts = [varying_parts(each.spec) for each in self.inputs]

    def arguments(self, feeds: Sequence[Tensor]) -> list[Any]:
        """The plan's raw arguments for the feeds and the variables."""
        if context.builder is not None:  # a variable refuses to be read under a trace
            with override(builder=None):
                return self.arguments(feeds)
        device = self._device
        arguments: list[Any] = []
        for (axes, has_lod), x in zip(self._layouts, feeds, strict=True):
            for axis in axes:
                arguments.append(x.shape[axis])
            if has_lod:
                arguments.append(x.lod)
            arguments.append(x.storage if x.device is device else x.data_on(device))
        for x in self.variables:
            arguments.append(x.storage if x.device is device else x.data_on(device))
        return arguments

    def __call__(self, arguments: Sequence[Any], written: Sequence[State] = ()) -> list[Any]:
        """Run, and return the fetches. `written` takes the new values of `state`, in order.

        If the run writes anything, hold `updates.lock` from reading the arguments until it ends.
        """
        state = (*self.written, *written) if self.written else written
        device, raw = self._device, iter(self.plan(arguments, state))
        results: list[Any] = []
        for value in self.fetches:
            if isinstance(value, Tensor):
                results.append(Tensor.wrap(next(raw), next(raw), device))
            else:
                results.append(
                    _array(next(raw), device) if isinstance(value, TensorArray) else next(raw)
                )
        return results


def varying_parts(spec: Tensor) -> tuple[list[int], bool]:
    """The axes whose sizes a plan takes before a tensor of this type, and whether a LoD follows."""
    axes = [axis for axis, size in enumerate(spec.shape) if abstract.varies(size)]
    return axes, abstract.varies(spec.lod)


def _array(raw: Mapping[int, tuple[Any, Any]], device: Device) -> TensorArray:
    with device.session():  # copies, since an item may be state
        items = {at: Tensor.wrap(device.copy(x), lod, device) for at, (x, lod) in raw.items()}
    return TensorArray.of_items(items)
