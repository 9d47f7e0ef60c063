"""Block: a list of ops, and the variables that they can name."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lodflow_core.errors import ArgumentError, ArgumentTypeError, ShapeError, api
from lodflow_fluid import op_table, unique_name
from lodflow_fluid.graph import shape_inference, text
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.operator import Operator, as_list, plain_attributes
from lodflow_fluid.graph.variable import Parameter, Variable

if TYPE_CHECKING:
    from lodflow_fluid.graph.program import Program

Slots = Mapping[str, Any] | None


def _require_same(old: Variable, new: Variable) -> None:
    for field, was, now in (("shape", old._shape, new._shape), ("type", old._dtype, new._dtype)):
        if None not in (was, now) and was != now:
            raise ShapeError(
                f"The variable {old.name!r} exists with the {field} {was}, so it cannot be made "
                f"again with {now}.",
                f"It was first made at {old.site}" if old.site else "",
                fix="give the second one another name, or build it in a Program of its own.",
            )


class Block:
    """The body of a program, a loop or a branch. Its ops also see its ancestors' variables."""

    def __init__(self, program: Program, idx: int, parent_idx: int = -1) -> None:
        self.program, self.idx, self.parent_idx = program, idx, parent_idx
        self.forward_block_idx = -1
        self.vars: dict[str, Variable] = {}
        self.ops: list[Operator] = []

    @property
    def parent(self) -> Block | None:
        return None if self.parent_idx < 0 else self.program.blocks[self.parent_idx]

    def has_var(self, name: str) -> bool:
        return name in self.vars

    @api
    def var(self, name: str) -> Variable:
        """This block's own variable of that name."""
        if not isinstance(name, str):
            raise ArgumentTypeError(
                f"Block.var takes a name, not a {type(name).__name__}.", fix="pass variable.name."
            )
        if name not in self.vars:
            raise self._not_found(name)
        return self.vars[name]

    def _find_var_recursive(self, name: str) -> Variable | None:
        found = self.vars.get(name)
        parent = self.parent
        return found if found is not None or parent is None else parent._find_var_recursive(name)

    def _var_recursive(self, name: str) -> Variable:
        found = self._find_var_recursive(name)
        if found is None:
            raise self._not_found(name)
        return found

    def _not_found(self, name: str) -> ArgumentError:
        for block in self.program.blocks:
            if name in block.vars and block.idx:
                site = block.vars[name].site
                return ArgumentError(
                    f"The variable {name!r} exists only inside the loop or branch whose block "
                    "made it.",
                    f"It was made at {site}" if site else "",
                    fix="make a variable before the block, and copy the value to it inside, with "
                    "layers.assign or layers.array_write.",
                )
        if name.endswith("@GRAD") and name.removesuffix("@GRAD") in self.vars:
            return ArgumentError(
                f"The program has no gradient {name!r}.",
                fix="call minimize or append_backward first, and for an input or a frozen "
                "parameter, set stop_gradient=False before that.",
            )
        close = difflib.get_close_matches(name, self.vars, n=1, cutoff=0.8)
        return ArgumentError(
            f"The program has no variable named {name!r}.",
            fix=f"did you mean {close[0]!r}? If not, it is from another Program."
            if close
            else "check the name, and that it was made under this program's program_guard.",
        )

    def _require_own(self, variable: Variable, user: str) -> None:
        """Refuse a variable of another program, unless this one has its name, as a clone does."""
        if variable.block.program is self.program:
            return
        if not any(variable.name in block.vars for block in self.program.blocks):
            raise ArgumentError(
                f"{user}: the variable {variable.name!r} belongs to another Program than the one "
                f"that is {'run' if user == 'Executor.run' else 'being built'}.",
                f"It was made at {variable.site}" if variable.site else "",
                fix="make it under this program's program_guard, and before any clone() that "
                "needs it; or use the program that has it, variable.block.program.",
            )

    def iter_parameters(self) -> Iterator[Parameter]:
        return (each for each in self.vars.values() if isinstance(each, Parameter))

    def all_parameters(self) -> list[Parameter]:
        return list(self.iter_parameters())

    def _add(self, variable: Variable) -> Any:
        self.vars[variable.name] = variable
        self.program._changed()
        return variable

    def _is_name_clash(self, new: Variable) -> bool:
        """Whether a temporary's generated name was generated before, under another guard.

        Towers are built that way to share their weights, but each needs its own results.
        """
        old = self._find_var_recursive(new.name)
        if old is None or old._generator is new._generator or new.persistable or new.is_data:
            return False
        return not old.persistable and unique_name.is_latest(new.name)

    @api
    def create_var(self, *args: Any, **kwargs: Any) -> Any:
        """A new variable, or the one that has this name already. See `Variable`."""
        initializer = kwargs.pop("initializer", None)
        if building.tracer is not None:
            variable = building.tracer.create_var(self, *args, **kwargs)
        else:
            variable = Variable(self, *args, **{**kwargs, "is_listed": False})
            variable._generator = unique_name.generator
            while self._is_name_clash(variable):
                variable.name = unique_name.generate(f"{variable.name}.again")
            old = self.vars.get(variable.name)
            if old is None:
                self._add(variable)
            else:
                _require_same(old, variable)
                old.declare(variable._shape, variable._dtype, kwargs.get("lod_level"))
                old.persistable |= variable.persistable
                old.is_data |= variable.is_data
                old.stop_gradient = kwargs.get("stop_gradient", old.stop_gradient)
                variable = old
        if initializer is not None:
            initializer(variable, self)
        return variable

    @api
    def create_parameter(self, *args: Any, **kwargs: Any) -> Any:
        """A parameter in the global block. Making one name twice shares the parameter."""
        initializer, home = kwargs.pop("initializer", None), self.program.global_block()
        if building.tracer is not None:
            parameter, is_set = building.tracer.create_parameter(home, *args, **kwargs), False
        else:
            parameter = Parameter(home, *args, **kwargs, is_listed=False)
            old = home.vars.get(parameter.name)
            is_set = old is not None and old.op is not None
            if old is not None:
                _require_same(old, parameter)
            if isinstance(old, Parameter):
                old._configure(kwargs)
                parameter = old
            home._add(parameter)
        if initializer is not None and not is_set:
            initializer(parameter, self)
        return parameter

    def _clone_variable(self, var: Variable, force_persistable: bool = True) -> Variable:
        """Declare another block's variable here too."""
        if var.name in self.vars:
            twin = self.vars[var.name]
        else:
            twin = copy.copy(var)
            twin.block, twin.op = self, None
        twin._persistable = force_persistable or var.persistable
        return self._add(twin)

    def _rename_var(self, name: str, new_name: str) -> Variable:
        variable = self.var(name)
        for block in self.program.blocks:
            if block._find_var_recursive(name) is variable:
                for op in block.ops:
                    op._rename_input(name, new_name)
                    op._rename_output(name, new_name)
        del self.vars[name]
        variable.name = new_name
        return self._add(variable)

    def _remove_var(self, name: str) -> None:
        del self.vars[self.var(name).name]
        self.program._changed()

    @api
    def _insert_op(
        self,
        index: int,
        type: str,
        inputs: Slots = None,
        outputs: Slots = None,
        attrs: Slots = None,
        stop_gradient: bool = False,
        infer: bool = True,
    ) -> Any:
        if building.tracer is not None:
            plain = plain_attributes(type, attrs)
            return building.tracer.trace_op(type, inputs or {}, outputs or {}, plain, stop_gradient)
        op = Operator(self, None, type, inputs, outputs, attrs)
        if infer:
            op_table.lookup(type).check_slots(op.inputs)
            self._declare_shared_state(type, inputs, outputs)
            shape_inference.declare_outputs(op)
        for name in op.output_arg_names:
            if (written := self._find_var_recursive(name)) is not None:
                written.op = op
        self.ops.insert(index, op)
        self.program._changed()
        return op

    def _declare_shared_state(self, op_type: str, *sides: Slots) -> None:
        """Declare here the persistable variables of other programs, which share state by name."""
        for slots in sides:
            for given in (slots or {}).values():
                for each in as_list(given):
                    is_state = isinstance(each, Variable) and each.persistable
                    if is_state and self._find_var_recursive(each.name) is None:
                        self.program.global_block()._clone_variable(each)
                    elif isinstance(each, Variable):
                        self._require_own(each, op_type)

    def append_op(self, *args: Any, **kwargs: Any) -> Any:
        """Add an op, given its `type`, `inputs`, `outputs` and `attrs`; in dygraph, run it.

        Its outputs' shapes are worked out and declared, unless `infer` is False.
        """
        return self._insert_op(len(self.ops), *args, **kwargs)

    def _prepend_op(self, *args: Any, **kwargs: Any) -> Any:
        return self._insert_op(0, *args, **kwargs)

    def _remove_op(self, index: int) -> None:
        del self.ops[index]
        self.program._changed()

    def _slice_ops(self, start: int, end: int) -> list[Operator]:
        return self.ops[start:end]

    def _sync_with_cpp(self) -> None:
        self.program._changed()

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        return text.of_block(self, with_details)

    def __str__(self) -> str:
        return self.to_string()
