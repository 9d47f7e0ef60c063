"""Readers that feed a program from within: `py_reader` and `read_file`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lodflow.fluid import unique_name
from lodflow.fluid.framework import Variable, default_main_program, in_dygraph_mode
from lodflow.fluid.var_types import VarType
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, TraceError, UnsupportedError, api

if TYPE_CHECKING:
    from lodflow.fluid.loading.readers import ReaderVariable

__all__ = ["create_py_reader_by_data", "double_buffer", "py_reader", "read_file"]


def _new_reader(
    capacity: int, inputs: list[Variable], name: str | None, use_double_buffer: bool
) -> ReaderVariable:
    from lodflow.fluid.loading import readers, sources  # the loader is slow to import

    source = sources.Source("py_reader", inputs, capacity, "decorate_paddle_reader")
    return readers.declare_reader(source, name, use_double_buffer)


def _require_static(what: str) -> None:
    if in_dygraph_mode():
        raise TraceError(
            f"{what} feeds a static program, so it has no use in dygraph.",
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
    from lodflow.fluid.loading.sources import require_inputs

    what = "create_py_reader_by_data"
    _require_static(what)
    return _new_reader(capacity, require_inputs(what, feed_list), name, use_double_buffer)


def _require_reader(what: str, reader: Any) -> Any:
    if not isinstance(reader, Variable) or reader.type != VarType.READER:
        raise ArgumentTypeError(
            f"{what}: a {type(reader).__name__} is not what layers.py_reader returns.",
            fix="a DataLoader or PyReader needs no read_file: use the variables of its feed_list.",
        )
    return reader


@api
def double_buffer(reader: ReaderVariable, place: Any = None, name: str | None = None) -> Any:
    """The same reader under another name: every reader here reads ahead already."""
    from lodflow.fluid.loading.readers import ReaderVariable

    source = _require_reader("double_buffer", reader).source
    return ReaderVariable.of(name or unique_name.generate("create_double_buffer_reader"), source)


@api
def read_file(reader: ReaderVariable) -> Any:
    """The variables that take the reader's next batch in each run: one, or a list of them."""
    from lodflow.fluid.loading.readers import add_read_op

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
