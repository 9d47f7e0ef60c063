"""What the translations of dense op types share: Fluid's rules for LoD, sizes and ids."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lodflow_core import dtypes
from lodflow_core.base import one_of
from lodflow_core.errors import ArgumentError, DTypeError, ShapeError
from lodflow_core.host import host_op, product, require
from lodflow_core.ir import Dim, Shape, SymbolicLoD, identical, record
from lodflow_core.lod import LoD
from lodflow_core.primitives import (
    RANGE_REPORT_FIELDS,
    RangeReport,
    check_range,
    checked_ids,
    require_integer,
    reshaped,
    subject,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_fluid.host_tensors import size_of, sizes_of
from lodflow_ops import functional as ops

MAX_CHANCE = 1.01  # a sum of probabilities may be rounded to a little over 1


def bare(x: Tensor) -> Tensor:
    """`x` without its LoD. Fluid pairs rows by position and never compares two inputs' LoDs."""
    return view(x, x.shape, None)


def rows_of(x: Tensor, result: Tensor) -> Tensor:
    """`result`, which has one row for each row of `x`, under the LoD of `x`."""
    return view(result, (x.shape[0], *result.shape[1:]), x.lod)


@host_op("lod_if_it_covers", lambda lod, rows: SymbolicLoD(None))
def _lod_if_it_covers(lod: LoD | None, rows: int) -> LoD | None:
    return lod if lod is not None and lod.rows == rows else None


def lod_if_rows_stay(x: Tensor, result: Tensor) -> Tensor:
    """`result` under the LoD of `x` if it has as many rows, which may show only in a run."""
    if x.lod is None or identical(x.shape[0], result.shape[0]):
        return view(result, result.shape, x.lod)
    return view(result, result.shape, _lod_if_it_covers(x.lod, result.shape[0]))


def in_shape(x: Tensor, shape: Shape) -> Tensor:
    """The elements of `x` in a shape that fits. The LoD stays if the row count does."""
    if x.lod is None or not shape:
        return reshaped(x, shape or (1,))
    old, new = product(x.shape[1:]), product(shape[1:])
    if isinstance(old, int) and isinstance(new, int) and (old or new):
        return reshaped(x, (x.shape[0], *shape[1:]), x.lod) if old == new else reshaped(x, shape)
    return lod_if_rows_stay(x, reshaped(x, shape))


def flat(x: Tensor) -> Tensor:
    return reshaped(x, (product(x.shape),))


def as_matrix(x: Tensor, axis: int) -> Tensor:
    """The axes before `axis` as rows, and the others as columns."""
    return reshaped(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """`values` as a vector that broadcasts along `axis` of a tensor of `rank`."""
    return reshaped(values, (product(values.shape), *(1,) * (rank - axis - 1)))


def one_number(op_name: str, role: str, x: Tensor) -> Tensor:
    """The only element of `x`, with rank 0."""
    require(
        product(x.shape) == 1,
        lambda: ShapeError(
            f"{op_name}: {subject(x, role)} has the shape {x.shape}, but one number is needed.",
            fix="give a Python number or a variable of shape [1].",
        ),
    )
    return reshaped(x, ())


def number_from(op_name: str, role: str, given: Tensor | None, default: float, like: Tensor) -> Any:
    """An attribute's value, or the tensor that replaces it, ready to combine with `like`."""
    return default if given is None else ops.cast(one_number(op_name, role, given), like.dtype)


def sizes_from(
    op_name: str, listed: Sequence[int], whole: Tensor | None, parts: Sequence[Tensor] = ()
) -> list[Dim]:
    """Ints that Fluid takes as one tensor, as a list of tensors or as an attribute."""
    if whole is not None:
        return list(sizes_of(require_integer(op_name, whole, "the sizes")))
    # Beside a list of tensors, the attribute repeats those that are constants.
    known = listed if len(listed) == len(parts) else [-1] * len(parts)
    return [
        size if size > 0 else size_of(require_integer(op_name, part, "a size"))
        for size, part in zip(known, parts, strict=True)
    ] or list(listed)


def axis_from(op_name: str, listed: int, given: Tensor | None) -> int:
    """An axis from an attribute or a tensor, which must be constant as it decides the shape."""
    return listed if given is None else int(size_of(require_integer(op_name, given, "the axis")))


def require_count(op_name: str, name: str, values: Sequence[Any], count: int, each: str) -> None:
    if len(values) != count:
        raise ArgumentError(
            f"{op_name}: {name} has {len(values)} entries, but needs {count}.", fix=f"give {each}."
        )


def require_axes(op_name: str, x: Tensor, *axes: str, role: str = "the input") -> None:
    """Require `x` to have one axis for each of the given names."""
    if x.ndim != len(axes):
        raise ShapeError(
            f"{op_name}: {subject(x, role)} has the shape {x.shape}, but [{', '.join(axes)}] is "
            "needed.",
            fix="bring it to that shape with layers.reshape or layers.unsqueeze.",
        )


def require_one_dtype(op_name: str, first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.dtype != first.dtype:
            types = {first.dtype, other.dtype}  # float64 is usually NumPy's default, by accident
            wanted = dtypes.FLOAT32 if dtypes.FLOAT32 in types else first.dtype
            raise DTypeError(
                f"{op_name}: {subject(first, 'one input')} is {first.dtype}, but "
                f"{subject(other, 'another')} is {other.dtype}.",
                fix=f"give them one type, for instance with layers.cast(x, '{wanted}').",
            )


def checked_indices(op_name: str, indices: Tensor, size: Dim) -> Tensor:
    """`indices` as int64 without a LoD, checked to be from 0 to `size` - 1."""
    report = RangeReport(
        op_name,
        "index",
        "an axis of size {limit}",
        subject(indices, "the indices"),
        "keep each index from 0 to the size - 1.",
    )
    return bare(checked_ids(require_integer(op_name, indices, "the indices"), size, report))


def checked_labels(op_name: str, labels: Tensor, classes: Dim, ignore: int | None = None) -> Tensor:
    """Class labels as int64 without a LoD. Those equal to `ignore` become -1."""
    report = RangeReport(
        op_name,
        "label",
        "the {limit} classes",
        subject(labels, "the labels"),
        "number the classes from 0, and give the last layer one output for each.",
    )
    labels = require_integer(op_name, labels, "the labels")
    return bare(checked_ids(labels, classes, report, ignore=ignore))


@record("BadValueReport", *RANGE_REPORT_FIELDS)
@dataclass(frozen=True, repr=False)
class BadValueReport(RangeReport):
    """Words the error for an element that an op cannot use; `outside` says what is wrong."""

    def error(
        self, place: int, value: int, shape: tuple[int, ...], limit: int, lod: LoD | None
    ) -> Any:
        row = place // max(int(product(shape[1:])), 1)
        cause = f"{self.op_name}: row {row} of {self.source} holds {self.noun}, {self.outside}."
        return ArgumentError(cause, fix=self.fix)


def refusing(bad: Tensor, x: Tensor, report: BadValueReport) -> Tensor:
    """Check that no element of `bad` is true, and return `x` tied to that check against pruning."""
    flags = ops.cast(bare(bad), dtypes.INT64)
    check_range(flags, 0, 1, None, report=report)
    return x + ops.cast(flags, x.dtype)


def checked_probabilities(op_name: str, x: Tensor, slack: float, fix: str) -> Tensor:
    """Check that `x` holds probabilities, from 0 to 1 within `slack`, and return it."""
    noun, reason = "a number outside 0 to 1", "so it is not a probability"
    report = BadValueReport(op_name, noun, reason, subject(x), fix)
    return refusing((x < -slack) | (x > 1 + slack), x, report)


def binary_labels(op_name: str, label: Tensor, source: Tensor) -> Tensor:
    """Check that no label is above 1. Negative ones pass, as programs mark padding with them."""
    fix = "give labels from 0 to 1; for more classes, use layers.softmax_with_cross_entropy."
    report = BadValueReport(
        op_name,
        "a number above 1",
        "so it is not a binary label",
        subject(source, "the label"),
        fix,
    )
    return refusing(label > MAX_CHANCE, label, report)


def is_channels_last(op_name: str, layout: str) -> bool:
    return one_of(op_name, "the data format", layout, ("NCHW", "NHWC", "AnyLayout")) == "NHWC"


def on_images(op_name: str, x: Tensor, layout: str, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `compute`, which takes and gives [images, channels, height, width], in any layout."""
    if not is_channels_last(op_name, layout):
        require_axes(op_name, x, "images", "channels", "height", "width")
        return compute(bare(x))
    require_axes(op_name, x, "images", "height", "width", "channels")
    return ops.transpose(compute(ops.transpose(bare(x), (0, 3, 1, 2))), (0, 2, 3, 1))
