"""Tensors to and from DLPack, Arrow, Awkward and PyTorch, sharing memory where the layouts agree.

Rows are shared. Offsets are copied on the way in, since a LoD is checked once and then trusted.
"""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from lodflow import _torch_gradients
from lodflow_core import dtypes
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    LoDError,
    ShapeError,
    api,
)
from lodflow_core.host import spans
from lodflow_core.lod import MAX_DEPTH, LoD
from lodflow_core.plugins import current_backend
from lodflow_core.primitives import IMPORTERS, as_tensor, check_covers, from_data, given_lod
from lodflow_core.tensor import DLPACK_CPU, Tensor, TensorLike
from lodflow_ops import functional as ops

__all__ = [
    "from_arrow",
    "from_awkward",
    "from_dlpack",
    "from_torch",
    "to_arrow",
    "to_awkward",
    "to_torch",
]

_NUMBERS_ONLY = "convert it to bool, integers, float16, float32 or float64 first."


def _library(caller: str, name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ArgumentError(
            f"{caller} needs the package {name}, which is not installed.", fix=f"pip install {name}"
        ) from None


def _not_a(caller: str, kind: str, value: object) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{caller}: a {type(value).__name__} is not {kind}.",
        fix="lodflow.tensor(data) takes lists and NumPy arrays.",
    )


def _adopted(caller: str, rows: np.ndarray, lod: LoD | None = None) -> Tensor:
    if not dtypes.is_supported(rows.dtype):
        raise DTypeError(f"{caller}: a tensor cannot hold {rows.dtype}.", fix=_NUMBERS_ONLY)
    x = Tensor.wrap(np.require(rows, requirements="A"), lod)
    if lod is not None:
        check_covers(caller, lod, x)
    return x


def _host_array(source: Any, **options: Any) -> np.ndarray:
    """`np.from_dlpack`, which does not know bfloat16."""
    name = str(getattr(source, "dtype", ""))
    if name == "torch.bfloat16":
        bits = source.view(importlib.import_module("torch").int16)
        return np.from_dlpack(bits, **options).view(dtypes.bfloat16())
    return np.asarray(source) if name == "bfloat16" else np.from_dlpack(source, **options)


def _shared_values(caller: str, source: Any) -> Tensor:
    if not hasattr(source, "__dlpack__"):
        raise _not_a(caller, "an array that supports DLPack", source)
    device = current_backend().device
    try:
        if source.__dlpack_device__()[0] == DLPACK_CPU[0]:
            return _adopted(caller, _host_array(source))
        if hasattr(device, "from_dlpack"):
            data = device.from_dlpack(source)
            dtypes.as_dtype(data.dtype)
            return Tensor.wrap(data, None, device)
        return _adopted(caller, _host_array(source, device="cpu"))
    except DTypeError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if "dtype" in str(error):
            found = getattr(source, "dtype", "its type")
            raise DTypeError(
                f"{caller}: a tensor cannot hold {found}.", fix=_NUMBERS_ONLY
            ) from None
        raise ArgumentError(
            f"{caller}: the {type(source).__name__} cannot be shared: {str(error).rstrip('.')}.",
            fix="pass a dense array without gradients, or copy it with lodflow.tensor.",
        ) from None


@api
def from_dlpack(
    source: Any, *, lengths: Any = None, offsets: Any = None, lod: LoD | None = None
) -> Tensor:
    """A tensor on the memory of any array with `__dlpack__`, which must not change afterwards.

    Its rows [rows, ...] may be cut by `lengths`, `offsets` or `lod`, as in `lodflow.tensor`.
    """
    chosen = given_lod("from_dlpack", lengths=lengths, offsets=offsets, lod=lod)
    x = _shared_values("from_dlpack", source)
    if chosen is None:
        return x
    check_covers("from_dlpack", chosen, x)
    return ops.with_lod(x, chosen)


def _one_arrow_array(caller: str, source: Any) -> Any:
    import pyarrow as pa

    if not isinstance(source, pa.Array | pa.ChunkedArray):
        if hasattr(source, "__arrow_c_array__"):
            source = pa.array(source)
        elif hasattr(source, "__arrow_c_stream__"):
            source = pa.chunked_array(source)
        else:
            raise _not_a(caller, "an Arrow array", source)
    if isinstance(source, pa.ChunkedArray):
        source = source.chunk(0) if source.num_chunks == 1 else source.combine_chunks()
    try:
        source.validate(full=True)
    except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
        raise LoDError(
            f"{caller}: the Arrow array is malformed: {str(error)[:160]}.",
            fix="build it with offsets that never fall and stay within its values.",
        ) from None
    return source


def _arrow_rows(caller: str, array: Any) -> np.ndarray:
    import pyarrow as pa

    kind = array.type
    if pa.types.is_null(kind):  # only empty lists are left, which Arrow gives no type
        return np.empty(0, dtypes.INT64)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False)  # copies only truth values, which are bits
    raise DTypeError(
        f"{caller}: the array holds {str(kind)[:80]}, but a tensor holds numbers or truth values.",
        fix="take one column or field at a time."
        if pa.types.is_struct(kind)
        else "map words and labels to integer ids first.",
    )


def _from_arrow(caller: str, source: Any) -> Tensor:
    import pyarrow as pa

    ragged = pa.ListArray, pa.LargeListArray, pa.ListViewArray, pa.LargeListViewArray
    array = _one_arrow_array(caller, source)
    lengths: list[np.ndarray] = []
    shape = [len(array)]  # fixed sizes are axes, unless a ragged level turns up inside them
    while True:
        if array.null_count:
            raise DTypeError(
                f"{caller}: item {array.is_null().index(True)} at depth "
                f"{len(lengths) + len(shape) - 1} is missing, but a tensor has no missing values.",
                fix="fill or drop the missing values first.",
            )
        if len(lengths) + len(shape) > MAX_DEPTH + 1:
            raise LoDError(f"{caller}: the lists nest deeper than the limit of {MAX_DEPTH} levels.")
        if isinstance(array, pa.FixedShapeTensorArray):
            return _with_lengths(caller, _shaped_rows(caller, array, shape), lengths)
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif isinstance(array, pa.DictionaryArray):
            array = array.dictionary_decode()
        elif isinstance(array, pa.FixedSizeListArray):
            shape.append(array.type.list_size)
            array = array.flatten()
        elif isinstance(array, ragged):
            for axis in range(1, len(shape)):
                lengths.append(np.full(np.prod(shape[:axis]), shape[axis]))
            lengths.append(array.value_lengths().to_numpy())
            array = array.flatten()  # a view of just the values that a slice covers
            shape = [len(array)]
        else:
            return _with_lengths(caller, _arrow_rows(caller, array).reshape(shape), lengths)


def _shaped_rows(caller: str, array: Any, shape: list[int]) -> np.ndarray:
    """The rows of Arrow's tensor type, whose axes may be stored in another order."""
    rows = np.asarray(_from_arrow(caller, array.storage)).reshape(*shape, *array.type.shape)
    order = array.type.permutation or range(len(array.type.shape))
    return rows.transpose(*range(len(shape)), *(len(shape) + axis for axis in order))


def _with_lengths(caller: str, rows: np.ndarray, lengths: list[np.ndarray]) -> Tensor:
    return _adopted(caller, rows, LoD.from_lengths(lengths) if lengths else None)


@api
def from_arrow(array: Any) -> Tensor:
    """A tensor on the values of an Arrow array, or of anything that exports one.

    Each level of lists is a LoD level, and fixed-size lists inside them are the axes of a row.
    """
    return _from_arrow("from_arrow", array)


def _host_rows(caller: str, x: TensorLike) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
    """The rows in C order, and the offsets from the innermost level outwards."""
    x = as_tensor(caller, x)
    if x.ndim == 0:
        raise ShapeError(f"{caller}: a scalar has no rows.", fix="add an axis with x[None].")
    if dtypes.is_bfloat16(x.dtype):
        raise DTypeError(f"{caller}: its arrays cannot hold bfloat16.", fix=_NUMBERS_ONLY)
    return np.ascontiguousarray(x), () if x.lod is None else x.lod.offsets[::-1]


@api
def to_arrow(x: TensorLike) -> Any:
    """A `pyarrow` array on the memory of `x`.

    Each LoD level is a `large_list`, and each axis of a row a `fixed_size_list`.
    """
    import pyarrow as pa

    rows, levels = _host_rows("to_arrow", x)
    array = pa.array(rows.reshape(-1))
    for axis in range(rows.ndim - 1, 0, -1):  # from_arrays cannot count lists of size 0
        kind, count = pa.list_(array.type, rows.shape[axis]), int(np.prod(rows.shape[:axis]))
        array = pa.Array.from_buffers(kind, count, [None], children=[array])
    for offsets in levels:
        array = pa.LargeListArray.from_arrays(pa.array(offsets), array)
    return array


@api
def from_awkward(array: Any) -> Tensor:
    """A tensor on the values of an Awkward array: `var` dimensions become LoD levels."""
    awkward = _library("from_awkward", "awkward")
    if not isinstance(array, awkward.Array | awkward.contents.Content):
        raise _not_a("from_awkward", "an Awkward array", array)
    try:
        converted = awkward.to_arrow(array, extensionarray=False)
    except (NotImplementedError, TypeError):
        raise DTypeError(
            f"from_awkward: a tensor cannot hold {str(awkward.type(array))[:80]}.",
            fix=_NUMBERS_ONLY,
        ) from None
    return _from_arrow("from_awkward", converted)


@api
def to_awkward(x: TensorLike) -> Any:
    """An Awkward array on the memory of `x`, with a `var` dimension for each LoD level."""
    awkward = _library("to_awkward", "awkward")
    rows, levels = _host_rows("to_awkward", x)
    layout = awkward.contents.NumpyArray(rows)
    for offsets in levels:
        layout = awkward.contents.ListOffsetArray(awkward.index.Index64(offsets), layout)
    return awkward.Array(layout)


def _torch_values(values: Any) -> Tensor:
    x = _shared_values("from_torch", values.detach().resolve_neg())
    if values.requires_grad:
        _torch_gradients.mark_import(x, values)
    return x


@api
def from_torch(tensor: Any) -> Tensor:
    """A tensor on the memory of a PyTorch tensor. A gradient that has to cross is an error.

    A nested tensor [sequences, j, ...] gives rows [rows, ...] with one LoD level.
    """
    torch = _library("from_torch", "torch")
    if not isinstance(tensor, torch.Tensor):
        raise _not_a("from_torch", "a PyTorch tensor", tensor)
    if not tensor.is_nested:
        return _torch_values(tensor)
    if tensor.layout != torch.jagged:
        return from_data([_torch_values(each) for each in tensor.unbind()], lod_depth=1)
    if isinstance(tensor.shape[1], int):
        raise ShapeError(
            f"from_torch: the ragged axis of {tuple(tensor.shape)} is not axis 1.",
            fix="transpose it to [sequences, ragged, ...] first.",
        )
    rows, offsets = _torch_values(tensor.values()), np.array(tensor.offsets().tolist())
    has_gaps = tensor.lengths() is not None
    lod = LoD.from_lengths([tensor.lengths().tolist() if has_gaps else np.diff(offsets)])
    starts = offsets[: lod.count()]
    if len(starts) and (starts.min() < 0 or (starts + lod.lengths()).max() > rows.shape[0]):
        raise LoDError(
            f"from_torch: the sequences reach outside the {rows.shape[0]} rows of values.",
            fix="build the nested tensor with offsets that lie within its values.",
        )
    if has_gaps:
        rows = rows[spans(starts, lod.lengths())[1]]
    elif lod.rows != rows.shape[0]:
        rows = _torch_values(tensor.values()[offsets[0] : offsets[-1]])
    return ops.with_lod(rows, lod)


def _torch_view(torch: Any, x: Tensor) -> Any:
    if not dtypes.is_bfloat16(x.dtype) or x._is_on_accelerator():
        return torch.from_dlpack(x)
    bits = Tensor.wrap(np.asarray(x).view(np.int16))  # NumPy cannot export bfloat16
    return torch.from_dlpack(bits).view(torch.bfloat16)


@api
def to_torch(x: TensorLike) -> Any:
    """A PyTorch tensor on the memory of `x`, which must not be written to.

    If `x` has a gradient, PyTorch's `backward` through the result is an error.
    Rows [rows, ...] with one LoD level give a jagged tensor [sequences, j, ...].
    """
    torch, x = _library("to_torch", "torch"), as_tensor("to_torch", x)
    values = _torch_gradients.mark_export(_torch_view(torch, x), x)
    if x.lod is None:
        return values
    if x.lod.depth > 1:
        raise LoDError(
            f"to_torch: the tensor has {x.lod.depth} LoD levels, but a jagged tensor has one.",
            fix="keep one, as in lodflow.tensor(x.values, offsets=x.lod.offsets[-1]).",
        )
    return torch.nested.nested_tensor_from_jagged(
        values,
        torch.tensor(x.lod.offsets[0], device=values.device),
        min_seqlen=int(x.lod.lengths().min(initial=x.lod.longest())),
        max_seqlen=x.lod.longest(),
    )


IMPORTERS.update(pyarrow=from_arrow, awkward=from_awkward, torch=from_torch)
