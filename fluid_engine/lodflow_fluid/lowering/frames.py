"""Walks a program's ops in order, keeping each variable's current value in a frame.

Under a trace the walk records a core program. Without one, it runs each op at once.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from lodflow_core.base import context, override
from lodflow_core.control import TensorArray
from lodflow_core.errors import ArgumentError, LodflowError, ShapeError, TraceError, user_site
from lodflow_core.host import require
from lodflow_core.primitives import accumulate
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import alias, leaf
from lodflow_fluid import op_table
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.lowering.fusions import fused_linear
from lodflow_fluid.lowering.gradient_hooks import with_gradient_hook
from lodflow_fluid.lowering.paired_rows import require_paired_rows
from lodflow_fluid.lowering.rank_tables import Steps
from lodflow_fluid.var_types import OpRole, VarType
from lodflow_ops import functional as core_ops

EFFECTS: Any = "effects"  # keys a token that ops such as `print` update, so as not to be pruned


class Maybe(NamedTuple):
    """The value of a variable that only some paths through the program write."""

    value: Any
    is_written: Any


class Walk:
    """The ops to run, with what all frames share: which variables and gradients are used."""

    def __init__(
        self,
        ops: Sequence[Operator],
        results: Iterable[Variable],
        missing: Callable[[Variable], LodflowError],
    ) -> None:
        self.ops, self.missing, self.results = ops, missing, dict.fromkeys(results)
        self.readers: dict[Variable, list[Operator]] = {}
        for op in dataflow.nested(ops):
            for variable in dataflow.own_reads(op):
                self.readers.setdefault(variable, []).append(op)
        self._markers = [
            (at, inner)
            for at, op in enumerate(ops)
            for inner in dataflow.nested([op])
            if inner.type == dataflow.BACKWARD
        ]
        self._look_ahead(0)

    def is_used(self, variable: Variable) -> bool:
        return variable in self.readers or variable in self.results or variable.persistable

    def is_used_beyond(self, variable: Variable, op: Operator) -> bool:
        """Whether anything but the op, and those inside it, uses the variable."""
        inside = set(dataflow.nested([op]))
        is_read = any(reader not in inside for reader in self.readers.get(variable, ()))
        return is_read or variable in self.results or variable.persistable

    def sources(self, marker: Operator) -> list[tuple[Variable, Variable]]:
        """The variables whose gradients are used, each with its gradient's variable."""
        pairs = zip(marker.input_vars("X"), marker.output_vars("Out"), strict=True)
        return [pair for pair in pairs if self.is_used(pair[1])]

    def _look_ahead(self, position: int) -> None:
        markers = [marker for at, marker in self._markers if at >= position]
        stops = [set(marker.attr("no_grad_names")) for marker in markers]
        self.differentiates = bool(markers)
        self.watched = {source for marker in markers for source, _ in self.sources(marker)}
        self.always_stopped = set.intersection(*stops) if stops else set()
        self.sometimes_stopped = set().union(*stops) - self.always_stopped

    def run(self, frames: Sequence[Frame]) -> None:
        """Run the ops in one frame, or in one for each replica of a data-parallel program."""
        self._look_ahead(0)
        ends = {at for at, _ in self._markers}
        for at, op in enumerate(self.ops):
            if op.has_role(OpRole.Optimize | OpRole.LRSched) and len(frames) > 1:
                frames[0].run_at(self.ops, at)
                for variable in dataflow.writes(op):
                    for frame in frames[1:] if variable in frames[0].values else ():
                        frame.values[variable] = frames[0].values[variable]
            else:
                for frame in frames:
                    frame.run_at(self.ops, at)
            if at in ends:
                if op.type == dataflow.BACKWARD and len(frames) > 1:
                    self._average_gradients(op, frames)
                self._look_ahead(at + 1)

    def _average_gradients(self, marker: Operator, frames: Sequence[Frame]) -> None:
        writer = marker.input_vars("Targets")[0].op
        is_of_the_loss = writer is not None and writer.has_role(OpRole.Loss)
        with override(grad_enabled=False, site=marker.site):
            for source, gradient in self.sources(marker):
                if source.persistable:
                    total: Any = None
                    for frame in frames:
                        total = accumulate(total, frame.values[gradient])
                    total = total / len(frames) if frames[0].averages else total
                    for frame in frames:
                        frame.values[gradient] = total
                elif is_of_the_loss and frames[0].averages:  # each replica has a share of the loss
                    for frame in frames:
                        if gradient in frame.values:
                            frame.values[gradient] = frame.values[gradient] / len(frames)


class Frame:
    """The values of the variables at one point of a walk."""

    def __init__(self, walk: Walk, averages: bool = True) -> None:
        self.walk, self.averages = walk, averages
        self.values: dict[Any, Any] = {EFFECTS: 0}
        # Every value of the variables at which a gradient is taken or may be stopped.
        self.history: dict[Variable, tuple[Tensor, ...]] = {}
        self.following: Sequence[Operator] = ()  # the ops after the control op being translated
        self.done: set[Operator] = set()  # ops that were translated together with an earlier one

    def branch(self) -> Frame:
        """A frame for a traced sub-block, whose writes leave this one alone."""
        inner = Frame(self.walk)
        inner.values, inner.history = dict(self.values), dict(self.history)
        return inner

    def start(self, variable: Variable, value: Tensor) -> None:
        """Give a feed or a piece of state its first value, which no one else holds."""
        self.values[variable] = value
        if variable in self.walk.watched and value.dtype.kind == "f":
            value.needs_grad = True
            self.history[variable] = (value,)

    def read(self, variable: Variable) -> Any:
        value = self.values.get(variable)
        if value is None:
            if variable.type == VarType.LOD_TENSOR_ARRAY:
                return TensorArray()
            raise self.walk.missing(variable)
        if isinstance(value, Maybe):
            require(value.is_written, lambda: self.walk.missing(variable))
            return value.value
        return value.as_array() if isinstance(value, Steps) else value

    def input(self, op: Operator, slot: str) -> Any:
        """The value in a slot that has one variable."""
        return self.read(op.input_var(slot))

    def write(self, variable: Variable, value: Any) -> None:
        if context.grad_enabled and isinstance(value, Tensor) and value.dtype.kind == "f":
            value = self._ready_for_gradients(variable, value)
        self.values[variable] = value

    def _ready_for_gradients(self, variable: Variable, value: Tensor) -> Tensor:
        walk = self.walk
        if variable.name in walk.always_stopped:
            return leaf(value)  # even if untracked: a loop's body is tracked only when replayed
        if variable.error_clip is not None:
            low, high = variable.error_clip.min, variable.error_clip.max
            value = with_gradient_hook(value, lambda g: core_ops.clip(g, low, high))
        if variable in walk.watched or variable.name in walk.sometimes_stopped:
            value = alias(value)  # two variables may hold the same value
            value.needs_grad = True
            self.history[variable] = (*self.history.get(variable, ()), value)
        return value

    def run(self, ops: Sequence[Operator]) -> None:
        for at in range(len(ops)):
            self.run_at(ops, at)

    def run_block(self, block: Block, given: Iterable[tuple[Variable, Any]] = ()) -> None:
        """Run a sub-block, whose own variables start without values, or with those `given`."""
        for variable in block.vars.values():
            if not variable.persistable:
                self.values.pop(variable, None)
        for variable, value in given:
            self.write(variable, value)
        self.run(block.ops)

    def run_at(self, ops: Sequence[Operator], at: int) -> None:
        op = ops[at]
        if op in self.done:
            self.done.remove(op)
            return
        entry = op_table.lookup(op.type)
        records = self.walk.differentiates and not op.has_role(OpRole.Optimize)
        try:
            with override(site=op.site, grad_enabled=records):
                if entry.kind == "control":
                    self.following = ops[at + 1 :]
                    entry.function(op, self, **entry.settings(op.attrs))
                elif not fused_linear(ops, at, self):
                    self._translate(op, entry)
        except LodflowError as error:
            if error.site == user_site():  # it names the run's line, not the layer's
                error.site = None
            error.built_at(op.site)
            raise
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            if entry.has_effect or any(op.sub_blocks()):
                raise
            # As when a damaged file gives an op attributes that no layer would.
            raise ArgumentError(
                f"The op {op.type} cannot run with its inputs and attributes: "
                f"{type(error).__name__}: {error}",
                fix="check the arguments of its layer, or that the model's file is whole.",
                site=op.site,
            ) from (error if os.environ.get("LODFLOW_TRACEBACK") == "full" else None)

    def _translate(self, op: Operator, entry: op_table.OpType) -> None:
        inputs = {slot: [self.read(each) for each in op.input_vars(slot)] for slot in op.inputs}
        outputs = {slot: op.output_vars(slot) for slot in op.outputs}
        wanted = [slot for slot, listed in outputs.items() if any(map(self.walk.is_used, listed))]
        if op.type == "elementwise_sub" and op.output_arg_names[0].startswith("square_error_cost"):
            require_paired_rows(inputs["X"][0], inputs["Y"][0])  # Fluid has no op for this loss
        for slot, values in entry.run(inputs, op.attrs, wanted).items():
            if len(values) != len(outputs[slot]):
                raise ShapeError(
                    f"{op.type} gives {len(values)} results as {slot}, but has "
                    f"{len(outputs[slot])} variables for them.",
                    fix="declare the input with the sizes that it has when the program runs.",
                )
            for variable, value in zip(outputs[slot], values, strict=True):
                self.write(variable, value)


def never_written(variable: Variable) -> LodflowError:
    """The error for a variable, neither an input nor state, that is used without a value."""
    op = variable.op
    if op is not None and not any(op.sub_blocks()) and op.block is variable.block:
        entry = op_table.lookup(op.type)
        slots = [slot for slot, names in op.outputs.items() if variable.name in names]
        if entry.kind == "values" and slots and op in op.block.ops and len(op.outputs) > 1:
            return TraceError(
                f"lodflow does not compute {variable.name!r}, the output {slots[0]} of {op.type}.",
                fix="use the op's other outputs: Fluid keeps this one for its own gradient.",
            )
    return TraceError(
        f"The variable {variable.name!r} is used, but no op that has run gave it a value.",
        f"It was made at {variable.site}" if variable.site else "",
        fix="assign to it before it is used, and before any loop or branch that may not run.",
    )
