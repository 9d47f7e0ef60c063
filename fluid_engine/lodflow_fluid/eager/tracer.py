"""The tracer, which runs each op at once instead of adding it to a program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lodflow_core.base import context, override
from lodflow_core.errors import ArgumentError, ArgumentTypeError, ShapeError
from lodflow_fluid import op_table, unique_name
from lodflow_fluid.eager.variable import ParamBase, VarBase
from lodflow_fluid.graph.operator import as_list
from lodflow_fluid.graph.variable import Variable, name_of
from lodflow_fluid.places import CPUPlace, CUDAPlace, Place, backend_of

Slots = Mapping[str, Sequence[VarBase]]


def require_eager(label: str, given: Any) -> VarBase:
    if isinstance(given, VarBase):
        return given
    if isinstance(given, Variable):
        raise ArgumentTypeError(
            f"{label} is {name_of(label, given)!r}, a variable of a static program.",
            fix="build the layer inside `with fluid.dygraph.guard():`."
            if given.persistable
            else "in dygraph, make variables from arrays with dygraph.to_variable.",
        )
    raise ArgumentTypeError(
        f"{label} is {'None' if given is None else f'a {type(given).__name__}'}, not a Variable.",
        fix="convert an array with dygraph.to_variable.",
    )


class Tracer:
    """Runs ops on the backend of `place`. Gradients are recorded only in `_train_mode`."""

    def __init__(self, place: Place | None = None) -> None:
        self.place = self._expected_place = place or CPUPlace()
        # A CPUPlace follows the selected backend, even if that changes.
        self.backend = backend_of(place) if isinstance(place, CUDAPlace) else None
        self._train_mode = True
        self._parameter_names: dict[Any, set[str]] = {}  # by the generator of names in force
        self.recorder: Callable[[str, Slots, Slots, Mapping[str, Any]], Any] | None = None

    @property
    def is_on_gpu(self) -> bool:
        return backend_of(self.place).name == "cupy"

    def train_mode(self) -> None:
        self._train_mode = True

    def eval_mode(self) -> None:
        self._train_mode = False

    def create_var(self, block: Any, *args: Any, **fields: Any) -> VarBase:
        return VarBase(block, *args, **fields)

    def create_parameter(self, block: Any, *args: Any, **fields: Any) -> ParamBase:
        parameter = ParamBase(block, *args, **fields)
        taken = self._parameter_names.setdefault(unique_name.generator, set())
        if parameter.name in taken:
            raise ArgumentError(
                f"There is a parameter named {parameter.name!r} already, and in dygraph a name "
                "does not share it.",
                fix="to share a weight, use one layer twice; for a second model with the same "
                "names, build it under fluid.unique_name.guard().",
            )
        taken.add(parameter.name)
        return parameter

    def trace_op(
        self,
        type: str,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        attrs: Mapping[str, Any],
        stop_gradient: bool = False,
    ) -> None:
        """Run one op, and give its results to the variables in `outputs`."""
        entry, is_recorded = op_table.lookup(type), self._train_mode and not stop_gradient
        inputs, outputs = self._slots(type, inputs), self._slots(type, outputs)
        values: dict[str, list[Any]] = {}
        taken, stops = set(), True
        for slot, given in inputs.items():
            values[slot] = listed = []
            for each in given:
                listed.append(value := each._read())
                taken.add(id(value))
                stops = stops and (each._stop_gradient or not is_recorded)
        if attrs.get("is_sparse"):
            for table in inputs.get("W", ()):
                table._has_sparse_gradient = True
        record = self.recorder and self.recorder(type, inputs, outputs, attrs)
        with override(grad_enabled=is_recorded, backend=self.backend or context.backend):
            results = entry.run(values, attrs, outputs)
            for slot, made in results.items():
                if len(made) != len(outputs[slot]):
                    raise ShapeError(
                        f"{type} gives {len(made)} results as {slot}, but there are "
                        f"{len(outputs[slot])} variables for them.",
                        fix="give one variable for each.",
                    )
                for variable, value in zip(outputs[slot], made, strict=True):
                    variable._write(value, stops, id(value) in taken)
                    taken.add(id(value))
        if record:
            record()

    def call(self, function: Callable[..., Any], *inputs: VarBase) -> VarBase:
        """Apply a function of lodflow tensors that does the work of several ops. Not recorded."""
        result, is_recorded = VarBase(), self._train_mode
        with override(grad_enabled=is_recorded, backend=self.backend or context.backend):
            value = function(*(each._read() for each in inputs))
            result._write(value, not is_recorded or all(x._stop_gradient for x in inputs))
        return result

    @staticmethod
    def _slots(op_type: str, slots: Mapping[str, Any]) -> dict[str, list[VarBase]]:
        filled = {}
        for slot, given in slots.items():
            if isinstance(given, VarBase):
                filled[slot] = [given]
                continue
            listed = as_list(given)
            for each in listed:
                if not isinstance(each, VarBase):
                    require_eager(f"{op_type}: its {slot}", each)
            if listed:
                filled[slot] = listed
        return filled
