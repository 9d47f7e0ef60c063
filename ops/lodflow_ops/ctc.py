"""Connectionist temporal classification: its loss, and greedy decoding."""

from __future__ import annotations

import math
from typing import Any

from lodflow_core import dtypes
from lodflow_core.autodiff import fused_compound
from lodflow_core.base import one_of, whole_number
from lodflow_core.control import scan
from lodflow_core.errors import ArgumentError, IndexRangeError, LoDError, api, plural
from lodflow_core.host import index_maps, require
from lodflow_core.ir import AnyLoD, Dim, record
from lodflow_core.primitives import (
    RANGE_REPORT_FIELDS,
    RangeReport,
    along_last_axis,
    argmax,
    cast,
    check_range,
    checked_ids,
    concat,
    filled,
    index_tensor,
    iota,
    lengths_of,
    maximum,
    narrow,
    require_float,
    require_rank,
    reshaped,
    segment_sum,
    sequence_input,
    spread,
    stack,
    stretch,
    subject,
    take,
    take_rows,
    to_host,
    unsqueeze,
    where,
    wide_decomposition,
    widened,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.activations import log_softmax_rows
from lodflow_ops.labels import id_sequences, paired_sequences, require_logits
from lodflow_ops.losses import log_total, reduced


@fused_compound("ctc")
def alignment_loss(
    log_probs: Tensor, labels: Tensor, lod: AnyLoD, label_lod: AnyLoD, *, blank: int
) -> Tensor:
    """-log p(label) [sequences], from log_probs [rows, classes] and int64 labels [label rows].

    Both LoDs have one level, and the labels are in range. A label with no alignment gives inf, and
    a gradient of zero.
    """
    return Tensor.spec(log_probs.dtype, (lod.count(),))


def _shifted(x: Tensor, fill: float) -> tuple[Tensor, Tensor]:
    """`x` [n, width] moved right by one and by two."""
    count, width = x.shape
    padded = concat([filled((count, 2), fill, x.dtype), x], 1)
    return narrow(padded, 1, width, axis=1), narrow(padded, 0, width, axis=1)


@wide_decomposition(alignment_loss)
def _sum_over_alignments(
    log_probs: Tensor, labels: Tensor, lod: AnyLoD, label_lod: AnyLoD, *, blank: int
) -> Tensor:
    # The states of a label are its ids with a blank before, between and after them.
    count, width = lod.count(), 2 * label_lod.longest() + 1
    states = iota(width)
    lengths = view(lengths_of(label_lod), (count,), None)
    first = index_tensor(index_maps.end_rows(label_lod, False), count)
    last_state = unsqueeze(2 * lengths, 1)
    is_id = (states % 2 == 1) & (states < last_state)
    extended = where(
        is_id, take(labels, where(is_id, unsqueeze(first, 1) + states // 2, -1)), blank
    )
    may_skip = (extended != blank) & (extended != _shifted(extended, blank)[1])

    def step(scores: Tensor, emitted: Tensor, may_skip: Tensor) -> tuple[Tensor, None]:
        near, far = _shifted(scores, -math.inf)
        return log_total(stack([scores, near, where(may_skip, far, -math.inf)]), 0) + emitted, None

    emitted = along_last_axis(log_probs, spread(extended, lod, log_probs.shape[0]))
    start = stretch(where(states == 0, filled((), 0, log_probs.dtype), -math.inf), (count, width))
    _, scores = scan(step, view(emitted, emitted.shape, lod), start, context=may_skip)
    is_final = (states == last_state) | (states == last_state - 1)
    return 0 - log_total(where(is_final, scores, -math.inf), 1)


@record("BlankReport", *RANGE_REPORT_FIELDS)
class _BlankReport(RangeReport):
    """Builds the error for a label that is the blank. The checked values are 0/1 flags."""

    def error(self, place: int, value: int, *facts: Any) -> IndexRangeError:
        found = super().error(place, value, *facts)
        cause = f"{self.op_name}: a label is {self.outside}, which stands for the blank."
        return IndexRangeError(cause, *found.details, fix=self.fix)


@record("ShortageReport", *RANGE_REPORT_FIELDS)
class _ShortageReport(RangeReport):
    """Builds the error for too few frames. The checked values count the missing frames."""

    def error(self, place: int, value: int, *facts: Any) -> Any:
        return LoDError(
            f"{self.op_name}: sequence {place} of {self.source} is {plural(value, 'frame')} too "
            "short for its label.",
            "A label needs one frame for each id, and one more between equal neighbours.",
            fix=self.fix,
        )


def _checked_scores(op_name: str, role: str, scores: Any, blank: Any) -> tuple[Tensor, int]:
    scores, _ = sequence_input(op_name, require_float(op_name, scores, role), -1, role)
    require_rank(op_name, role, scores, "frames", "classes")
    blank = whole_number(op_name, "blank", blank)
    require(
        blank < scores.shape[1],
        lambda: ArgumentError(
            f"{op_name}: blank is {blank}, but {subject(scores, role)} has {scores.shape[1]} "
            "classes.",
            fix="give the last layer one output for each class and one for the blank.",
        ),
    )
    return scores, blank


def checked_labels(op_name: str, labels: Tensor, classes: Dim, blank: int) -> Tensor:
    """The labels' rows as int64, checked to be classes other than the blank."""
    source = subject(labels, "the labels")
    fix = "give the last layer one output for each class and one for the blank."
    report = RangeReport(op_name, "label", "the {limit} classes of the logits", source, fix)
    labels = checked_ids(labels, classes, report)
    fix = "keep one class for the blank alone, and name it with blank=."
    is_blank = cast(labels == blank, dtypes.INT64)
    check_range(
        is_blank, 0, 1, labels.lod, report=_BlankReport(op_name, "label", f"{blank}", source, fix)
    )
    return (labels + is_blank).values  # use `is_blank`, or its check would be pruned


def _repeats(ids: Tensor, lod: AnyLoD) -> Tensor:
    """Whether each of `ids` [rows] equals the one before it in its sequence."""
    earlier = index_tensor(index_maps.window_rows(lod, 1, -1, 1), ids.shape[0], 1)
    earlier = reshaped(earlier, ids.shape)
    return (earlier >= 0) & (take(ids, earlier) == ids)


def _lacking_frames(ids: Tensor, lod: AnyLoD, label_lod: AnyLoD) -> Tensor:
    needed = segment_sum(cast(_repeats(ids, label_lod), dtypes.INT64) + 1, label_lod)
    return maximum(view(needed, (lod.count(),), None) - lengths_of(lod), 0)


def require_enough_frames(
    op_name: str, ids: Tensor, lod: AnyLoD, label_lod: AnyLoD, source: str, fix: str
) -> Tensor:
    """Require each sequence to have enough frames for its label.

    Returns zeros [sequences]. The caller must use them, or the check is pruned.
    """
    lacking = _lacking_frames(ids, lod, label_lod)
    check_range(lacking, 0, 1, None, report=_ShortageReport(op_name, "", "", source, fix))
    return lacking


@api
def ctc_loss(
    logits: Any, labels: Any, *, blank: int = 0, reduction: str = "mean", too_short: str = "error"
) -> Tensor:
    """-log p(labels) under CTC, for `logits` [frames, classes] and integer `labels` [label rows].

    Innermost sequence i of `logits` spells innermost sequence i of `labels`, which never holds
    `blank`. The softmax is applied here. "mean" averages over sequences; "none" gives [sequences],
    with the outer levels. A sequence with too few frames for its label is an error, unless
    `too_short` is "zero" or "inf": it then has that loss and no gradient.
    """
    op_name = "ctc_loss"
    logits, blank = _checked_scores(op_name, "the array of logits", logits, blank)
    require_logits(op_name, logits, "softmax")
    labels = id_sequences(op_name, "the array of labels", labels)
    one_of(op_name, "too_short", too_short, ("error", "zero", "inf"))
    lod, label_lod, outer = paired_sequences(op_name, logits=logits, labels=labels)
    ids = checked_labels(op_name, labels, logits.shape[1], blank)
    losses = alignment_loss(log_softmax_rows(widened(logits)), ids, lod, label_lod, blank=blank)
    if too_short == "error":
        fix = "give it more frames, or leave such sequences out with too_short='zero'."
        lacking = require_enough_frames(
            op_name, ids, lod, label_lod, subject(logits, "the logits"), fix
        )
        losses = where(lacking > 0, 0, losses)
    elif too_short == "zero":
        losses = where(_lacking_frames(ids, lod, label_lod) > 0, 0, losses)
    return reduced(op_name, view(losses, losses.shape, outer), reduction, logits)


def collapsed(ids: Tensor, blank: int, merge: bool = True) -> Tensor:
    """`ids` [rows] with each run of one id merged, and then without the blanks."""
    keep = ids.values != blank
    if merge:
        keep = keep & ~_repeats(ids.values, index_maps.segments(ids.lod))
    return take_rows(ids, *index_maps.filtered_rows(ids.lod, to_host(keep)))


@api
def ctc_greedy_decode(scores: Any, *, blank: int = 0) -> Tensor:
    """The best class of each frame of `scores` [frames, classes], read as CTC reads a path.

    Runs of one class are merged and then blanks dropped: int64 [ids], in the same sequences.
    """
    scores, blank = _checked_scores("ctc_greedy_decode", "the array of scores", scores, blank)
    return collapsed(view(argmax(scores.values, 1), scores.shape[:1], scores.lod), blank)
