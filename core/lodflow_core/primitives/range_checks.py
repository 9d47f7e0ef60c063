"""Checking on the device that ids are in range."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lodflow_core import dtypes
from lodflow_core.errors import IndexRangeError
from lodflow_core.host.sizes import product
from lodflow_core.ir.registry import primitive, record
from lodflow_core.ir.values import AnyLoD, Dim
from lodflow_core.lod import LoD
from lodflow_core.primitives.elementwise import minimum, where
from lodflow_core.primitives.promotion import cast
from lodflow_core.tensor import Tensor

RANGE_REPORT_FIELDS = ("what", "noun", "outside", "source", "fix")


@record("RangeReport", *RANGE_REPORT_FIELDS)
@dataclass(frozen=True)
class RangeReport:
    """How to word the error for a value outside `low <= value < limit`."""

    op_name: str
    noun: str
    outside: str  # with {limit} in it
    source: str
    fix: str

    def __repr__(self) -> str:
        return f"<{self.op_name}>"

    def error(
        self, place: int, value: int, shape: tuple[int, ...], limit: int, lod: LoD | None
    ) -> IndexRangeError:
        """The error for the first bad `value`, found at the flat index `place`."""
        where_found = f"The {self.noun} is {self.source}."
        if shape:
            row, *rest = (int(index) for index in np.unravel_index(place, shape))
            spot = f"row {row}" if product(shape[1:]) == 1 else f"element {[row, *rest]}"
            within = ""
            if lod is not None:
                within = f" (sequence {lod.row_ids()[row]}, position {lod.positions()[row]})"
            where_found = f"The {self.noun} is {spot} of {self.source}{within}."
        outside = self.outside.format(limit=limit)
        return IndexRangeError(
            f"{self.op_name}: {self.noun} {value} is outside {outside}.", where_found, fix=self.fix
        )


@primitive("check_range")
def check_range(
    ids: Tensor, low: Dim, limit: Dim, lod: AnyLoD | None, *, report: RangeReport
) -> None:
    """Fail with `report.error(...)` unless `low <= ids < limit`, before any state is written."""


def checked_ids(
    ids: Tensor, limit: Dim, report: RangeReport, low: Dim = 0, ignore: int | None = None
) -> Tensor:
    """`ids` as int64, checked to be in range. Those equal to `ignore` become -1."""
    if ids.dtype == np.uint64:  # the largest would wrap around to negative indices
        ids = minimum(ids, 2**63 - 1)
    ids = cast(ids, dtypes.INT64)
    if ignore is None:
        check_range(ids, low, limit, ids.lod, report=report)
        return ids
    ignored = ids == ignore
    # The result is made from the checked tensor: a check of one that nothing uses is pruned.
    ids = where(ignored, 0, ids)
    check_range(ids, low, limit, ids.lod, report=report)
    return where(ignored, -1, ids)
