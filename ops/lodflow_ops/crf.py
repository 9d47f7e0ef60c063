"""The linear-chain conditional random field: its loss, and Viterbi decoding."""

from __future__ import annotations

from typing import Any

from lodflow_core import dtypes
from lodflow_core.autodiff import fused_compound
from lodflow_core.control import scan
from lodflow_core.errors import ShapeError, api
from lodflow_core.host import check_same_lod, index_maps, require
from lodflow_core.ir import AnyLoD, compound
from lodflow_core.primitives import (
    RangeReport,
    along_last_axis,
    argmax,
    checked_ids,
    concat,
    filled,
    index_tensor,
    lengths_of,
    max,
    require_float,
    require_integer,
    require_rank,
    require_same_dtype,
    require_shape,
    reshaped,
    segment_sum,
    sequence_input,
    stretch,
    subject,
    take,
    take_rows,
    transpose,
    unsqueeze,
    where,
    wide_decomposition,
    widened,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.losses import log_total, reduced

# Both ops take emissions [rows, tags], transitions [from, to], start and end [tags], and a
# one-level LoD. A score of -inf forbids a tag or a transition.


@fused_compound("crf_log_partition")
def _log_partition(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, lod: AnyLoD
) -> Tensor:
    """The log of the summed exp(score) of all paths through each sequence; 0 for an empty one."""
    return Tensor.spec(emissions.dtype, (lod.count(),))


@compound("viterbi")
def _viterbi(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, lod: AnyLoD
) -> Tensor:
    """The best path. The lowest tag wins a tie, going from the last row to the first."""
    return Tensor.spec(dtypes.INT64, emissions.shape[:1], emissions.lod)


def _prefix_scores(
    emissions: Tensor, transitions: Tensor, start: Tensor, lod: AnyLoD, combine: Any
) -> Tensor:
    """[rows, tags]: the scores of the paths up to each row and tag, under `combine(x, axis)`."""
    tags = emissions.shape[1]
    transitions = view(transitions, (tags, tags), None)

    def step(arriving: Tensor, emitted: Tensor) -> tuple[Tensor, Tensor]:
        scores = arriving + emitted
        return combine(unsqueeze(scores, 2) + transitions, 1), scores

    first = stretch(start, (lod.count(), tags))
    return scan(step, view(emissions, emissions.shape, lod), first)[0]


@wide_decomposition(_log_partition)
def _sum_over_paths(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, lod: AnyLoD
) -> Tensor:
    scores = _prefix_scores(emissions, transitions, start, lod, log_total)
    last = take_rows(scores, index_maps.end_rows(lod, True), None, lod.count())
    return where(lengths_of(lod) > 0, log_total(last + end, 1), 0)


@wide_decomposition(_viterbi)
def _best_path(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, lod: AnyLoD
) -> Tensor:
    # Treat the end scores as transitions to an extra tag that follows the last row.
    into = concat([transpose(transitions), unsqueeze(end, 0)])

    def step_back(following: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        best = argmax(scores + take(into, following), 1)
        return best, best

    scores = _prefix_scores(emissions, transitions, start, lod, max)
    ends = filled((lod.count(),), emissions.shape[1], dtypes.INT64)
    return scan(step_back, scores, ends, reverse=True)[0]


def _checked(
    op_name: str, emissions: Any, transitions: Any, start: Any, end: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    role = "the array of emissions"
    emissions, _ = sequence_input(op_name, require_float(op_name, emissions, role), -1, role)
    require_rank(op_name, role, emissions, "rows", "tags")
    transitions = require_float(op_name, transitions, "the array of transitions")
    require_rank(op_name, "the array of transitions", transitions, "tags", "tags")
    tags = transitions.shape[0]
    require(
        (emissions.shape[1] == tags) & (transitions.shape[1] == tags) & (tags > 0),
        lambda: ShapeError(
            f"{op_name}: {subject(emissions, role)} has the shape {emissions.shape}, and the "
            f"transitions {transitions.shape}.",
            fix="give each row one score a tag, and transitions of [tags, tags].",
        ),
    )

    def edge(name: str, scores: Any) -> Tensor:
        if scores is None:
            return filled((tags,), 0, emissions.dtype)
        scores = require_float(op_name, scores, name)
        require_shape(op_name, name, scores, (tags,), "give one score for each tag.")
        return view(scores, (tags,), None)

    start, end = edge("start", start), edge("end", end)
    require_same_dtype(op_name, emissions, transitions, start, end)
    emissions = view(emissions, (emissions.shape[0], tags), emissions.lod)
    return emissions, view(transitions, (tags, tags), None), start, end


def _path_score(
    emissions: Tensor, tags: Tensor, transitions: Tensor, start: Tensor, end: Tensor, lod: AnyLoD
) -> Tensor:
    rows, count = emissions.shape
    earlier = index_tensor(index_maps.window_rows(lod, 1, -1, 1), rows, 1)
    # Treat the start scores as transitions from an extra tag that precedes the first row.
    before = reshaped(where(earlier < 0, count, take(tags, earlier)), (rows,))
    moves = reshaped(concat([transitions, unsqueeze(start, 0)]), ((count + 1) * count,))
    emitted = reshaped(along_last_axis(emissions.values, unsqueeze(tags, 1)), (rows,))
    last = take_rows(tags + 1, index_maps.end_rows(lod, True), None, lod.count()) - 1
    return segment_sum(emitted + take(moves, before * count + tags), lod) + take(end, last)


@api
def crf_loss(
    emissions: Any,
    tags: Any,
    transitions: Any,
    start: Any = None,
    end: Any = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of `tags` [rows] under a linear-chain CRF. See `nn.CRF`.

    A path scores the sum of its `emissions` [rows, T], its `transitions` [T, T] (from, to), and
    `start` and `end` [T] at its first and last tag; -inf forbids a choice. Each innermost sequence
    has one loss, 0 if it is empty. `reduction="none"` gives [sequences], with the outer levels.
    """
    op_name = "crf_loss"
    emissions, transitions, start, end = _checked(op_name, emissions, transitions, start, end)
    tags = require_integer(op_name, tags, "the tags")
    check_same_lod(op_name, emissions.lod, tags.lod)
    rows, count = emissions.shape
    wanted = (rows, 1) if tags.ndim == 2 else (rows,)
    require_shape(op_name, "the array of tags", tags, wanted, "give one tag for each row.")
    fix = "number the tags from 0, and give the emissions one score for each."
    report = RangeReport(
        op_name, "tag", "the {limit} tags of the CRF", subject(tags, "the tags"), fix
    )
    tags = reshaped(checked_ids(tags, count, report), (rows,))
    lod = index_maps.segments(emissions.lod)
    wide, transitions, start, end = map(widened, (emissions, transitions, start, end))
    losses = _log_partition(wide, transitions, start, end, lod)
    losses = losses - _path_score(wide, tags, transitions, start, end, lod)
    outer = index_maps.levels(emissions.lod, 0, -1)
    return reduced(op_name, view(losses, losses.shape, outer), reduction, emissions)


@api
def crf_decode(emissions: Any, transitions: Any, start: Any = None, end: Any = None) -> Tensor:
    """The best path through each innermost sequence, by Viterbi: int64 [rows], with the LoD.

    The scores are those of `crf_loss`. The lowest tag wins a tie.
    """
    emissions, transitions, start, end = _checked("crf_decode", emissions, transitions, start, end)
    return _viterbi(emissions, transitions, start, end, index_maps.segments(emissions.lod))
