"""Program: blocks, of which the first is run."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph import dataflow, serialization, text
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.context import building, switched
from lodflow_fluid.graph.operator import Operator, as_list
from lodflow_fluid.graph.variable import Parameter, Variable, name_of
from lodflow_fluid.var_types import OpRole, VarType

_TRAINING_ROLES = OpRole.Backward | OpRole.Optimize | OpRole.LRSched


class Program:
    """A model or its initialisation, as ops over named variables. `Executor.run` runs it."""

    _source: str | None = None  # the inference model that it was loaded from
    _lost_training = False  # it was parsed from a file that was saved for training

    def __init__(self) -> None:
        self.blocks = [Block(self, 0)]
        self.current_block_idx = 0
        self._seed = 0
        self._current_role: int = OpRole.Forward
        self._op_role_var: list[str] = []
        self._appending_grad_times = 0
        self._is_test = False
        self._startup: Program | None = None  # the program that initialises this one's state
        self._last_run: Any = None  # kept for the error about state that has no value
        self._requests: dict[Any, Any] = {}  # the executor's plans

    def _changed(self) -> None:
        if self._requests:
            self._requests = {}

    @property
    def random_seed(self) -> int:
        """The seed of the random ops that are added from now on; 0 leaves them unseeded."""
        return self._seed

    @random_seed.setter
    @api
    def random_seed(self, seed: int) -> None:
        self._seed = whole_number("Program", "random_seed", seed, None)

    def global_seed(self, seed: int = 0) -> None:
        self.random_seed = seed

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    def global_block(self) -> Block:
        return self.blocks[0]

    def block(self, index: int) -> Block:
        return self.blocks[index]

    def current_block(self) -> Block:
        """The block to which layers are added now."""
        return self.blocks[self.current_block_idx]

    def _create_block(self, parent_idx: int | None = None) -> Block:
        parent = self.current_block_idx if parent_idx is None else parent_idx
        self.current_block_idx = len(self.blocks)
        self.blocks.append(Block(self, self.current_block_idx, parent))
        return self.blocks[-1]

    def _rollback(self) -> None:
        self.current_block_idx = self.current_block().parent_idx

    def list_vars(self) -> Iterator[Variable]:
        """The variables of every block."""
        return (variable for block in self.blocks for variable in list(block.vars.values()))

    def all_parameters(self) -> list[Parameter]:
        return [parameter for block in self.blocks for parameter in block.all_parameters()]

    @property
    def _op_role(self) -> int:
        return self._current_role

    @_op_role.setter
    def _op_role(self, role: int) -> None:
        self._current_role = role

    def _optimized_guard(self, param_and_grads: Any) -> Any:
        """Mark the ops added inside a `with` block as part of the update of these variables."""
        names = [name_of("_optimized_guard", x) for x in as_list(param_and_grads) if x is not None]
        return switched(self, _current_role=OpRole.Optimize, _op_role_var=names)

    def _lr_schedule_guard(self, is_with_opt: bool = False) -> Any:
        """Mark the ops added inside a `with` block as computing the learning rate."""
        role = OpRole.LRSched | OpRole.Optimize if is_with_opt else OpRole.LRSched
        return switched(self, _current_role=role, _op_role_var=[])

    def _backward_role_guard(self) -> Any:
        return switched(self, _current_role=OpRole.Backward)

    def _copy(self) -> Program:
        twin = copy.copy(self)
        twin._requests, twin._last_run = {}, None
        twin.blocks = [Block(twin, block.idx, block.parent_idx) for block in self.blocks]
        twins: dict[Operator | None, Operator] = {}
        for block, new in zip(self.blocks, twin.blocks, strict=True):
            for op in block.ops:
                twins[op] = made = copy.copy(op)
                made.block = new
                made.inputs, made.outputs = copy.deepcopy((op.inputs, op.outputs))
                made.attrs = {
                    name: twin.blocks[value.idx] if isinstance(value, Block) else value
                    for name, value in op.attrs.items()
                }
                new.ops.append(made)
        for block, new in zip(self.blocks, twin.blocks, strict=True):
            for name, variable in block.vars.items():
                new.vars[name] = same = copy.copy(variable)
                same.block, same.op = new, twins.get(variable.op)
        return twin

    def __deepcopy__(self, memo: Any) -> Program:
        return self._copy()

    @api
    def clone(self, for_test: bool = False) -> Program:
        """A copy that shares state by name.

        With `for_test`, it has no gradients, updates or schedules, and dropout and batch norm are
        in test mode.
        """
        twin = self._copy()
        if for_test:
            before = twin._names_in_use()
            for block in twin.blocks:
                block.ops = [op for op in block.ops if not op.has_role(_TRAINING_ROLES)]
            twin._forget(before - twin._names_in_use())
            twin._set_test_mode()
        return twin

    def _set_test_mode(self) -> None:
        self._is_test, self._lost_training = True, False
        for block in self.blocks:
            for op in block.ops:
                if op.has_attr("is_test"):
                    op._set_attr("is_test", True)

    def _names_in_use(self) -> set[str]:
        ops = dataflow.nested(self.global_block().ops)
        return {name for op in ops for name in (*op.input_arg_names, *op.output_arg_names)}

    def _forget(self, names: set[str]) -> None:
        for block in self.blocks:
            block.vars = {name: each for name, each in block.vars.items() if name not in names}

    def _drop_unused_blocks(self) -> None:
        inner = (block for op in dataflow.nested(self.blocks[0].ops) for block in op.sub_blocks())
        kept = sorted({0, *(block.idx for block in inner)})
        self.blocks, self.current_block_idx = [self.blocks[at] for at in kept], 0
        for at, block in enumerate(self.blocks):
            block.idx, block.parent_idx = at, kept.index(block.parent_idx) if at else -1

    @api
    def _prune(self, targets: Any) -> Program:
        """A copy with only the ops that `targets` (variables, names or ops) need."""
        return self._prune_with_input([], targets)

    @api
    def _prune_with_input(self, feeded_var_names: Any, targets: Any) -> Program:
        """As `_prune`, where the named variables are fed rather than computed."""
        twin = self._copy()
        block, targets = twin.global_block(), as_list(targets)
        kept = {block.ops[each.idx] for each in targets if isinstance(each, Operator)}
        names = [name_of("A target", each) for each in targets if not isinstance(each, Operator)]
        fed = [name_of("A fed variable", each) for each in as_list(feeded_var_names)]
        given = dict.fromkeys(map(block._var_recursive, fed))
        block.ops, _ = dataflow.needed_ops(block.ops, map(block._var_recursive, names), kept, given)
        twin._drop_unused_blocks()
        twin._forget(set(block.vars) - twin._names_in_use() - {*names, *fed})
        return twin

    def _inference_optimize(self, prune_read_op: bool = True) -> Program:
        """A copy in test mode; with `prune_read_op`, without its readers."""
        twin = self._copy()
        if prune_read_op:
            block = twin.global_block()
            readers = {name for name, each in block.vars.items() if each.type == VarType.READER}
            block.ops = [
                op
                for op in block.ops
                if readers.isdisjoint((*op.input_arg_names, *op.output_arg_names))
            ]
            twin._forget(readers)
        twin._set_test_mode()
        return twin

    def _sync_with_cpp(self) -> None:
        self._changed()

    @property
    def desc(self) -> ProgramDescription:
        return ProgramDescription(self)

    @staticmethod
    @api
    def parse_from_string(binary_str: bytes) -> Program:
        """The program in the bytes of a `__model__` file."""
        if not isinstance(binary_str, bytes | bytearray | memoryview):
            raise ArgumentError(
                f"parse_from_string takes bytes, not a {type(binary_str).__name__}.",
                fix="open the file with mode 'rb'.",
            )
        return serialization.parse(Program(), bytes(binary_str))

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        """Every block, variable and op, in the text form of Fluid's model files."""
        return "".join(text.of_block(block, with_details) for block in self.blocks)

    def __str__(self) -> str:
        return self.to_string()


class ProgramDescription:
    """`program.desc`."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def serialize_to_string(self) -> bytes:
        """The program in the format of a `__model__` file."""
        return serialization.serialize(self._program)

    def num_blocks(self) -> int:
        return self._program.num_blocks

    def flush(self) -> None:
        """There is only one copy of a program, so nothing is pending."""


building.main, building.startup = Program(), Program()
building.main._startup = building.startup
