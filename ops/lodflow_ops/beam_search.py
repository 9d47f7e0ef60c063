"""Beam search as one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base import override, real_number, require_callable, trees, whole_number
from lodflow_core.control import TensorArray, matching_leaves, while_loop
from lodflow_core.errors import ArgumentError, ShapeError, TraceError, api
from lodflow_core.host import host_op, index_maps, require
from lodflow_core.ir import Dim, Symbol, SymbolicLoD
from lodflow_core.lod import Index, LoD, frozen
from lodflow_core.primitives import (
    as_size,
    as_tensor,
    cast,
    filled,
    from_host,
    iota,
    require_float,
    require_integer,
    require_rank,
    require_shape,
    stretch,
    take,
    take_rows,
    to_host,
    unsqueeze,
    widened,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.beam_step import backtrace, select

_OP_NAME = "beam_search"


def _entries(role: str, x: Tensor) -> Dim:
    """How many prefixes `x` describes: its outermost sequences, or without a LoD its rows."""
    if x.ndim == 0:
        raise ShapeError(
            f"{_OP_NAME}: {role} holds a scalar.", fix="give each tensor one row for each source."
        )
    return x.shape[0] if x.lod is None else x.lod.count(0)


def _require_entries(role: str, tensors: list[Tensor], count: Dim, noun: str) -> None:
    def check(have: Dim, unit: str) -> None:
        require(
            have == count,
            lambda: ShapeError(
                f"{_OP_NAME}: {role} holds a tensor of {have} {unit}, but there are {count} "
                f"{noun}.",
                fix="give each tensor one row, or one sequence, for each of them.",
            ),
        )

    for x in tensors:
        check(_entries(role, x), "rows" if x.lod is None else "sequences")


def _picked(x: Tensor, entries: Tensor) -> Tensor:
    """The rows of `x` at `entries`, or its outermost sequences if it has a LoD."""
    if x.lod is None:
        return take(x, entries)
    return take_rows(x, *index_maps.picked_sequences(x.lod, to_host(entries)))


@host_op("ranked_outputs", lambda *inputs: (Symbol(), SymbolicLoD(2), Symbol(), Symbol()))
def _ranked_outputs(
    lod: LoD, ids: Index, scores: Any, steps: int, end_id: int, length_penalty: float
) -> tuple[Index, LoD, Index, Any]:
    """Rank the hypotheses by their length-normalised scores.

    Returns the rows of their ids without the start and end ids, the LoD of those rows, and the row
    and the divisor of each final score.
    """
    firsts, lasts = lod.offsets[1][:-1], lod.offsets[1][1:] - 1
    divisors = np.maximum(lasts - firsts, 1) ** length_penalty
    owners = np.repeat(np.arange(lod.count(0)), lod.lengths(0))
    order = np.lexsort((np.fmax(-scores[lasts] / divisors, -np.inf), owners))
    has_ended = ids[lasts] == end_id
    # drop prefixes that had no possible continuation
    order = order[(has_ended | (lasts - firsts == steps))[order]]
    offsets, rows = index_maps.spans(firsts[order] + 1, (lasts - firsts - has_ended)[order])
    by_source = np.searchsorted(owners[order], np.arange(lod.count(0) + 1))
    ranked = index_maps.derive([by_source, offsets], lod)
    return frozen(rows), ranked, frozen(lasts[order]), divisors[order]


@api
def beam_search(
    step: Callable[..., tuple[Any, Any]],
    initial: Any,
    *,
    start_id: Any,
    end_id: int,
    beam_size: int,
    max_length: Any,
    context: Any = None,
    length_penalty: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Decode each source with `state, log_probs = step(state, ids)`; return `(ids, scores)`.

    The step gets the last id of each live prefix, [prefixes], and gives the log-probabilities of
    the next, [prefixes, vocabulary]; -inf rules an id out. `initial` is any nesting of tensors with
    one row, or one sequence, for each source, and the step gets the entry of each prefix. `context`
    is alike but never changes; if given, the call is `step(state, ids, context)`. `start_id` is an
    int or [sources]. A hypothesis stops at `end_id` or after `max_length` steps.

    The ids are int64 under the LoD [source, hypothesis], with up to `beam_size` hypotheses a source
    and no start or end id. The scores [hypotheses] are summed log-probabilities, divided by
    steps ** `length_penalty`, and the best comes first. No gradient flows through the search.
    """
    require_callable(_OP_NAME, step=step)
    end_id = whole_number(_OP_NAME, "end_id", end_id)
    whole_number(_OP_NAME, "beam_size", beam_size, 1)
    max_length = as_size(_OP_NAME, "max_length", max_length, 1)
    length_penalty = real_number(_OP_NAME, "length_penalty", length_penalty, -10, 10)
    (states, state_tree), (contexts, context_tree) = map(trees.flatten, (initial, context))
    states, contexts = ([as_tensor(_OP_NAME, x) for x in leaves] for leaves in (states, contexts))
    starts = cast(require_integer(_OP_NAME, start_id, "start_id", dense=True), dtypes.INT64).values
    sized = [*states, *contexts, *([starts] if starts.ndim else [])]
    if not sized:
        raise ArgumentError(
            f"{_OP_NAME}: nothing tells the number of sources.",
            fix="give an initial state, a context, or one start id for each source.",
        )
    count = _entries("the initial state" if states else "the context", sized[0])
    _require_entries("the initial state", states, count, "sources")
    _require_entries("the context", contexts, count, "sources")
    if starts.ndim:
        require_shape(
            _OP_NAME, "start_id", starts, (count,), "give one id, or one for each source."
        )

    score_types: list[np.dtype] = []  # the step's own dtype; the totals may be wider

    def advance(states: Any, ids: Tensor, scores: Tensor | None, owners: Tensor) -> Any:
        """Run one step. At the first, `scores` is None and no prefix has ended."""
        rows = ids.shape[0]
        arguments = [trees.unflatten(state_tree, states), ids.values]
        if context is not None:
            own = contexts if scores is None else (_picked(x, owners) for x in contexts)
            arguments.append(trees.unflatten(context_tree, own))
        states, log_probs = _step_result(step(*arguments), state_tree, rows, end_id)
        score_types.append(log_probs.dtype)
        log_probs = widened(log_probs)
        if scores is None:
            last_ids, scores = filled((rows,), -1, ids.dtype), filled((rows,), 0, log_probs.dtype)
        else:
            last_ids, scores = ids, view(scores, (rows,), None)
        totals = log_probs + unsqueeze(scores, 1)
        sources = index_maps.segments(ids.lod, 0)
        ids, scores, parents = select(
            _OP_NAME,
            sources,
            last_ids,
            scores,
            totals,
            None,
            beam_size,
            end_id,
            drops_impossible=True,
            wants_logarithms=True,
        )
        parents = parents.values
        return [_picked(x, parents) for x in states], ids, scores, take(owners, parents)

    def body(carried: Any) -> Any:
        steps, beams, id_steps, score_steps = carried
        _, ids, scores, _ = beams = advance(*beams)
        return steps + 1, beams, id_steps.append(ids), score_steps.append(scores)

    def continues(carried: Any) -> Any:
        steps, (_, ids, _, _), _, _ = carried
        return (steps < max_length) & (to_host((ids != end_id).sum()) > 0)

    with override(grad_enabled=False):
        one_each = index_maps.one_row_each(count)
        first = view(
            stretch(starts, (count,)), (count,), index_maps.nested_lods(one_each, one_each)
        )
        _, ids, scores, _ = beams = advance(states, first, None, iota(count))
        # The start is recorded as -1, since it may equal the end id.
        id_steps, score_steps = (
            TensorArray([filled((count,), value, x.dtype, first.lod), x])
            for value, x in ((-1, ids), (0, scores))
        )
        steps, _, id_steps, score_steps = while_loop(
            continues, body, (1, beams, id_steps, score_steps)
        )
        ids, scores = backtrace(_OP_NAME, id_steps, score_steps, end_id)
        ids, scores = _outputs(ids, scores, steps, end_id, length_penalty)
        return ids, cast(scores, score_types[0])


def _step_result(result: Any, tree: trees.Tree, rows: Dim, end_id: int) -> tuple[Any, Tensor]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TraceError(
            f"{_OP_NAME}: the step did not return a pair.",
            fix="return (state, log_probs); the state may be None.",
        )
    fix = "return (state, log_probs), with the state nested as the initial one is."
    leaves = matching_leaves(_OP_NAME, "the step's state", tree, result[0], fix)
    states = [as_tensor(_OP_NAME, x) for x in leaves]
    _require_entries("the step's state", states, rows, "prefixes")
    role = "the step's array of log-probabilities"
    log_probs = require_float(_OP_NAME, result[1], role)
    require_rank(_OP_NAME, role, log_probs, "prefixes", "vocabulary")
    width = log_probs.shape[1]
    require_shape(_OP_NAME, role, log_probs, (rows, width), "return one row for each id given.")
    require(
        end_id < width,
        lambda: ArgumentError(
            f"{_OP_NAME}: end_id is {end_id}, but the step scores only {width} ids.",
            fix="give the last layer an output for the end id.",
        ),
    )
    return states, view(log_probs, (rows, width), None)


def _outputs(
    ids: Tensor, scores: Tensor, steps: Dim, end_id: int, penalty: float
) -> tuple[Tensor, Tensor]:
    rows, lod, lasts, divisors = _ranked_outputs(
        ids.lod, to_host(ids), to_host(scores), steps, end_id, penalty
    )
    totals = take_rows(scores, lasts, index_maps.levels(lod, 0, 1), lod.count())
    divisors = from_host(divisors, lod.count(), dtype=totals.dtype)
    return take_rows(ids, rows, lod), totals / divisors
