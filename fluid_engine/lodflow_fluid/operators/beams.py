"""Op types for beam search: over two-level LoD, and over [steps, batch, beams]."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core.control import TensorArray
from lodflow_core.errors import IndexRangeError, LoDError, plural
from lodflow_core.host import host_op, index_maps, index_op, product
from lodflow_core.ir import SymbolicLoD
from lodflow_core.lod import Index, LoD, frozen
from lodflow_core.primitives import (
    index_tensor,
    require_float,
    require_integer,
    require_rank,
    require_shape,
    reshaped,
    subject,
    take,
    to_host,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._lod import as_column, one_per_row, origin_of
from lodflow_ops import functional as ops
from lodflow_ops.beam_step import backtrace, select


@host_op("beam_sources", lambda *inputs: SymbolicLoD(1))
def _beam_sources(owner: str, lod: LoD | None, level: int) -> LoD:
    if lod is None:
        raise LoDError(
            f"beam_search: {owner} has no LoD, so it does not say which source each prefix has.",
            fix="give it the two levels of pre_scores: layers.lod_reset(scores, pre_scores).",
        )
    if not 0 <= level < lod.depth:
        raise LoDError(
            f"beam_search: level is {level}, but {owner} has {plural(lod.depth, 'LoD level')}.",
            origin_of(lod, owner),
            fix="leave level at 0, which is that of the sources.",
        )
    return index_maps.segments(lod, level)


def _declare_step(op: Operator) -> None:
    dtype = op.input_var("pre_scores").dtype
    op.output_var("selected_scores").declare(shape=(-1, 1), dtype=dtype, lod_level=0)
    op.output_var("selected_ids").declare(shape=(-1, 1), dtype="int64", lod_level=0)
    for var in op.output_vars("parent_idx"):
        var.declare(shape=(-1,), dtype="int32", lod_level=0)


@operator("beam_search", outputs="selected_scores selected_ids parent_idx", declare=_declare_step)
def _beam_search(
    pre_ids: Tensor,
    pre_scores: Tensor,
    scores: Tensor,
    ids: Tensor | None = None,
    *,
    level: int,
    beam_size: int,
    end_id: int,
    is_accumulated: bool = True,
) -> Any:
    op_name = "beam_search"
    sources = _beam_sources(subject(scores, "the argument scores"), scores.lod, level)
    last_ids = one_per_row(op_name, "pre_ids", require_integer(op_name, pre_ids, "pre_ids"))
    last_scores = one_per_row(
        op_name, "pre_scores", require_float(op_name, pre_scores, "pre_scores")
    )
    rows = scores.shape[0]
    require_shape(op_name, "pre_scores", last_scores, (rows,), "give one for each row of scores.")
    last_scores = view(last_scores, (rows,), None)
    totals = reshaped(require_float(op_name, scores, "scores"), (rows, product(scores.shape[1:])))
    if not is_accumulated:
        totals = as_column(last_scores) + ops.log(totals)
    if ids is not None:
        fix = "give one id for each score."
        require_shape(op_name, "ids", require_integer(op_name, ids, "ids"), scores.shape, fix)
        ids = reshaped(ids, totals.shape)
    chosen, totals, parents = select(
        op_name, sources, last_ids, last_scores, totals, ids, beam_size, end_id
    )
    # As in Fluid, no gradient flows through the search.
    totals = ops.stop_gradient(totals)
    return as_column(totals), as_column(chosen), lambda: ops.cast(parents.values, "int32")


def _declare_hypotheses(op: Operator) -> None:
    for source, slot in (("Ids", "SentenceIds"), ("Scores", "SentenceScores")):
        op.output_var(slot).declare(shape=(-1,), dtype=op.input_var(source).dtype, lod_level=2)


@operator(
    "beam_search_decode",
    outputs="SentenceIds SentenceScores",
    declare=_declare_hypotheses,
    infer=False,
)
def _beam_search_decode(
    Ids: TensorArray, Scores: TensorArray, *, beam_size: int, end_id: int
) -> tuple[Tensor, Tensor]:
    return backtrace("beam_search_decode", Ids, Scores, end_id)


@index_op("tree_places")
def _tree_places(parents: Index) -> Index:
    """For each step of each final beam, the flat place of its ancestor."""
    steps, batch, width = parents.shape
    wrong = (parents[1:] < 0) | (parents[1:] >= width)
    if wrong.any():
        step, source, beam = np.argwhere(wrong)[0].tolist()
        raise IndexRangeError(
            f"gather_tree: parents[{step + 1}, {source}, {beam}] is "
            f"{parents[step + 1, source, beam]}, but there are {plural(width, 'beam')}.",
            fix="a parent is the number of a beam within its own batch entry.",
        )
    chosen = np.empty(parents.shape, np.int64)
    chosen[-1:] = np.arange(width)
    for step in range(steps - 1, 0, -1):
        chosen[step - 1] = np.take_along_axis(parents[step], chosen[step], 1)
    return frozen(chosen + (np.arange(steps * batch) * width).reshape(steps, batch, 1))


@operator("gather_tree")
def _gather_tree(Ids: Tensor, Parents: Tensor) -> Tensor:
    op_name = "gather_tree"
    require_rank(op_name, "ids", Ids, "steps", "batch", "beams")
    require_shape(op_name, "parents", Parents, Ids.shape, "give one parent for each id.")
    places = _tree_places(to_host(require_integer(op_name, Parents, "parents")))
    return take(reshaped(Ids, (product(Ids.shape),)), index_tensor(places, *Ids.shape))
