"""The two halves of a beam search over two-level LoD: one step, and reading the result back.

A step's ids and scores have one row for each live prefix. Level 0 of their LoD gives each source
its rows of the step before, and level 1 gives each of those the rows that continue it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base import context, whole_number
from lodflow_core.control import TensorArray
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    LoDError,
    ShapeError,
    TraceError,
    api,
    plural,
)
from lodflow_core.host import check_op, host_op, index_maps, made_at, product, require
from lodflow_core.ir import AnyLoD, Dim, Op, Symbol, SymbolicLoD, runtime
from lodflow_core.lod import Index, LoD, brief, frozen, offsets_of
from lodflow_core.primitives import (
    cast,
    concat,
    index_tensor,
    require_float,
    require_integer,
    require_rank,
    require_same_dtype,
    require_shape,
    reshaped,
    subject,
    take,
    take_rows,
    to_host,
    where,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import abstract, leaf, view

_SUM_TOLERANCE = 0.01  # how far from 1 a sum of float16 probabilities may be
_START_FIX = (
    "start n sources with one row each, under the two-level LoD [[0, 1, ..., n], [0, 1, ..., n]] "
    "(all lengths 1); later steps keep the LoD that the step before returned."
)


@check_op("require_beam_lod")
def require_beam_lod(op_name: str, subject: str, lod: LoD | None) -> None:
    if lod is None or lod.depth != 2:
        found = "no LoD" if lod is None else f"a LoD of {plural(lod.depth, 'level')}, {lod}"
        raise LoDError(
            f"{op_name}: {subject} has {found}, but a beam search needs 2 levels: sources, and "
            "their prefixes.",
            f"That LoD was made at {lod.site}" if lod is not None and lod.site else "",
            fix=_START_FIX,
        )


def _top_candidates(ranks: np.ndarray, beam_size: int) -> tuple[Index, Index]:
    """The rows and columns of each row's `beam_size` least `ranks`, and of those that tie."""
    if ranks.shape[1] <= 2 * beam_size:
        return np.divmod(np.arange(ranks.size), max(ranks.shape[1], 1))
    worst = np.partition(ranks, beam_size - 1, axis=1)[:, beam_size - 1 : beam_size]
    return np.divmod(np.flatnonzero(ranks <= worst), ranks.shape[1])


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Sort keys, lowest first. NaN ranks best, as in `max`, so that it shows in the result."""
    return np.fmax(-scores, -np.inf)


@host_op("best_continuations", lambda *inputs: (Symbol(), Symbol(), SymbolicLoD(2)))
def _best_continuations(
    sources: LoD,
    ended: np.ndarray,
    last_scores: np.ndarray,
    scores: np.ndarray,
    beam_size: int,
    drops_impossible: bool,
) -> tuple[Index, Index, LoD]:
    """Select each source's best candidates. Returns their rows, columns and LoD.

    The column is -1 for a prefix that had already ended.
    """
    ranks, ended_rows, open_rows = _ranks(scores), np.flatnonzero(ended), np.flatnonzero(~ended)
    rows, columns = _top_candidates(ranks[open_rows] if len(ended_rows) else ranks, beam_size)
    rows = open_rows[rows]
    ranks = np.concatenate([ranks[rows, columns], _ranks(last_scores[ended_rows])])
    rows = np.concatenate([rows, ended_rows])
    columns = np.concatenate([columns, np.full(len(ended_rows), -1)])
    owners = sources.row_ids()[rows]
    order = np.lexsort((columns, -rows, ranks, owners))
    owners = owners[order]
    is_kept = np.arange(len(order)) - np.searchsorted(owners, owners) < beam_size
    if drops_impossible:
        is_kept &= ranks[order] < np.inf
    continues = np.bincount(owners[is_kept & (columns[order] >= 0)], minlength=sources.count()) > 0
    order = order[is_kept & continues[owners]]
    order = order[np.argsort(rows[order], kind="stable")]
    survivors = offsets_of(np.bincount(rows[order], minlength=sources.rows))
    lod = index_maps.derive([sources.offsets[0], survivors], sources)
    return frozen(rows[order]), frozen(columns[order]), lod


@check_op("check_logarithms")
def _check_logarithms(
    op_name: str, ended: np.ndarray, last_scores: np.ndarray, scores: np.ndarray
) -> None:
    """Refuse scores that are probabilities where log-probabilities are needed.

    Log-probabilities, even with a bonus added, do not form a distribution for every prefix.
    """
    rows = np.flatnonzero(~ended)
    if not len(rows) or scores.shape[1] < 2:
        return
    for some in (rows[:1], rows):  # the first row alone decides nearly every call
        added = scores[some] - last_scores[some, None].astype(np.float64)
        is_possible = added != -np.inf
        if not (added[is_possible] >= 0).all():
            return
    totals = np.where(is_possible, added, 0).sum(1)
    is_whole = (abs(totals - 1) < _SUM_TOLERANCE) & (is_possible.sum(1) > 1)
    # At the first step, also catch a truncated distribution, such as a top-k or a masked one.
    is_part = (last_scores[rows] == 0) & is_possible.all(1) & (totals > 0) & (totals < 1)
    if (is_whole | is_part).all():
        raise ArgumentError(
            f"{op_name}: the candidates' scores are probabilities, but their logarithms are "
            "needed.",
            f"None is negative, and those of the first prefix add up to {totals[0]:.3g}.",
            fix="use ops.log_softmax in place of ops.softmax, or ops.log of the probabilities.",
        )


def _one_each(op_name: str, role: str, x: Tensor, rows: Dim) -> Tensor:
    fix = "give one for each prefix: each row of the scores continues one."
    require_shape(op_name, role, x, (rows, 1) if x.ndim == 2 else (rows,), fix)
    return reshaped(x, (rows,))


def select(
    op_name: str,
    sources: AnyLoD,
    last_ids: Tensor,
    last_scores: Tensor,
    scores: Tensor,
    ids: Tensor | None,
    beam_size: int,
    end_id: int,
    drops_impossible: bool = False,
    wants_logarithms: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """`beam_step` for rows that the one-level LoD `sources` divides."""
    beam_size = whole_number(op_name, "beam_size", beam_size, 1)
    end_id = whole_number(op_name, "end_id", end_id, None)
    require_rank(op_name, "the array of scores", scores, "prefixes", "candidates")
    require_same_dtype(op_name, scores, last_scores)
    (rows, width), prefixes = scores.shape, sources.rows
    require(
        rows == prefixes,
        lambda: ShapeError(
            f"{op_name}: {subject(scores, 'the array of scores')} has the shape {scores.shape}, "
            f"but the LoD has {prefixes} prefixes.",
            fix="give one row for each prefix; after each step, pick the states' rows by parent.",
        ),
    )
    ended = (
        cast(_one_each(op_name, "the array of last ids", last_ids, rows), dtypes.INT64) == end_id
    )
    last_scores = _one_each(op_name, "the array of last scores", last_scores, rows)
    known = [to_host(x) for x in (ended, last_scores, scores)]
    if wants_logarithms:
        _check_logarithms(op_name, *known)
    *places, lod = _best_continuations(sources, *known, beam_size, drops_impossible)
    parents, columns = (view(index_tensor(x, lod.rows), (lod.rows,), lod) for x in places)
    had_ended = columns < 0
    picks = where(had_ended, -1, parents * width + columns)
    flat = (product(scores.shape),)
    if ids is not None:
        require_shape(op_name, "the array of ids", ids, scores.shape, "give one id for each score.")
        columns = take(reshaped(cast(ids, dtypes.INT64), flat), picks)
    chosen = where(had_ended, take(last_scores, parents), take(reshaped(scores, flat), picks))
    return where(had_ended, end_id, columns), chosen, parents


@api
def beam_step(
    last_ids: Any, last_scores: Any, scores: Any, *, beam_size: int, end_id: int, ids: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Keep each source's `beam_size` best continuations. `beam_search` is the whole loop.

    `last_ids` and `last_scores` [prefixes] come from the step before; at first they have one row a
    source, under `LoD.from_lengths([[1] * n, [1] * n])`. `scores` [prefixes, K] are the summed
    log-probabilities after each candidate, whose ids are its column or `ids` [prefixes, K]. A
    prefix that ends in `end_id` offers only itself, and a source whose survivors had all ended gets
    no rows.

    Returns the new ids, their scores, and the rows that they continue: each [survivors], by parent
    and then best first. In a tie the later prefix wins, and then the earlier column.
    """
    op_name = "beam_step"
    last_ids = require_integer(op_name, last_ids, "the last ids")
    last_scores = require_float(op_name, last_scores, "the array of last scores")
    scores = require_float(op_name, scores, "the array of scores")
    ids = None if ids is None else require_integer(op_name, ids, "the ids", dense=True)
    require_beam_lod(op_name, subject(last_ids, "the array of last ids"), last_ids.lod)
    sources = index_maps.segments(_two_levels(last_ids.lod), 0)
    return select(
        op_name,
        sources,
        last_ids,
        last_scores,
        scores,
        ids,
        beam_size,
        end_id,
        wants_logarithms=True,
    )


@host_op("two_levels", lambda lod: SymbolicLoD(2))
def _two_levels(lod: LoD) -> LoD:
    return lod


def _require_chain(op_name: str, lods: Sequence[Any]) -> None:
    """Require every step to continue the rows of the one before."""
    for step, lod in enumerate(lods):
        require_beam_lod(op_name, f"step {step} of the ids", lod)
        if step and not np.array_equal(lod.offsets[0], earlier := lods[step - 1].row_offsets(0)):
            raise LoDError(
                f"{op_name}: step {step} does not continue step {step - 1}: its sources had "
                f"{brief(lod.lengths(0))} prefixes, not {brief(np.diff(earlier))}.",
                *made_at(earlier=lods[step - 1]),
                fix=_START_FIX,
            )


def _paths(lods: Sequence[LoD], ids: Any, scores: np.ndarray, end_id: int) -> tuple[Index, LoD]:
    """Follow the parents back. Returns the hypotheses' rows in the joined steps, and their LoD."""
    starts, sources = offsets_of([lod.rows for lod in lods]), lods[0].count(0)
    last_step = np.full(sources, -1)
    for step, lod in enumerate(lods):
        last_step[np.diff(lod.row_offsets(0)) > 0] = step
    owners = np.concatenate([lod.row_ids(0) for lod in lods])
    steps = np.repeat(np.arange(len(lods)), np.diff(starts))
    leaves = np.flatnonzero(last_step[owners] == steps)
    leaves = leaves[np.lexsort((_ranks(scores[leaves]), owners[leaves]))]
    parents = np.concatenate([lod.row_ids() for lod in lods]) + starts[steps - 1]
    parents = np.append(np.where(steps > 0, parents, -1), -1)  # row -1 is its own parent
    backwards = [leaves]
    for _ in lods[1:]:
        backwards.append(parents[backwards[-1]])
    rows = np.stack(backwards[::-1], 1)
    is_kept = (rows >= 0) & (ids[rows] != end_id)
    is_kept[:, -1] = True  # an ended prefix repeats its end id at every step
    lengths = np.bincount(owners[leaves], minlength=sources), is_kept.sum(1)
    return frozen(rows[is_kept]), index_maps.derive([*map(offsets_of, lengths)], lods[0])


def _hypotheses(op_name: str, ids: Sequence[Tensor], scores: Sequence[Tensor], end_id: int) -> Any:
    if not ids or len(ids) != len(scores):
        raise ShapeError(
            f"{op_name}: there are {plural(len(ids), 'step')} of ids and {len(scores)} of scores.",
            fix="write both at every step, from the start ids on.",
        )
    lods: list[Any] = [x.lod for x in ids]
    _require_chain(op_name, lods)
    all_ids, all_scores = (
        concat(
            [
                _one_each(op_name, f"step {at} of the {role}", x, lods[at].rows)
                for at, x in enumerate(steps)
            ]
        )
        for role, steps in (("ids", ids), ("scores", scores))
    )
    rows, lod = _paths(lods, all_ids.numpy(), all_scores.numpy(), end_id)
    return take_rows(all_ids, rows, lod), take_rows(all_scores, rows, lod)


def _backtrace_runner(op: Op, backend: Any) -> Callable[..., Any]:
    device = backend.device

    def listed(items: dict[int, Any]) -> list[Tensor]:
        tensors = {at: Tensor.wrap(data, lod, device) for at, (data, lod) in items.items()}
        return list(TensorArray.of_items(tensors))

    def run(id_steps: dict[int, Any], score_steps: dict[int, Any]) -> Any:
        op_name, end_id = op.attrs["what"], op.attrs["end_id"]
        ids, scores = _hypotheses(op_name, listed(id_steps), listed(score_steps), end_id)
        return ids.shape[0], ids.lod, ids.data_on(device), scores.data_on(device)

    return run


_BACKTRACE = runtime("beam_backtrace", _backtrace_runner, many=True)


def backtrace(op_name: str, ids: Any, scores: Any, end_id: int) -> tuple[Tensor, Tensor]:
    """`beam_backtrace`, with errors in the name of its caller."""
    end_id, arrays = whole_number(op_name, "end_id", end_id, None), []
    for role, steps, check in (("ids", ids, require_integer), ("scores", scores, require_float)):
        steps = TensorArray(steps) if isinstance(steps, list | tuple) else steps
        if not isinstance(steps, TensorArray):
            raise ArgumentTypeError(
                f"{op_name}: the {role} are a {type(steps).__name__}, not a TensorArray or a list.",
                fix="collect what each step returns, from the start ids on.",
            )
        if steps.item is None:
            raise TraceError(
                f"{op_name}: the array of {role} is empty.",
                fix="write the start before the loop, and use the array that write returns.",
            )
        check(op_name, steps.item, f"the array of {role}")
        arrays.append(steps)
    builder = context.builder
    if builder is None:
        found = _hypotheses(op_name, list(arrays[0]), list(arrays[1]), end_id)
        return found[0], leaf(found[1])
    first = abstract.abstract_tensor(arrays[0].dtype, [None], 2)
    second = Tensor.spec(arrays[1].dtype, first.shape, first.lod)
    outputs = (first.shape[0], first.lod, first, second)
    builder.append(
        _BACKTRACE, [*map(builder.lift, arrays)], {"what": op_name, "end_id": end_id}, outputs
    )
    return first, second


@api
def beam_backtrace(ids: Any, scores: Any, *, end_id: int) -> tuple[Tensor, Tensor]:
    """Read the hypotheses out of the `ids` and `scores` of all steps of `beam_step`.

    Both are `TensorArray`s or lists that begin with the start. Returns the ids and the running
    scores, as constants [rows] under the LoD [source, hypothesis], with the best hypothesis first.
    Each includes the start id and at most one `end_id`.
    """
    return backtrace("beam_backtrace", ids, scores, end_id)
