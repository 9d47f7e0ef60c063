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


def one_number(what: str, role: str, x: Tensor) -> Tensor:
    """The only element of `x`, with rank 0."""
    require(
        product(x.shape) == 1,
        lambda: ShapeError(
            f"{what}: {subject(x, role)} has the shape {x.shape}, but one number is needed.",
            fix="give a Python number or a variable of shape [1].",
        ),
    )
    return reshaped(x, ())


def number_from(what: str, role: str, given: Tensor | None, default: float, like: Tensor) -> Any:
    """An attribute's value, or the tensor that replaces it, ready to combine with `like`."""
    return default if given is None else ops.cast(one_number(what, role, given), like.dtype)


def sizes_from(
    what: str, listed: Sequence[int], whole: Tensor | None, parts: Sequence[Tensor] = ()
) -> list[Dim]:
    """Ints that Fluid takes as one tensor, as a list of tensors or as an attribute."""
    if whole is not None:
        return list(sizes_of(require_integer(what, whole, "the sizes")))
    # Beside a list of tensors, the attribute repeats those that are constants.
    known = listed if len(listed) == len(parts) else [-1] * len(parts)
    return [
        size if size > 0 else size_of(require_integer(what, part, "a size"))
        for size, part in zip(known, parts, strict=True)
    ] or list(listed)


def axis_from(what: str, listed: int, given: Tensor | None) -> int:
    """An axis held in a tensor decides the result's type, so it must be a constant."""
    return listed if given is None else int(size_of(require_integer(what, given, "the axis")))


def require_count(what: str, name: str, values: Sequence[Any], count: int, each: str) -> None:
    if len(values) != count:
        raise ArgumentError(
            f"{what}: {name} has {len(values)} entries, but needs {count}.", fix=f"give {each}."
        )


def require_axes(what: str, x: Tensor, *axes: str, role: str = "the input") -> None:
    """Require `x` to have one axis for each of the given names."""
    if x.ndim != len(axes):
        raise ShapeError(
            f"{what}: {subject(x, role)} has the shape {x.shape}, but [{', '.join(axes)}] is "
            "needed.",
            fix="bring it to that shape with layers.reshape or layers.unsqueeze.",
        )


def require_one_dtype(what: str, first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.dtype != first.dtype:
            types = {first.dtype, other.dtype}  # float64 is usually NumPy's default, by accident
            wanted = dtypes.FLOAT32 if dtypes.FLOAT32 in types else first.dtype
            raise DTypeError(
                f"{what}: {subject(first, 'one input')} is {first.dtype}, but "
                f"{subject(other, 'another')} is {other.dtype}.",
                fix=f"give them one type, for instance with layers.cast(x, '{wanted}').",
            )


def checked_indices(what: str, indices: Tensor, size: Dim) -> Tensor:
    """`indices` as int64 without a LoD, checked to be from 0 to `size` - 1."""
    report = RangeReport(
        what,
        "index",
        "an axis of size {limit}",
        subject(indices, "the indices"),
        "keep each index from 0 to the size - 1.",
    )
    return bare(checked_ids(require_integer(what, indices, "the indices"), size, report))


def checked_labels(what: str, labels: Tensor, classes: Dim, ignore: int | None = None) -> Tensor:
    """Class labels as int64 without a LoD. Those equal to `ignore` become -1."""
    report = RangeReport(
        what,
        "label",
        "the {limit} classes",
        subject(labels, "the labels"),
        "number the classes from 0, and give the last layer one output for each.",
    )
    labels = require_integer(what, labels, "the labels")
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
    """`x`, once no element of `bad` is true. A check that no result needs would be pruned."""
    flags = ops.cast(bare(bad), dtypes.INT64)
    check_range(flags, 0, 1, None, report=report)
    return x + ops.cast(flags, x.dtype)


def chances_only(what: str, x: Tensor, slack: float, fix: str) -> Tensor:
    """`x`, once it is known to lie from 0 to 1, give or take `slack`."""
    noun, reason = "a number outside 0 to 1", "so it is not a probability"
    report = BadValueReport(what, noun, reason, subject(x), fix)
    return refusing((x < -slack) | (x > 1 + slack), x, report)


def binary_labels(what: str, label: Tensor, source: Tensor) -> Tensor:
    """`label`, once none is above 1. Negative ones pass: programs mark and mask gaps with them."""
    fix = "give labels from 0 to 1; for more classes, use layers.softmax_with_cross_entropy."
    report = BadValueReport(
        what, "a number above 1", "so it is not a binary label", subject(source, "the label"), fix
    )
    return refusing(label > MAX_CHANCE, label, report)


def is_channels_last(what: str, layout: str) -> bool:
    return one_of(what, "the data format", layout, ("NCHW", "NHWC", "AnyLayout")) == "NHWC"


def on_images(what: str, x: Tensor, layout: str, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `compute`, which takes and gives [images, channels, height, width], in any layout."""
    if not is_channels_last(what, layout):
        require_axes(what, x, "images", "channels", "height", "width")
        return compute(bare(x))
    require_axes(what, x, "images", "height", "width", "channels")
    return ops.transpose(compute(ops.transpose(bare(x), (0, 3, 1, 2))), (0, 2, 3, 1))
