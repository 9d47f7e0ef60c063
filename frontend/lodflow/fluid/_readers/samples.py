"""A batch from its samples' values, shaped by what an input declares."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from lodflow_core.base import listed, shorten
from lodflow_core.errors import DTypeError, FeedError, plural
from lodflow_core.lod import LoD
from lodflow_core.primitives import convert_array
from lodflow_core.tensor import Tensor
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import numpy_dtype

_UNBATCHED = (
    "a batch is a list of samples, and a sample has one value for each input. Group single "
    "samples with paddle.batch(reader, size); give whole arrays to set_batch_generator "
    "(decorate_batch_generator, decorate_tensor_provider)."
)


def is_sequence(value: Any) -> bool:
    is_text = isinstance(value, str | bytes | Mapping)
    return not is_text and hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def in_words(value: Any) -> str:
    if isinstance(value, np.ndarray | Tensor):
        return f"an array of shape {value.shape}"
    return f"a {type(value).__name__} of {len(value)}" if is_sequence(value) else shorten(value)


def columns_of(batch: Any, names: Sequence[str] | None) -> list[Sequence[Any]]:
    """The values of a list of samples, by input. Without `names`, the first sample sets a count."""
    if not isinstance(batch, Iterable) or isinstance(batch, str | bytes | Mapping):
        raise FeedError(f"A batch is {in_words(batch)}, not a list of samples.", fix=_UNBATCHED)
    samples, count = list(batch), None if names is None else len(names)
    for at, sample in enumerate(samples):
        if isinstance(sample, Mapping) and names is not None and sample.keys() >= set(names):
            sample = samples[at] = [sample[name] for name in names]
        is_row = type(sample) is tuple or is_sequence(sample)
        count = len(sample) if count is None and is_row else count
        if not is_row or len(sample) != count:
            wanted = "a tuple" if count is None else plural(count, "value")
            inputs = "" if names is None else f", for {listed(names)}"
            raise FeedError(
                f"Sample {at} of a batch is {in_words(sample)}, but it must be {wanted}{inputs}.",
                fix=_UNBATCHED if at == 0 else "give every sample one value for each input.",
            )
    return list(zip(*samples, strict=True)) if samples else [()] * (count or 0)


def _misfit(variable: Variable, problem: str, fix: str | None) -> FeedError:
    return FeedError(
        f"The input {variable.name!r} cannot take this batch: {problem}.",
        f"It was declared at {variable.site}" if variable.site else "",
        fix=fix,
    )


def _odd_one(values: Sequence[Any], noun: str) -> str:
    """Say why NumPy could not stack these values."""
    shapes = []
    for at, value in enumerate(values):
        try:
            shapes.append(np.shape(value))
        except ValueError:
            return f"{noun} {at} holds lists of different lengths"
        if shapes[-1] != shapes[0]:
            return f"{noun} 0 has the shape {shapes[0]}, but {noun} {at} has {shapes[-1]}"
    return "its values are not numbers"


def _unnested(variable: Variable, values: Any) -> tuple[list[list[int]], Any]:
    lengths = []
    for level in range(variable.lod_level):
        kinds = set(map(type, values))
        if not (kinds <= {list, tuple} or all(map(is_sequence, values))):
            odd = next(value for value in values if not is_sequence(value))
            raise _misfit(
                variable,
                f"it has lod_level={variable.lod_level}, but {shorten(odd)} stands where a "
                f"sequence of level {level} belongs",
                "nest each sample's value once for each LoD level; a sequence of one is [value].",
            )
        lengths.append(list(map(len, values)))
        filled = [value for value in values if len(value)]
        if kinds == {np.ndarray} and len({value.shape[1:] for value in filled}) == 1:
            values = np.concatenate(filled)
        else:
            values = list(chain.from_iterable(values))
    return lengths, values


def _as_type(variable: Variable, rows: np.ndarray) -> np.ndarray:
    dtype = numpy_dtype(variable.dtype)
    try:
        if rows.dtype.kind in "US":  # fields of a line that were split but not parsed
            return rows.astype(dtype)
        if rows.dtype.kind == "O":
            rows = np.array(rows.tolist())
        if rows.dtype.kind not in "biuf":
            odd = next((x for x in rows.flat if not isinstance(x, int | float)), rows.flat[0])
            raise TypeError(f"it holds {shorten(odd)}")
        return convert_array(rows, dtype, "")
    except DTypeError as error:
        raise _misfit(variable, error.cause.strip(": ."), error.fix) from None
    except (TypeError, ValueError, OverflowError) as error:
        fix = f"give numbers that {dtype} can hold."
        raise _misfit(variable, str(error).replace("np.str_", "")[:120], fix) from None


def _shaped(variable: Variable, rows: np.ndarray, noun: str) -> np.ndarray:
    """Give `rows` the declared shape if their rank differs from it, as Fluid does."""
    shape, count = variable.shape, len(rows)
    if rows.ndim == len(shape) or not shape or shape.count(-1) > 1:
        return rows
    known = math.prod(size for size in shape if size >= 0)
    if -1 in shape and known:
        shape = tuple(rows.size // known if size < 0 else size for size in shape)
    splits_rows = shape[0] > count and not variable.lod_level
    keeps_rows = shape[0] == count or splits_rows or variable.shape[0] >= 0
    if math.prod(shape) != rows.size or not keeps_rows:
        raise _misfit(
            variable,
            f"it has the shape {variable.shape}, but each {noun} has "
            f"{plural(math.prod(rows.shape[1:]), 'value')}",
            f"give each {noun} that shape without its first size. If the reader yields single "
            "samples, group them with paddle.batch.",
        )
    return rows.reshape(shape)


def joined(variable: Variable, values: Sequence[Any]) -> Tensor:
    """One tensor of the values that a batch's samples have for `variable`, in memory of its own."""
    lengths, items = _unnested(variable, values)
    noun = "row" if lengths else "sample"
    try:
        rows = items if isinstance(items, np.ndarray) and lengths else np.array(items)
    except ValueError:
        raise _misfit(
            variable,
            _odd_one(items, noun),
            f"pad them to one shape, or declare the input with lod_level={len(lengths) + 1}.",
        ) from None
    rows = _shaped(variable, _as_type(variable, rows), noun)
    return Tensor.wrap(rows, LoD.from_lengths(lengths) if lengths else None)


def stacked(place: int, values: Sequence[Any]) -> np.ndarray:
    """The same where nothing is declared, as in dygraph."""
    try:
        return np.array(values)
    except ValueError:
        raise FeedError(
            f"Value {place} of the samples cannot be stacked: {_odd_one(values, 'sample')}.",
            fix="pad them to one shape, or yield whole batches from a batch generator.",
        ) from None
