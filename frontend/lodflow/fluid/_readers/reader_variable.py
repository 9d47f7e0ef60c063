"""A source as a variable of a program, and the op that reads from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.fluid._readers.sources import Queue, Source, from_arrays, from_samples
from lodflow_core.errors import api
from lodflow_fluid import unique_name
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.default_programs import default_main_program
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarType


class ReaderVariable(Variable):
    """What `layers.py_reader` returns. Copies of the program share its source."""

    source: Source

    @staticmethod
    def of(name: str, source: Source, block: Block | None = None) -> ReaderVariable:
        block = block or default_main_program().global_block()
        reader = ReaderVariable(block, VarType.READER, name, persistable=True)
        reader.source = source
        return block._add(reader)

    @property
    def queue(self) -> Queue:
        return Queue(self.source)

    @api
    def decorate_paddle_reader(self, reader: Any, places: Any = None) -> None:
        """Take batches from a reader of lists of samples, such as `paddle.batch` makes."""
        self.source.set_reader("decorate_paddle_reader", reader, from_samples)

    @api
    def decorate_tensor_provider(self, reader: Any, places: Any = None) -> None:
        """Take batches from a reader that yields one array or LoDTensor for each input."""
        self.source.set_reader("decorate_tensor_provider", reader, from_arrays)

    decorate_sample_list_generator = decorate_paddle_reader
    decorate_batch_generator = decorate_tensor_provider

    @api
    def start(self) -> None:
        """Begin an epoch. A run after its last batch raises `core.EOFException`."""
        self.source.start()

    def reset(self) -> None:
        """End the epoch, and drop what was read ahead."""
        self.source.reset()


def declare_reader(
    source: Source, name: str | None, use_double_buffer: bool, block: Block | None = None
) -> ReaderVariable:
    """The reader's variable, under the name that Fluid would give it."""
    own = unique_name.generate("create_py_reader") if name is None else f"{name}_reader"
    outer = unique_name.generate("double_buffer") if name is None else f"{name}_double_buffer"
    return ReaderVariable.of(outer if use_double_buffer else own, source, block)


def add_read_op(
    block: Block, reader: Variable, outputs: Sequence[Variable], first: bool = False
) -> None:
    if block.vars.get(reader.name) is not reader:
        reader = block._clone_variable(reader)
    add: Any = block._prepend_op if first else block.append_op
    add("read", {"Reader": reader}, {"Out": list(outputs)}, infer=False)
