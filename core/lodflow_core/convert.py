"""Tensors from nested lists, arrays and padded arrays, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np

import lodflow_core as core
from lodflow_core import dtypes, structure
from lodflow_core.context import context, override
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    LoDError,
    LodflowError,
    ShapeError,
    api,
    plural,
)
from lodflow_core.host import product, require
from lodflow_core.lod import MAX_DEPTH, LoD, brief
from lodflow_core.program import Cut
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import leaf, mark_cut, snapshot
from lodflow_core.values import Scalar, Symbol, identical, unknown_yet

_FLOATS = (np.float16, np.float32, np.float64)

# Readers of other libraries' arrays, by the package of the array's class. They share memory.
IMPORTERS: dict[str, Callable[[Any], Tensor]] = {}


def importer_of(data: Any) -> Callable[[Any], Tensor] | None:
    found = IMPORTERS.get(type(data).__module__.partition(".")[0])
    return found if found is not None and hasattr(data, "__array__") else None


def _numeric(data: Any) -> np.ndarray:
    if getattr(data, "mask", None) is not None and np.ma.is_masked(data):
        raise DTypeError("tensor: the array has masked values.", fix="fill them with .filled().")
    if isinstance(data, Iterator | dict | set):
        raise ArgumentTypeError(
            f"tensor: the data is a {type(data).__name__}, not a list or an array.",
            fix="make a list of its values first.",
        )
    try:
        array = np.asarray(data)
    except ValueError:
        raise LoDError(
            "tensor: the data is ragged in a way that lists of sequences are not.",
            fix="use nested lists throughout, or a list of arrays [length, ...].",
        ) from None
    if not dtypes.is_supported(array.dtype):
        if any(isinstance(x, Symbol) for x in array.flat):
            raise unknown_yet("A size in this list", "use ops.stack, which takes sizes too.")
        odd = (x for x in array.flat if not isinstance(x, int | float) or abs(x) >= 2**63)
        example = next(odd, None) if array.dtype.kind in "OUS" else None
        shown = example.item() if isinstance(example, np.generic) else example
        found = f"{shown!r:.40}" if array.size and array.dtype.kind in "OUS" else array.dtype
        raise DTypeError(
            f"tensor: the data holds {found}, but a tensor holds real numbers or truth values.",
            fix="map words and labels to integer ids first, and leave out missing values.",
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def convert_array(array: np.ndarray, dtype: np.dtype, what: str = "tensor") -> np.ndarray:
    """`array` as `dtype`, refusing to change a whole number or to drop a fraction."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype.kind != "f" and (changed := converted != array).any():
        raise DTypeError(
            f"{what}: the value {array[changed].flat[0]} cannot be held as {dtype}.",
            fix="use a type that holds it, or round on purpose with .astype().",
        )
    return converted


def _is_list(item: Any) -> bool:
    return isinstance(item, list | tuple | range)


def _is_array(item: Any) -> bool:
    return hasattr(item, "__array__") and getattr(item, "ndim", 0) > 0


def _too_deep() -> LoDError:
    return LoDError(
        f"tensor: the lists nest deeper than the limit of {MAX_DEPTH} levels.",
        fix="nest them less deeply; a list may not contain itself.",
    )


def _require_shallow(items: list[Any]) -> None:
    """Look at each list once a level: unfolding one that holds itself twice would never end."""
    for _ in range(MAX_DEPTH + 1):
        lists = {id(item): item for item in items if isinstance(item, list | tuple)}
        if not lists:
            return
        items = list(chain.from_iterable(lists.values()))
    raise _too_deep()


class _HasGradients(Exception):
    """The lists hold tensors that only ops can join: tracked ones, or those of a program."""


def _needs_ops(item: Any) -> bool:
    is_tensor = isinstance(item, Tensor)
    return is_tensor and (item.block is not None or (item.tracked and context.grad_enabled))


def _opened(item: Any) -> Any:
    """An item that has nesting of its own, as lists."""
    if isinstance(item, Tensor) and item.lod is not None:
        return item.to_arrays()
    is_ragged = isinstance(item, np.ndarray) and item.dtype == object and item.ndim
    return item.tolist() if is_ragged else item


def _unnest(data: Any) -> tuple[list[list[int]], list[Any], bool]:
    """The lengths at each level of lists, their leaves, and whether those are arrays."""
    lengths: list[list[int]] = []
    items, is_shallow = list(data), False
    while items:
        kinds = set(map(type, items))
        if all(issubclass(kind, int | float | np.generic) for kind in kinds):
            break
        if any(issubclass(kind, Tensor) for kind in kinds) and any(map(_needs_ops, items)):
            raise _HasGradients
        if not is_shallow and len(set(map(id, items))) < len(items):
            _require_shallow(items)
            is_shallow = True
        items = list(map(_opened, items))
        nested = [_is_list(item) or _is_array(item) for item in items]
        if not any(nested):
            break
        if not all(nested):
            raise LoDError(
                f"tensor: at depth {len(lengths) + 1}, item {nested.index(True)} is a sequence but "
                f"item {nested.index(False)} is not.",
                fix="nest every item equally deep; a sequence of one is [value].",
            )
        if len(lengths) == MAX_DEPTH:
            raise _too_deep()
        lengths.append([len(item) for item in items])
        if any(map(_is_array, items)):
            return lengths, items, True
        items = list(chain.from_iterable(items))
    return lengths, items, False


def _join_arrays(items: list[Any]) -> np.ndarray:
    # Lists among the arrays follow the arrays' type, and an empty one has no say at all.
    arrays = [_numeric(item) for item in items if len(item) or np.ndim(item) > 1]
    typed = [np.asarray(item).dtype for item in items if _is_array(item)]
    filled = [np.asarray(item).dtype for item in items if _is_array(item) and len(item)]
    dtype = np.result_type(*(filled or typed))
    if not arrays:
        return np.empty(0, dtype)
    for array in arrays:
        if array.shape[1:] != arrays[0].shape[1:]:
            raise ShapeError(
                f"tensor: one sequence has the shape {arrays[0].shape} and another {array.shape}.",
                fix="only the first axis may vary; transpose, or nest the other axis as a list.",
            )
    return convert_array(np.concatenate(arrays), dtype)


def _join_numbers(items: list[Any], dtype: np.dtype | None) -> np.ndarray:
    """Python's numbers as int64 or float32; NumPy's scalars keep their type."""
    rows = _numeric(items)
    if not items:
        return rows.astype(dtypes.INT64 if dtype is None else dtype)
    if rows.dtype.kind in "bi" or type(items[0]) is float:
        return convert_array(rows, dtypes.FLOAT32) if rows.dtype.kind == "f" and not dtype else rows
    kinds = set(map(type, items))
    if kinds <= {int, bool}:  # NumPy turns to uint64 or float64 for those beyond int64
        if dtype is not None and dtype.kind == "f":
            return rows
        if dtype != np.uint64 or min(items) < 0:
            raise DTypeError(
                f"tensor: the value {max(items)} cannot be held as {dtype or dtypes.INT64}.",
                fix="give a floating-point dtype, or 'uint64' if no value is negative.",
            )
        return np.array(items, dtype)
    if dtype is not None or rows.dtype.kind != "f":
        return rows
    typed = {x.dtype for x in items if hasattr(x, "dtype") and x.dtype in _FLOATS}
    is_python = float in kinds or not typed
    return convert_array(rows, dtypes.FLOAT32 if is_python else np.result_type(*typed))


def _join_tensors(data: Any) -> Tensor:
    """Nested lists of tensors, joined by ops. Each tensor with rows is a sequence."""
    parts = [x if isinstance(x, Tensor) else from_data(x) for x in data]
    if all(x.ndim == 0 for x in parts):
        return core.ops.stack(parts)
    sequences = []
    for x in parts:
        count = x.lod.count(0) if x.lod is not None else x.shape[0] if x.ndim else None
        if count is None:
            raise LoDError(
                "tensor: the list holds both scalars and sequences.",
                fix="nest every item equally deep; x[None] is a sequence of one.",
            )
        lod = structure.lod_from_lengths(count)
        sequences.append(
            core.ops.with_lod(x, lod if x.lod is None else structure.nested_lods(lod, x.lod))
        )
    # An empty list has no type of its own, so it takes that of its neighbours.
    like = next(x for x in sequences if _needs_ops(x))
    for at, item in enumerate(data):
        if _is_list(item) and not len(item):
            lod = LoD.from_lengths([[0]] + [[]] * (like.lod.depth - 1))
            sequences[at] = Tensor.wrap(np.empty((0, *like.shape[1:]), like.dtype), lod)
    return core.ops.concat(sequences)


def _with_depth(x: Tensor, depth: int) -> Tensor:
    """Turn axes into LoD levels, or levels of equal lengths into axes."""
    known = 0 if x.lod is None else core.ops.sequences.known_depth("tensor", x.lod)
    if x.ndim <= depth - known > 0:
        raise _too_flat(depth)
    for _ in range(known, depth):
        lengths = core.ops.full(x.shape[:1], x.shape[1], dtypes.INT64)
        x = core.ops.sequence_unpad(x, lengths)
    for _ in range(depth, known):
        rows, x = x.shape[0], core.ops.sequence_pad(x)
        require(
            rows == product(x.shape[:2]),
            lambda: LoDError(
                f"tensor: the sequences differ in length, so they need more than "
                f"{plural(depth, 'LoD level')}.",
                fix="pad them with ops.sequence_pad, or take the packed rows with .values.",
            ),
        )
    return x


def _too_flat(depth: int) -> LoDError:
    return LoDError(
        f"tensor: the data is not nested deep enough for {plural(depth, 'LoD level')}.",
        fix="a batch of one sequence is [sequence]; for packed rows, give lengths=.",
    )


def _from_lists(
    data: Any, dtype: np.dtype | None, lod_depth: int | None, prefer_dense: bool
) -> tuple[np.ndarray, LoD | None]:
    lengths, items, are_arrays = _unnest(data)
    if are_arrays:
        rows, natural = _join_arrays(items), len(lengths)
    else:
        rows = _join_numbers(items, dtype)
        is_float = (rows.dtype if dtype is None else dtype).kind == "f"
        natural = 0 if is_float and items else len(lengths)
    ragged = max((n + 1 for n, level in enumerate(lengths) if len(set(level)) > 1), default=0)
    depth = max(ragged, 0 if prefer_dense else natural) if lod_depth is None else lod_depth
    if depth < ragged:
        raise LoDError(
            f"tensor: the lists at depth {ragged} differ in length ({brief(lengths[ragged - 1])}), "
            f"so they need {plural(ragged, 'LoD level')}, not {depth}.",
            fix="make their lengths equal, or take them as sequences: lodflow.tensor(data).",
        )
    if depth > len(lengths) and not len(rows) and not are_arrays:
        lengths += [[] for _ in range(depth - len(lengths))]
    count = sum(lengths[depth - 1]) if 0 < depth <= len(lengths) else len(data)
    inner = [level[0] for level in lengths[depth:]]
    rows = rows.reshape(count, *inner, *rows.shape[1:]) if inner else rows
    return _axes_as_levels(rows, lengths[:depth], depth)


def _axes_as_levels(
    rows: np.ndarray, lengths: list[Any], depth: int
) -> tuple[np.ndarray, LoD | None]:
    """Turn leading axes into LoD levels of equal lengths, until there are `depth` levels."""
    if rows.ndim <= depth - len(lengths) > 0:
        raise _too_flat(depth)
    while len(lengths) < depth:
        lengths = [*lengths, np.full(rows.shape[0], rows.shape[1])]
        rows = rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])
    return rows, LoD.from_lengths(lengths) if depth else None


def _converted(x: Tensor, dtype: np.dtype | None, lod_depth: int | None) -> Tensor:
    x = snapshot(x) if dtype is None else core.ops.cast(snapshot(x), dtype)
    return x if lod_depth is None else _with_depth(x, lod_depth)


def from_data(
    data: Any, dtype: np.dtype | None = None, lod_depth: int | None = None, dense: bool = False
) -> Tensor:
    """A tensor that may share memory with `data`. With `dense`, only ragged lists get a LoD."""
    rows: np.ndarray | None
    if _is_list(data):
        try:
            rows, lod = _from_lists(data, dtype, lod_depth, dense)
        except _HasGradients:
            rows = None
        if rows is None:
            _require_shallow(list(data))
            return _converted(_join_tensors(data), dtype, lod_depth)
    elif isinstance(data, np.ndarray) and data.dtype == object and data.ndim:
        return from_data(data.tolist(), dtype, lod_depth, dense)
    elif (importer := importer_of(data)) is not None:
        with override(scope=None):
            x = importer(data)
            x = x if lod_depth is None else _with_depth(x, lod_depth)
            result = Tensor.wrap(convert_array(np.asarray(x), dtype or x.dtype), x.lod)
        if type(x.node) is Cut:
            mark_cut(result, x.node)
        return result
    else:
        rows = _join_numbers([data], dtype).reshape(()) if type(data) is int else _numeric(data)
        if type(data) is float and dtype is None:
            dtype = dtypes.FLOAT32
        rows, lod = _axes_as_levels(rows, [], lod_depth or 0)
    return Tensor.wrap(rows if dtype is None else convert_array(rows, dtype), lod)


def check_covers(what: str, lod: Any, x: Tensor) -> None:
    """Require `lod` to divide exactly the rows of `x`."""
    if x.ndim == 0:
        raise LoDError(f"{what}: a scalar has no rows for a LoD to divide.", fix="pass an array.")
    rows = lod.rows
    require(
        rows == x.shape[0],
        lambda: LoDError(
            f"{what}: the LoD covers {plural(rows, 'row')}, but the data has {x.shape[0]}.",
            f"The LoD is {lod}.",
            fix="make the lengths add up to the number of rows; offsets go in offsets=.",
        ),
    )


def given_lod(what: str, **ways: Any) -> Any:
    """The LoD described by at most one of `lengths`, `offsets` and `lod`; others are exclusive."""
    used = [name for name, value in ways.items() if value is not None]
    if len(used) > 1:
        raise ArgumentError(f"{what}: both {used[0]}= and {used[1]}= are given.", fix="give one.")
    lengths, offsets, lod = ways.get("lengths"), ways.get("offsets"), ways.get("lod")
    if isinstance(lengths, Tensor):
        host_lengths = core.ops.to_host(core.ops.require_integer(what, lengths, "the lengths"))
        inner = structure.lod_from_lengths(host_lengths)
        return inner if lengths.lod is None else structure.nested_lods(lengths.lod, inner)
    if lengths is not None:
        return LoD.from_lengths(lengths)
    return LoD(offsets) if offsets is not None else core.ops.as_lod(what, lod)


@api
def tensor(
    data: Any,
    dtype: Any = None,
    *,
    lengths: Any = None,
    offsets: Any = None,
    lod: LoD | None = None,
    lod_depth: int | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make a tensor from a copy of `data`.

    - Nested lists of integers are sequences, whatever their lengths: `[[4, 8], [], [15]]`.
    - Nested lists of floats get a LoD level down to the deepest that varies in length, so
      `[[1., 2.], [3., 4.]]` is a matrix.
    - In a list of arrays [length, ...], each array is a sequence.
    - Arrow list arrays, Awkward arrays and PyTorch's nested tensors keep their nesting.
    - `lod_depth` sets the number of levels instead; 0 gives a dense tensor.
    - Packed rows [rows, ...] are cut by `lengths`, `offsets` (one list, or one a level) or `lod`.

    Python floats become float32 and ints int64; arrays keep their type unless `dtype` is given.
    Gradients flow through to tensors in `data`, unless `requires_grad` makes the result a source.
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if lod_depth is not None:
        lod_depth = core.ops.inputs.whole_number("tensor", "lod_depth", lod_depth)
        if lod_depth > MAX_DEPTH:
            raise ArgumentError(
                f"tensor: lod_depth is {lod_depth}.", fix=f"give an int from 0 to {MAX_DEPTH}."
            )
    chosen = given_lod("tensor", lengths=lengths, offsets=offsets, lod=lod, lod_depth=lod_depth)
    data = core.ops.inputs.as_tensor("tensor", data) if isinstance(data, Scalar) else data
    if isinstance(data, Tensor):
        result = _converted(data, dtype, lod_depth)
    else:
        result = from_data(data, dtype, lod_depth if chosen is None else 0)
        if not _is_list(data) and result.block is None and not result.requires_grad:
            result.storage = np.array(result.storage, order="C")
    if chosen is not None:
        check_covers("tensor", chosen, result)
        result = core.ops.with_lod(result, chosen)
    if core.ops.inputs.flag("tensor", "requires_grad", requires_grad):
        result = leaf(core.ops.require_float("tensor(requires_grad=True)", result), tracked=True)
    return result


def variable_array(value: Any, dtype: Any) -> np.ndarray:
    """The array of a new Variable, which it alone owns."""
    if isinstance(value, Tensor):
        value = (value if value.lod is None else _with_depth(value, 0)).numpy()
    with override(grad_enabled=False):
        found = from_data(value, None if dtype is None else dtypes.as_dtype(dtype), 0)
    return np.array(found, order="C")


def nest(rows: Any, lod: LoD | None) -> Any:
    """Cut a list or an array of rows into nested lists."""
    for offsets in reversed(lod.offsets if lod is not None else ()):
        rows = [rows[start:stop] for start, stop in pairwise(offsets.tolist())]
    return rows


def to_padded(x: Tensor, value: float) -> tuple[np.ndarray, Any]:
    lod = core.ops.lod_of(x, "to_padded")
    rows = np.asarray(x)
    sizes = [lod.longest(level) for level in range(lod.depth)]
    with override(scope=None):
        row = Tensor.spec(x.dtype, x.shape[1:])
        fill = np.asarray(core.ops.shapes.stretchable("to_padded", "value", value, row))
    padded = np.full((lod.count(0), *sizes, *rows.shape[1:]), fill)
    padded[structure.padded_rows(lod, *sizes) >= 0] = rows
    lengths = [lod.lengths(level).copy() for level in range(lod.depth)]
    return padded, lengths[0] if lod.depth == 1 else lengths


@api
def from_padded(padded: Any, lengths: Any, dtype: Any = None) -> Tensor:
    """Make a tensor from `padded` [sequences, longest, ...] and `lengths` [sequences].

    For more levels, `padded` has a further axis a level and `lengths` is one list a level.
    """
    padded = tensor(padded, dtype, lod_depth=0)
    if padded.ndim == 1 and identical(padded.shape[0], 0):  # `[]` is a batch of no sequences
        padded = padded.reshape(0, 0)
    try:
        return core.ops.sequence_unpad(padded, lengths)
    except LodflowError as error:
        error.cause = error.cause.replace("sequence_unpad:", "from_padded:")
        raise
