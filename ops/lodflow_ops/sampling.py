"""Drawing ids from logits."""

from __future__ import annotations

import math
from typing import Any

from lodflow_core import dtypes
from lodflow_core.base import real_number, whole_number
from lodflow_core.errors import ArgumentError, ShapeError, api
from lodflow_core.host import merge_lods, require
from lodflow_core.ir import compound, record
from lodflow_core.primitives import (
    RANGE_REPORT_FIELDS,
    RangeReport,
    all,
    along_last_axis,
    argmax,
    argsort,
    cast,
    check_range,
    concat,
    cumsum,
    exp,
    filled,
    iota,
    max,
    narrow,
    operand,
    peak,
    random_state,
    require_float,
    require_rank,
    require_rivals,
    require_shape,
    reshaped,
    stop_gradient,
    subject,
    sum,
    where,
    wide_decomposition,
)
from lodflow_core.primitives import top_k as greatest
from lodflow_core.primitives import uniform as random_numbers
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.labels import require_logits

# What the op gives in place of an id, for a row that it cannot draw from.
NOT_A_NUMBER, NOTHING_POSSIBLE, BAD_UNIFORM = -1, -2, -3


@compound("sample")
def _sample(
    logits: Tensor, uniform: Tensor, *, temperature: float, top_k: int, top_p: float
) -> Tensor:
    """logits [rows, ids] and float64 uniform [rows] give int64 [rows].

    A `top_k` of 0 and a `top_p` of 1 keep every id. The temperature is above 0.
    """
    return Tensor.spec(dtypes.INT64, logits.shape[:1])


def _nucleus(logits: Tensor, weights: Tensor, top_p: float) -> Tensor:
    """Whether each id is among the fewest likeliest ones that have the share `top_p` of a row."""
    order = argsort(logits, 1, descending=True)
    masses = cumsum(along_last_axis(weights, order), 1)
    total = narrow(masses, logits.shape[1] - 1, 1, axis=1)
    last = along_last_axis(order, argmax(masses >= top_p * total, 1, keepdims=True))
    least = along_last_axis(logits, last)
    return (logits > least) | ((logits == least) & (iota(logits.shape[1]) <= last))


@wide_decomposition(_sample)
def _draw(
    logits: Tensor, uniform: Tensor, *, temperature: float, top_k: int, top_p: float
) -> Tensor:
    # In float64, the backends' rounding errors are too small to move a draw to the next id.
    wide = cast(logits, dtypes.FLOAT64)
    weights = exp((wide - peak(wide, (1,))) / temperature)
    if top_k:
        # Padding lets top_k be larger than a vocabulary whose size is not known yet.
        room = filled((logits.shape[0], top_k), -math.inf, logits.dtype)
        least = narrow(greatest(concat([logits, room], 1), top_k)[0], top_k - 1, 1, axis=1)
        weights = where(logits < least, 0, weights)
    if top_p < 1:
        weights = where(_nucleus(logits, weights, top_p), weights, 0)
    ends = where(weights > 0, cumsum(weights, 1), 0)
    point = reshaped(uniform, (logits.shape[0], 1)) * max(ends, 1, keepdims=True)
    ids = where(sum(weights, 1) > 0, argmax(ends > point, 1), NOTHING_POSSIBLE)
    ids = where(all(logits < math.inf, 1), ids, NOT_A_NUMBER)
    return where((uniform >= 0) & (uniform < 1), ids, BAD_UNIFORM)


@record("SampleReport", *RANGE_REPORT_FIELDS)
class _SampleReport(RangeReport):
    """Builds the error for a row that nothing can be drawn from."""

    def error(self, place: int, value: int, *facts: Any) -> Any:
        row = f"row {place} of {self.source}"
        cause, fix = {
            NOT_A_NUMBER: (
                f"{row} holds NaN or +inf",
                "set LODFLOW_CHECK_NAN=1 to find its source.",
            ),
            NOTHING_POSSIBLE: (f"{row} is all -inf", "leave at least one id possible in each row."),
            BAD_UNIFORM: (f"uniform[{place}] is not in [0, 1)", "draw it from 0 up to 1."),
        }[value]
        return ArgumentError(f"{self.op_name}: {cause}.", fix=fix)


@api
def sample(
    logits: Any,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    uniform: Any = None,
) -> Tensor:
    """Draw one id from softmax(`logits` / `temperature`): [rows, ids] to int64 [rows].

    `top_k` keeps the k likeliest ids, and any that tie with the last. Of those, `top_p` keeps the
    fewest likeliest whose probabilities add up to it, lower ids first among equals. A temperature
    of 0 takes the likeliest id. A logit of -inf rules its id out; NaN, +inf and a row without a
    possible id are errors.

    `uniform` [rows], in [0, 1), takes the place of lodflow's random numbers, so that a row's draw
    does not depend on its batch. The kept ids share that range in the order of their numbers.
    """
    op_name = "sample"
    logits = require_float(op_name, logits, "the logits")
    require_rank(op_name, "the array of logits", logits, "rows", "ids")
    require_rivals(op_name, logits, "ops.sample(ops.sequence_pad(x[:, 0], -math.inf))")
    require_logits(op_name, logits, "softmax")
    rows, count = logits.shape
    temperature = real_number(op_name, "temperature", temperature, 0)
    top_k = 0 if top_k is None else whole_number(op_name, "top_k", top_k)
    top_p = 1.0 if top_p is None else real_number(op_name, "top_p", top_p, 0, 1)
    require(
        count > 0,
        lambda: ShapeError(
            f"{op_name}: there is no id to choose in the shape {logits.shape}.",
            fix="give one logit for each id.",
        ),
    )
    if uniform is None:
        uniform = random_numbers(random_state.next_key(), rows)
    else:
        if not isinstance(uniform, Tensor):  # float32 could round a Python float up to 1
            uniform = operand(op_name, uniform, dtypes.FLOAT64)
        uniform = require_float(op_name, uniform, "uniform")
        merge_lods(op_name, logits.lod, uniform.lod)
        require_shape(op_name, "uniform", uniform, (rows,), "give one number for each row.")
    if isinstance(count, int) and top_k >= count:
        top_k = 0
    if temperature == 0:
        temperature, top_k, top_p = 1.0, 0, 0.0
    ids = _sample(
        stop_gradient(logits),
        view(cast(stop_gradient(uniform), dtypes.FLOAT64), (rows,), None),
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
    )
    report = _SampleReport(op_name, "", "", subject(logits, "the logits"), "")
    check_range(ids, 0, count, None, report=report)
    return view(ids, (rows,), logits.lod)
