"""Layers that bring data into a program: `data`, `load`, `py_reader` and `read_file`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lodflow.fluid.data import declare_input
from lodflow.fluid.layer_helper import LayerHelper
from lodflow_core import files
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, TraceError, UnsupportedError, api
from lodflow_fluid import unique_name
from lodflow_fluid.graph.default_programs import default_main_program, in_dygraph_mode
from lodflow_fluid.graph.variable import Variable, declared_shape
from lodflow_fluid.var_types import VarType, VarTypeLike

__all__ = ["create_py_reader_by_data", "data", "double_buffer", "load", "py_reader", "read_file"]

if TYPE_CHECKING:
    from lodflow.fluid._readers.reader_variable import ReaderVariable


def _new_reader(
    capacity: int, inputs: list[Variable], name: str | None, use_double_buffer: bool
) -> ReaderVariable:
    from lodflow.fluid._readers import (
        reader_variable,
        sources,  # the loader is slow to import
    )

    source = sources.Source("py_reader", inputs, capacity, "decorate_paddle_reader")
    return reader_variable.declare_reader(source, name, use_double_buffer)


def _require_static(op_name: str) -> None:
    if in_dygraph_mode():
        raise TraceError(
            f"{op_name} feeds a static program, so it has no use in dygraph.",
            fix="loop over fluid.io.DataLoader.from_generator(capacity=...).",
        )


@api
def py_reader(
    capacity: int,
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[Any],
    lod_levels: Sequence[int] | None = None,
    name: str | None = None,
    use_double_buffer: bool = True,
) -> ReaderVariable:
    """A reader of batches with these shapes, which keeps up to `capacity` of them ready.

    Give it data with `decorate_paddle_reader` (lists of samples) or `decorate_tensor_provider`
    (arrays), take its variables with `read_file`, and `start()` it before each epoch.
    """
    _require_static("py_reader")
    given = {"shapes": shapes, "dtypes": dtypes}
    given |= {} if lod_levels is None else {"lod_levels": lod_levels}
    is_listed = all(isinstance(each, list | tuple) and each for each in given.values())
    if not is_listed or len(set(map(len, given.values()))) > 1:
        found = ", ".join(f"{key}={value!r:.60}" for key, value in given.items())
        raise ArgumentError(
            f"py_reader: {found} are not lists of one length.",
            fix="give one entry in each for every input: shapes=[[-1, 3]], dtypes=['float32'].",
        )
    levels = [whole_number("py_reader", "a LoD level", n) for n in lod_levels or [0] * len(shapes)]
    block = default_main_program().global_block()
    inputs = [
        Variable(
            block,
            name=f"{name or 'py_reader'}[{at}]",
            shape=shape,
            dtype=dtype,
            lod_level=n,
            is_listed=False,
        )
        for at, (shape, dtype, n) in enumerate(zip(shapes, dtypes, levels, strict=True))
    ]
    return _new_reader(capacity, inputs, name, use_double_buffer)


@api
def create_py_reader_by_data(
    capacity: int,
    feed_list: Sequence[Variable],
    name: str | None = None,
    use_double_buffer: bool = True,
) -> ReaderVariable:
    """`py_reader` with the shapes, types and LoD levels of the variables in `feed_list`."""
    from lodflow.fluid._readers.sources import require_inputs

    op_name = "create_py_reader_by_data"
    _require_static(op_name)
    return _new_reader(capacity, require_inputs(op_name, feed_list), name, use_double_buffer)


def _require_reader(op_name: str, reader: Any) -> Any:
    if not isinstance(reader, Variable) or reader.type != VarType.READER:
        raise ArgumentTypeError(
            f"{op_name}: a {type(reader).__name__} is not what layers.py_reader returns.",
            fix="a DataLoader or PyReader needs no read_file: use the variables of its feed_list.",
        )
    return reader


@api
def double_buffer(reader: ReaderVariable, place: Any = None, name: str | None = None) -> Any:
    """The same reader under another name: every reader here reads ahead already."""
    from lodflow.fluid._readers.reader_variable import ReaderVariable

    source = _require_reader("double_buffer", reader).source
    return ReaderVariable.of(name or unique_name.generate("create_double_buffer_reader"), source)


@api
def read_file(reader: ReaderVariable) -> Any:
    """The variables that take the reader's next batch in each run: one, or a list of them."""
    from lodflow.fluid._readers.reader_variable import add_read_op

    inputs = _require_reader("read_file", reader).source.inputs
    block, prefix = default_main_program().current_block(), unique_name.generate("read_file")
    if block.idx:
        raise UnsupportedError(
            "read_file cannot stand inside a loop or a branch: a run reads one batch.",
            fix="call it before the block, and use its variables inside.",
        )
    outputs = [
        block.create_var(
            name=unique_name.generate(f"{prefix}.tmp"),
            shape=each.shape,
            dtype=each.dtype,
            lod_level=each.lod_level,
            stop_gradient=True,
        )
        for each in inputs
    ]
    add_read_op(block, reader, outputs)
    return outputs[0] if len(outputs) == 1 else outputs


@api
def data(
    name: str,
    shape: Any,
    append_batch_size: bool = True,
    dtype: VarTypeLike = "float32",
    lod_level: int = 0,
    type: VarType = VarType.LOD_TENSOR,
    stop_gradient: bool = True,
) -> Variable:
    """Declare an input of [-1, *shape], or of `shape` if that has a -1 or without the batch.

    Unlike `fluid.data`, it does not hold its feeds to the shape.
    """
    sizes = declared_shape(name, shape)
    if append_batch_size and all(size >= 0 for size in sizes):
        sizes = (-1, *sizes)
    fields = {"dtype": dtype, "type": type, "stop_gradient": stop_gradient}
    return declare_input(name, sizes, lod_level, **fields)


@api
def load(
    out: Variable, file_path: str | os.PathLike[str], load_as_fp16: bool | None = None
) -> None:
    """Give `out` the contents of a parameter file, which is read each time the program runs."""
    attrs = {"file_path": str(files.as_path("load: file_path", file_path))}
    helper = LayerHelper("load")
    # The file is read before the run, so an assignment makes it take effect at this point.
    read = helper.main_program.global_block().create_var(
        dtype="float16" if load_as_fp16 else out.dtype, shape=out.shape or None, stop_gradient=True
    )
    read.block.append_op("load", {}, {"Out": read}, {**attrs, "load_as_fp16": bool(load_as_fp16)})
    helper.append_op("assign", {"X": read}, {"Out": out})
