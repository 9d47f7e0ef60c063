"""`StaticRNN` and `DynamicRNN`: a block of layers that is run once for each time step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers import tensor
from lodflow.fluid.layers.control_flow import _arrays as arrays
from lodflow.fluid.layers.control_flow import _blocks
from lodflow.fluid.layers.control_flow._conditions import increment, less_than
from lodflow.fluid.layers.control_flow._loops import append_while
from lodflow_core.errors import ArgumentError, ShapeError, TraceError, api
from lodflow_fluid import unique_name
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.default_programs import default_main_program
from lodflow_fluid.graph.variable import Trust, Variable
from lodflow_fluid.var_types import VarType, VarTypeLike, var_type

__all__ = ["DynamicRNN", "StaticRNN"]


def _like(block: Block, name: str, source: Variable, shape: Sequence[int]) -> Variable:
    made = block.create_var(name=name, shape=shape, dtype=source.dtype)
    made._trust = min(source._trust, Trust.DECLARED)
    return made


class _RNNBuilder:
    """Base of the two RNN builders. It tracks whether their block is unopened, open or closed."""

    _BLOCK: str

    def __init__(self, layer_type: str, name: str | None) -> None:
        self.helper = LayerHelper(layer_type, name=name)
        self._parent = default_main_program().current_block()
        self._is_open = self._is_done = False
        self._updates: dict[Variable, Any] = {}  # each memory's next value, once it has one
        self.outputs: list[Variable] = []

    def _inside(self, method: str, *values: Any) -> None:
        call = f"{type(self).__name__}.{method}"
        _blocks.require_inside(self._is_open, call, f"with rnn.{self._BLOCK}():")
        for value in values:
            _blocks.require_variable(call, "an argument", value)

    @_blocks.users_block
    def _building(self, complete: _blocks.Complete) -> Iterator[None]:
        if self._is_open or self._is_done:
            raise TraceError(
                f"{type(self).__name__}.{self._BLOCK} was entered twice.", fix="make another RNN."
            )
        with _blocks.sub_block(type(self).__name__, complete):
            self._is_open = True
            try:
                yield
            finally:
                self._is_open = False
        self._is_done = True

    def _update(self, memory: Variable, new: Variable) -> None:
        self._inside("update_memory", memory, new)
        if memory not in self._updates:
            raise ArgumentError(
                f"update_memory: {memory.name!r} is not a memory of this RNN.",
                fix="pass what rnn.memory() returned first, and its next value second.",
            )
        self._updates[memory] = new

    def _require_updates(self) -> None:
        for memory, new in self._updates.items():
            if new is None:
                raise TraceError(
                    f"{type(self).__name__}: a memory is never given its next value.",
                    fix="call rnn.update_memory(memory, next_value) in the block.",
                    site=memory.site,
                )

    @api
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The output over all steps, or a list if there are several."""
        if not self._is_done or not self.outputs:
            raise TraceError(
                f"{type(self).__name__} has no outputs{'' if self._is_done else ' yet'}.",
                fix="call rnn.output(x) inside the block, and rnn() after it.",
            )
        return self.outputs[0] if len(self.outputs) == 1 else self.outputs


class StaticRNN(_RNNBuilder):
    """Steps along axis 0 of dense inputs [time, batch, ...]."""

    _BLOCK = "step"

    def __init__(self, name: str | None = None) -> None:
        super().__init__("static_rnn", name)
        self.seq_len: int | None = None
        self._inputs: list[Variable] = []
        self._starts: list[Variable] = []

    def step(self) -> Any:
        """The `with` block that holds one step's layers."""
        return self._building(self._complete)

    @api
    def step_input(self, x: Variable) -> Variable:
        """This step's slice of `x` [time, ...]."""
        self._inside("step_input", x)
        steps = x.shape[0] if x.shape else -1
        if self.seq_len not in (None, -1, steps) and steps != -1:
            raise ShapeError(
                f"StaticRNN: {x.name!r} has {steps} steps, but another input has {self.seq_len}.",
                fix="put time first in every input: [time, batch, ...].",
            )
        self.seq_len = max(steps, self.seq_len or -1)
        block = default_main_program().current_block()
        if block.has_var(x.name):
            return block.var(x.name)
        self._inputs.append(x)
        return _like(block, x.name, x, x.shape[1:])  # Fluid pairs the two by name

    @api
    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        batch_ref: Variable | None = None,
        init_value: float = 0.0,
        init_batch_dim_idx: int = 0,
        ref_batch_dim_idx: int = 1,
    ) -> Variable:
        """State that starts as `init`, or as `shape` filled with `init_value`.

        Its batch size is then axis `ref_batch_dim_idx` of `batch_ref`, which for a step's input
        means the whole input, with its time axis.
        """
        if init is None:
            if shape is None or batch_ref is None:
                raise ArgumentError(
                    "StaticRNN.memory has no start.", fix="give init, or shape and batch_ref."
                )
            self._inside("memory", batch_ref)
            name = unique_name.generate(f"{self.helper.name}@memory_boot")
            init = self._parent.create_var(name=name, dtype=batch_ref.dtype)
            attrs = {"value": float(init_value), "shape": shape, "dtype": batch_ref.dtype}
            attrs.update(input_dim_idx=ref_batch_dim_idx, output_dim_idx=init_batch_dim_idx)
            inputs = {"Input": batch_ref.name}
            self._parent.append_op("fill_constant_batch_size_like", inputs, {"Out": init}, attrs)
        self._inside("memory", init)
        name = unique_name.generate(f"{self.helper.name}@mem")
        memory = _like(default_main_program().current_block(), name, init, init.shape)
        self._updates[memory] = None
        self._starts.append(init)
        return memory

    @api
    def update_memory(self, mem: Variable, var: Variable) -> None:
        """Make `var` the value of `mem` at the next step."""
        self._update(mem, var)

    def _own_copy(self, x: Variable) -> Variable:
        return self.helper.emit("rnn_memory_helper", {"X": x}, {"dtype": x.dtype})

    @api
    def step_output(self, o: Variable) -> None:
        """Collect `o` from every step, as [time, ...]."""
        self._inside("step_output", o)
        name = self._own_copy(o).name
        self.outputs.append(_like(self._parent, name, o, [self.seq_len or -1, *o.shape]))

    @api
    def output(self, *outputs: Variable) -> None:
        for each in outputs:
            self.step_output(each)

    def _complete(self, parent: Block, block: Block) -> Any:
        self._require_updates()
        if not self._inputs:
            raise TraceError("StaticRNN has no input.", fix="call rnn.step_input(x) in the block.")
        with _blocks.in_block(block):
            states = [self._own_copy(new).name for new in self._updates.values() if new is not None]
        inputs = {"inputs": self._inputs, "initial_states": self._starts}
        return parent.append_op(
            type="recurrent",
            inputs={**inputs, "parameters": list(dataflow.outer_reads(block))},
            outputs={"outputs": self.outputs, "step_scopes": _blocks.step_scopes(parent)},
            attrs={
                "has_states": bool(states),
                "ex_states": [memory.name for memory in self._updates],
                "states": states,
                "sub_block": block,
            },
        )


class DynamicRNN(_RNNBuilder):
    """Steps along sequences of any lengths. A step sees those still running, longest first."""

    _BLOCK = "block"

    @api
    def __init__(self, name: str | None = None) -> None:
        super().__init__("dynamic_rnn", name)
        self.cond = self.helper.create_variable_for_type_inference("bool", stop_gradient=True)
        LayerHelper("while")
        self.lod_rank_table: Any = None
        self._first_input: Any = None
        self._zero: Any = None
        self._memory_arrays: dict[Variable, Variable] = {}
        self._output_arrays: list[Variable] = []

    @_blocks.users_block
    def block(self) -> Iterator[None]:
        """The `with` block that holds one step's layers."""
        self._parent = default_main_program().current_block()
        self.step_idx = tensor.fill_constant([1], "int64", 0, force_cpu=True)
        with self._building(self._complete):
            yield
        table = self.lod_rank_table
        self.outputs = [arrays.array_to_lod_tensor(each, table) for each in self._output_arrays]

    def _outer(self, key: str, op_type: str, inputs: Any, attrs: Any = None, **fields: Any) -> Any:
        """The result of an op that runs once, before the loop."""
        out = self._parent.create_var(name=unique_name.generate(key), **fields)
        self._parent.append_op(op_type, inputs, {"Out": out}, attrs)
        return out

    def _table(self, method: str) -> Variable:
        if self.lod_rank_table is None:
            raise TraceError(
                f"DynamicRNN.{method} comes before any step_input.",
                fix="call rnn.step_input(x) first: it tells the sequences' lengths.",
            )
        return self.lod_rank_table

    @api
    def step_input(self, x: Variable, level: int = 0) -> Variable:
        """This step's item of each running sequence at `level` of `x`: a row, or a sequence."""
        self._inside("step_input", x)
        if self.lod_rank_table is None:
            self.lod_rank_table = table = self._outer(
                "lod_rank_table",
                "lod_rank_table",
                {"X": x},
                {"level": level},
                type=VarType.LOD_RANK_TABLE,
            )
            self.max_seq_len = self._outer(
                "dynamic_rnn_max_seq_len", "max_sequence_len", {"RankTable": table}
            )
            inputs = {"X": self.step_idx, "Y": self.max_seq_len}
            self._parent.append_op("less_than", inputs, {"Out": self.cond}, {"force_cpu": True})
        array = self._outer(
            "dynamic_rnn_input_array",
            "lod_tensor_to_array",
            {"X": x, "RankTable": self.lod_rank_table},
            type=VarType.LOD_TENSOR_ARRAY,
        )
        self._first_input = array if self._first_input is None else self._first_input
        return arrays.array_read(array, self.step_idx)

    def _reordered(self, key: str, x: Variable, table: Variable) -> Variable:
        return self._outer(key, "reorder_lod_tensor_by_rank", {"X": x, "RankTable": table})

    @api
    def static_input(self, x: Variable) -> Variable:
        """The whole sequences, or the rows, of `x` that belong to the running sequences."""
        self._inside("static_input", x)
        table = self._table("static_input")
        ordered = self._reordered("dynamic_rnn_static_input_reordered", x, table)
        return arrays.shrink_memory(ordered, self.step_idx, table)

    @api
    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        value: float = 0.0,
        need_reorder: bool = False,
        dtype: VarTypeLike = "float32",
    ) -> Variable:
        """State that starts as `init` [sequences, ...], or as `value` in rows of `shape`.

        Without `need_reorder`, row k of `init` goes to the k-th longest sequence.
        """
        self._inside("memory", *([] if init is None else [init]))
        table = self._table("memory")
        if self._zero is None:
            attrs = {"shape": [1], "dtype": VarType.INT64, "value": 0.0, "force_cpu": True}
            self._zero = self._outer("zero_idx", "fill_constant", {}, attrs)
        if init is None:
            if shape is None:
                raise ArgumentError("DynamicRNN.memory has no start.", fix="give init or shape.")
            first = self._outer("in0", "read_from_array", {"X": self._first_input, "I": self._zero})
            attrs = {"shape": [-1, *shape], "value": float(value), "dtype": var_type(dtype)}
            init = self._outer("mem_init", "fill_constant_batch_size_like", {"Input": first}, attrs)
        elif need_reorder:
            init = self._reordered("dynamic_rnn_mem_init_reordered", init, table)
        array = self._outer(
            "dynamic_rnn_mem_array",
            "write_to_array",
            {"X": init, "I": self._zero},
            type=VarType.LOD_TENSOR_ARRAY,
        )
        memory = arrays.shrink_memory(arrays.array_read(array, self.step_idx), self.step_idx, table)
        self._updates[memory], self._memory_arrays[memory] = None, array
        return memory

    @api
    def update_memory(self, ex_mem: Variable, new_mem: Variable) -> None:
        """Make `new_mem` the value of `ex_mem` at the next step."""
        self._update(ex_mem, new_mem)

    @api
    def output(self, *outputs: Variable) -> None:
        """Collect these from every step, into sequences in the input's order."""
        self._inside("output", *outputs)
        for each in outputs:
            name = unique_name.generate(f"{self.helper.name}_output_array_{each.name}")
            array = self._parent.create_var(name=name, type=VarType.LOD_TENSOR_ARRAY)
            self._output_arrays.append(arrays.array_write(each, self.step_idx, array))

    def _complete(self, parent: Block, block: Block) -> Any:
        self._table("block's end")
        self._require_updates()
        with _blocks.in_block(block):
            increment(self.step_idx, 1.0, in_place=True)
            for memory, new in self._updates.items():
                arrays.array_write(new, self.step_idx, self._memory_arrays[memory])
            less_than(self.step_idx, self.max_seq_len, force_cpu=True, cond=self.cond)
        return append_while(parent, block, self.cond, is_test=False)
