"""The layers from which a beam search is built."""

from __future__ import annotations

from lodflow.fluid._arguments import require_variable
from lodflow.fluid.layer_helper import LayerHelper
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentTypeError, api
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarType

__all__ = ["beam_search", "beam_search_decode"]


def _beam_attrs(op_name: str, beam_size: int, end_id: int) -> dict[str, int]:
    return {
        "beam_size": whole_number(op_name, "beam_size", beam_size, 1),
        "end_id": whole_number(op_name, "end_id", end_id, None),
    }


@api
def beam_search(
    pre_ids: Variable,
    pre_scores: Variable,
    ids: Variable | None,
    scores: Variable,
    beam_size: int,
    end_id: int,
    level: int = 0,
    is_accumulated: bool = True,
    name: str | None = None,
    return_parent_idx: bool = False,
) -> tuple[Variable, ...]:
    """One step of a beam search: keep each source's `beam_size` best continuations.

    `pre_ids` and `pre_scores` [prefixes, 1] come from the step before. `scores` [prefixes, K] needs
    their two-level LoD, which for n sources starts as [[0, 1, ..., n], [0, 1, ..., n]]. It holds
    totals, or probabilities unless `is_accumulated`. The candidates are `ids`, or the columns.
    Returns the ids and scores [survivors, 1], and if asked the rows that they continue.
    """
    op_name = "beam_search"
    attrs = {
        **_beam_attrs(op_name, beam_size, end_id),
        "level": whole_number(op_name, "level", level),
        "is_accumulated": is_accumulated,
    }
    inputs = {"pre_ids": pre_ids, "pre_scores": pre_scores, "ids": ids, "scores": scores}
    slots = "selected_scores selected_ids parent_idx"
    totals, chosen, parents = LayerHelper(op_name, name=name).emit(op_name, inputs, attrs, slots)
    return (chosen, totals, parents) if return_parent_idx else (chosen, totals)


@api
def beam_search_decode(
    ids: Variable, scores: Variable, beam_size: int, end_id: int, name: str | None = None
) -> tuple[Variable, Variable]:
    """Read the hypotheses out of the arrays that hold every step's ids and scores.

    Returns the ids and the running scores, each [rows] under the LoD [source, hypothesis], with
    the best hypothesis first. Each starts with the start id and has at most one `end_id`.
    """
    op_name = "beam_search_decode"
    for role, steps in (("ids", ids), ("scores", scores)):
        if require_variable(op_name, role, steps).type != VarType.LOD_TENSOR_ARRAY:
            raise ArgumentTypeError(
                f"{op_name}: {role} is the tensor {steps.name!r}, not an array of all steps.",
                fix="collect the start and each step's result with layers.array_write.",
            )
    inputs, attrs = {"Ids": ids, "Scores": scores}, _beam_attrs(op_name, beam_size, end_id)
    return LayerHelper(op_name, name=name).emit(
        op_name, inputs, attrs, "SentenceIds SentenceScores"
    )
